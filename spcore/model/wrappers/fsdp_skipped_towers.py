"""Keeps FSDP2's collectives in one order when data-parallel groups run different towers.

If the groups' batches have different kinds of input, the ranks tell each other which sharded module they are about to
enter or leave, and a rank that would skip one gathers its weights too. That ends at the decoder's first layer.

At each entry and exit, every rank also adds a link to a chain of autograd nodes. The engine runs nodes in the reverse
order of their creation, so the chain gathers and reduces each module at the same point of every rank's backward pass,
whether or not a gradient flows through the module there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from spcore.compat import fsdp as internals
from spcore.compat.fsdp import first_module, units
from spcore.distributed.agreement import digest
from spcore.errors import SpcoreError
from spcore.kit.lazy import map_tensors
from spcore.model.patching.overrides import Override
from spcore.model.wrappers import fsdp


def batches_differ(states: Sequence[Any], arguments: Mapping[str, Any]) -> bool:
    """Whether some rank of the mesh has other kinds of input than this one."""
    if not torch.is_grad_enabled() and all(internals.is_gathered(unit) for state in states for unit in units(state)):
        return False  # nothing will be gathered, so the data-parallel groups need not be making the same calls
    kinds = digest(repr(sorted(name for name, value in arguments.items() if any(map(torch.numel, _tensors(value))))))
    lowest, negated_highest = _minima(states, [kinds, -kinds], replicas=torch.is_grad_enabled())
    return lowest != -negated_highest


class Lockstep:
    """One call. `decoder`: the modules that every batch runs, of which `layers` come after all that some skip."""

    def __init__(self, states: Sequence[Any], decoder: set[nn.Module], layers: set[nn.Module], due: set[Any]) -> None:
        # A move is a number, and the lowest that any rank wants is made: entries, exits, the end, no wish.
        self._states = sorted(states, key=lambda state: first_module(state) in decoder)
        self._end = 2 * len(states)
        self._layers, self._due = layers, due
        self._tracks = torch.is_grad_enabled()
        self._conferring = self._linking = True
        self._standing_in: list[Any] = []
        self._linked: set[Any] = set()
        self._busy = False
        self._chain = torch.zeros((), device=fsdp.compute_device(states[0]), requires_grad=self._tracks)
        running = [unit for state in states for unit in units(state) if _is(unit, "FORWARD")]
        self._link(partial(due.update, running))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Inside, this is told of each sharded module that is entered or left."""
        with ExitStack() as overrides:
            for state in self._states:
                internals.check_can_stand_in(state)
                unit = units(state)[0]
                before, after = internals.forward_methods(unit)
                overrides.callback(Override(unit, before, partial(self._before_module, state)).undo)
                overrides.callback(Override(unit, after, partial(self._after_module, state)).undo)
            yield

    def _before_module(self, state: Any, unit: Any, original: Callable[..., Any], /, module: Any, *inputs: Any) -> Any:
        self._enter(state, inputs)
        return original(module, *inputs)

    def _after_module(self, state: Any, unit: Any, original: Callable[..., Any], /, *args: Any) -> Any:
        self._leave(state, args[-1])
        return original(*args)

    def _enter(self, state: Any, inputs: Any) -> None:
        if self._busy or not self._linking or _is(units(state)[0], "FORWARD"):
            return
        needs = _needs_gradient(inputs)
        hidden = needs and self._tracks and not torch.is_grad_enabled()
        if self._conferring:
            self._confer(self._states.index(state), needs, hidden)
        elif hidden:
            _refuse_reentrant()
        if self._linking:
            self._entered(state)

    def _leave(self, state: Any, output: Any) -> None:
        if self._busy or state not in self._linked:
            return
        needs = _needs_gradient(output)
        if self._conferring:
            needs = self._confer(len(self._states) + self._states.index(state), needs)
        else:
            needs |= self._linking
        self._left(state, needs)

    def finish(self, output: Any) -> Any:
        """Stand in for what other ranks have yet to run, and hang the chain on the call's output."""
        if self._conferring:
            self._confer(self._end)
        if not self._tracks:
            return output
        return map_tensors(output, lambda t: t + self._chain.to(t.device, t.dtype) if t.is_floating_point() else t)

    def _confer(self, wanted: int, needs: bool = False, hidden: bool = False) -> bool:
        """Make other ranks' moves until it is the turn of this one. Returns whether any rank `needs` a gradient."""
        count = len(self._states)
        while True:
            # Until the module that it stands in for is left, a rank only follows.
            offer = self._end + 1 if self._standing_in else wanted
            mine = [offer, -offer, int(needs), -int(needs and offer == wanted), -int(hidden)]
            move, negated_last, all_need, any_needs, any_hidden = _minima(self._states, mine, replicas=self._tracks)
            if move == -negated_last < count and first_module(self._states[move]) in self._layers:
                # With gradients due on all ranks from here on, FSDP2's own hooks fire alike.
                self._conferring, self._linking = False, not all_need
            if any_hidden and self._linking:
                _refuse_reentrant()
            if move == offer or move >= self._end:
                return bool(any_needs)
            self._stand_in(self._states[move % count], entering=move < count, needs=bool(any_needs))

    def _stand_in(self, state: Any, *, entering: bool, needs: bool) -> None:
        self._busy = True
        if entering:
            self._standing_in.append(state)
            self._entered(state)
            internals.enter(state)
        else:
            self._standing_in.remove(state)
            self._left(state, needs)
            internals.leave(state)
        self._busy = False

    def _entered(self, state: Any) -> None:
        self._linked.add(state)
        self._link(partial(_reduce, state))

    def _left(self, state: Any, needs: bool) -> None:
        self._linked.remove(state)
        if needs:
            self._link(partial(_gather, state, self._due))

    def _link(self, action: Callable[[], None]) -> None:
        with torch.set_grad_enabled(self._tracks):
            self._chain = _Link.apply(self._chain, action)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Tensor, action: Callable[[], None]) -> Tensor:
        ctx.action = action
        return chain.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.action()
        return grad, None


def _gather(state: Any, due: set[Any]) -> None:
    due.update(units(state))
    internals.gather_for_backward(state)


def _reduce(state: Any) -> None:
    for unit in reversed(units(state)):
        if _is(unit, "PRE_BACKWARD"):
            internals.reduce(unit)


def _is(unit: Any, stage: str) -> bool:
    return internals.stage(unit) == stage


def _minima(states: Sequence[Any], values: list[int], *, replicas: bool) -> list[int]:
    every_unit = (unit for state in states for unit in units(state))
    groups = (group for unit in every_unit for group in fsdp.process_groups(unit, replicas=replicas))
    return fsdp.reduce_over_(
        torch.tensor(values, device=fsdp.compute_device(states[0])), groups, dist.ReduceOp.MIN
    ).tolist()


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def _needs_gradient(value: Any) -> bool:
    return any(tensor.requires_grad for tensor in _tensors(value))


def _refuse_reentrant() -> None:
    raise SpcoreError(
        "The data-parallel groups run different towers, and a re-entrant checkpoint around a sharded module hides its "
        "backward pass from the ranks that skip it. Checkpoint with use_reentrant=False."
    )
