"""Keeps FSDP2's collectives in one order when data-parallel groups run different towers.

If the groups' batches have different kinds of input, the ranks tell each other which sharded module they are about to
enter or leave, and a rank that would skip one *follows*: it gathers that module's weights too. That ends at the
decoder's first layer.

At each entry and exit, every rank also adds a link to a chain of autograd nodes. The engine runs nodes in the reverse
order of their creation, so the chain gathers and reduces each module at the same point of every rank's backward pass,
whether or not a gradient flows through the module there.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from spcore.compat import fsdp as internals
from spcore.compat.fsdp import State, Unit, first_module, stage, units
from spcore.distributed.agreement import digest
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.kit.family import Tower
from spcore.kit.selected import as_sharded, is_split
from spcore.model.discovery.towers import layers_of
from spcore.model.patching.overrides import Override
from spcore.model.wrappers import fsdp
from spcore.model.wrappers.model_parallel import shares_experts
from spcore.model.wrappers.survey import Survey
from spcore.nested import list_tensors, map_tensors


def may_skip(towers: Sequence[Tower]) -> bool:
    return len(towers) > 1 and any(tower.kind == "text" for tower in towers)


class SkippedTowers:
    """Decides, for each of one model's calls, whether it needs a `Lockstep`.

    Attributes:
        differentiated: The layers whose input must take a gradient in the running call. Where only the images'
            features take one, their group would otherwise be alone in the experts' exchanges of the backward pass.
    """

    def __init__(self, group: Group, due: set[Unit]) -> None:
        self.differentiated: set[nn.Module] = set()
        self._group = group
        self._due = due
        self._is_running = False

    def run(
        self, forward: Callable[[], Any], arguments: Mapping[str, Any], towers: Sequence[Tower], survey: Survey
    ) -> Any:
        """All groups make this call. Inside `forward`, some may make calls of the model that others do not."""
        if self._is_running or not survey.states or not may_skip(towers):
            return forward()
        self._is_running = True
        try:
            if not _batches_differ(survey.states, arguments):
                return forward()
            if torch.is_grad_enabled() and shares_experts(survey.axes, self._group):
                self.differentiated = {layers_of(tower)[0] for tower in towers if tower.kind == "text"}
            return Lockstep(survey.states, towers, self._due).run(forward)
        finally:
            self._is_running = False
            self.differentiated = set()


def _batches_differ(states: Sequence[State], arguments: Mapping[str, Any]) -> bool:
    """Whether some rank of the mesh has other kinds of input than this one."""
    with_gradients = torch.is_grad_enabled()
    if not with_gradients and all(internals.is_gathered(unit) for unit in fsdp.all_units(states)):
        return False  # nothing will be gathered, so the data-parallel groups need not be making the same calls
    given = [name for name, value in arguments.items() if any(tensor.numel() for tensor in list_tensors(value))]
    (kinds,) = _spread_over_mesh(states, [digest(repr(sorted(given)))], replicas=with_gradients)
    return kinds.lowest != kinds.highest


class Lockstep:
    """Makes one call of the model.

    A *move* is a number. With `n` states, `i` enters state `i`, `n + i` leaves it, and `2n` ends the call. The ranks
    vote, and all make the lowest move that any of them wants. The states of the decoder, which every batch runs, come
    last.

    Args:
        due: Gets the units that FSDP2 has to reduce in the backward pass, even without a gradient on this rank.
    """

    def __init__(self, states: Sequence[State], towers: Sequence[Tower], due: set[Unit]) -> None:
        text_towers = [tower for tower in towers if tower.kind == "text"]
        decoder = {module for tower in text_towers for module in tower.module.modules()}
        self._states = sorted(states, key=lambda state: first_module(state) in decoder)
        # These come after all that some ranks skip.
        self._decoder_layers = set(layers_of(text_towers[0]).modules()) if len(text_towers) == 1 else set()
        self._end_move = 2 * len(states)
        self._no_move = self._end_move + 1
        self._due = due
        self._tracks_gradients = torch.is_grad_enabled()
        self._is_voting = True
        self._is_linking = True
        self._is_calling_fsdp = False  # then the hooks that fire are not the model's moves
        self._following: list[State] = []  # entered for other ranks, and not yet left
        self._linked: set[State] = set()  # entered with a link, and not yet left
        self._chain = torch.zeros((), device=fsdp.compute_device(states[0]), requires_grad=self._tracks_gradients)
        already_entered = [unit for unit in fsdp.all_units(states) if stage(unit) == "FORWARD"]
        self._link(partial(due.update, already_entered))

    def run(self, forward: Callable[[], Any]) -> Any:
        with ExitStack() as overrides:
            for state in self._states:
                internals.check_can_follow(state)
                unit = units(state)[0]
                before, after = internals.forward_methods(unit)
                overrides.callback(Override(unit, before, partial(self._before_module, state)).undo)
                overrides.callback(Override(unit, after, partial(self._after_module, state)).undo)
            output = forward()
            if self._is_voting:  # other ranks may have modules left to run
                self._vote(self._end_move)
            return map_tensors(output, self._with_chain) if self._tracks_gradients else output

    def _with_chain(self, output: Tensor) -> Tensor:
        """The chain is zero. Adding it makes any backward pass from the output run its links."""
        if not output.is_floating_point():
            return output
        if is_split(output):
            sharded = as_sharded(output)
            return sharded.with_local(self._with_chain(sharded.local))
        return output + self._chain.to(output.device, output.dtype)

    def _before_module(
        self, state: State, unit: Unit, original: Callable[..., Any], /, module: nn.Module, *inputs: Any
    ) -> Any:
        if self._is_linking and not self._is_calling_fsdp and stage(unit) != "FORWARD":
            needs_gradient = _needs_gradient(inputs)
            is_reentrant = needs_gradient and self._tracks_gradients and not torch.is_grad_enabled()
            if self._is_voting:
                self._vote(self._states.index(state), needs_gradient, is_reentrant)
            elif is_reentrant:
                _refuse_reentrant()
            if self._is_linking:  # the vote may have ended it
                self._link_entry(state)
        return original(module, *inputs)

    def _after_module(self, state: State, unit: Unit, original: Callable[..., Any], /, *args: Any) -> Any:
        if state in self._linked and not self._is_calling_fsdp:
            needs_gradient = _needs_gradient(args[-1])  # the module's output
            if self._is_voting:
                needs_gradient = self._vote(len(self._states) + self._states.index(state), needs_gradient)
            elif self._is_linking:  # another rank may need one
                needs_gradient = True
            self._link_exit(state, needs_gradient)
        return original(*args)

    def _vote(self, wanted: int, needs_gradient: bool = False, is_reentrant: bool = False) -> bool:
        """Follow other ranks' moves until the `wanted` one is due. Returns whether any rank needs a gradient there."""
        count = len(self._states)
        while True:
            # Until the module that it has entered for others is left, a rank only follows.
            offer = self._no_move if self._following else wanted
            # Any need counts for ending the links. For the move itself, that of a rank which only follows does not.
            ballot = [offer, needs_gradient, needs_gradient and offer == wanted, is_reentrant]
            offers, needs, offered_needs, reentrant = _spread_over_mesh(
                self._states, ballot, replicas=self._tracks_gradients
            )
            move = offers.lowest
            all_enter = move == offers.highest and move < count
            if all_enter and first_module(self._states[move]) in self._decoder_layers:
                self._is_voting = False
                # With gradients due on all ranks from here on, FSDP2's own hooks fire alike.
                self._is_linking = not needs.lowest
            if reentrant.highest and self._is_linking:
                _refuse_reentrant()
            any_needs_gradient = bool(offered_needs.highest)
            if move == offer or move >= self._end_move:
                return any_needs_gradient
            self._follow(self._states[move % count], entering=move < count, needs_gradient=any_needs_gradient)

    def _follow(self, state: State, *, entering: bool, needs_gradient: bool) -> None:
        self._is_calling_fsdp = True
        if entering:
            self._following.append(state)
            self._link_entry(state)
            internals.enter(state)
        else:
            self._following.remove(state)
            self._link_exit(state, needs_gradient)
            internals.leave(state)
        self._is_calling_fsdp = False

    def _link_entry(self, state: State) -> None:
        """The backward pass leaves the module here, and reduces its gradients."""
        self._linked.add(state)
        self._link(partial(_reduce, state))

    def _link_exit(self, state: State, needs_gradient: bool) -> None:
        """The backward pass enters the module here, and gathers its weights."""
        self._linked.remove(state)
        if needs_gradient:
            self._link(partial(_gather, state, self._due))

    def _link(self, action: Callable[[], None]) -> None:
        with torch.set_grad_enabled(self._tracks_gradients):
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


def _gather(state: State, due: set[Unit]) -> None:
    due.update(units(state))
    internals.gather_for_backward(state)


def _reduce(state: State) -> None:
    for unit in reversed(units(state)):
        if stage(unit) == "PRE_BACKWARD":
            internals.reduce(unit)


class _Spread(NamedTuple):
    lowest: int
    highest: int


def _spread_over_mesh(states: Sequence[State], values: Sequence[int], *, replicas: bool) -> list[_Spread]:
    """Each value's extremes among the ranks. Without `replicas`, only among those that share a copy of the weights."""
    groups = [group for unit in fsdp.all_units(states) for group in fsdp.process_groups(unit, replicas=replicas)]
    # With the negated values beside them, one reduction to the minimum also gives the maximum.
    mine = torch.tensor([(int(value), -int(value)) for value in values], device=fsdp.compute_device(states[0]))
    minima = fsdp.reduce_over_(mine, groups, dist.ReduceOp.MIN).tolist()
    return [_Spread(lowest, -negated_highest) for lowest, negated_highest in minima]


def _needs_gradient(value: object) -> bool:
    return any(tensor.requires_grad for tensor in list_tensors(value))


def _refuse_reentrant() -> NoReturn:
    raise SpcoreError(
        "The data-parallel groups run different towers, and a re-entrant checkpoint around a sharded module hides its "
        "backward pass from the ranks that skip it. Checkpoint with use_reentrant=False."
    )
