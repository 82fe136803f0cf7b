"""Sees to it that each gradient is averaged over the group, since the ranks' mean is the unsplit model's gradient.

There are three ways. A wrapper that covers the group does it anyway. A gradient that something consumes during the
backward pass is averaged *early*, as it arrives. All others are averaged *late*, in `.grad`: layer by layer during
the pass if there is no wrapper (see `stacks.overlap`), and the rest at its end, after any wrapper has finished. What
earlier passes left in `.grad` is equal on all ranks or still awaits this, so accumulation is exact.

What starts all this is a backward pass that reaches the call's graph (see `stacks.graph`).
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from spcore.compat import deepspeed
from spcore.compat.fsdp import never_gathered, reduction_method, units
from spcore.compat.torch import (
    after_backward,
    backward_fills_all_gradients,
    backward_pass_id,
    current_node,
    ddp_communication_hooks,
    gradient_hooks,
    in_backward,
    is_composable_ddp,
    is_read_during_backward,
    running_ddp,
    view_base,
)
from spcore.distributed.agreement import agree
from spcore.distributed.averaging import average_parameters, status_of
from spcore.distributed.collectives import mean_over_ranks
from spcore.distributed.first_order import depending_on, first_order
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.kit.family import Tower
from spcore.kit.lazy import map_tensors
from spcore.model.gradients.graph import CallGraph, Reach, reached_from
from spcore.model.gradients.outside import agree_on_outside_weights
from spcore.model.gradients.overlap import Boundaries, Overlap
from spcore.model.patching.overrides import Override, locate
from spcore.model.wrappers import ddp, fsdp, zero
from spcore.model.wrappers.fsdp_skipped_towers import Lockstep, batches_differ
from spcore.model.wrappers.survey import Survey

Named = dict[str, Any]  # parameters, and tensors that are used as such


@dataclass
class _Duties:
    """What a backward pass through one call has to do. `task` is the last pass that has been told.

    sources: all the weights that take a gradient, whoever averages it.
    """

    trainable: Named = field(default_factory=dict)
    early: Named = field(default_factory=dict)
    late: Named = field(default_factory=dict)
    wrapped: bool = True
    postponed: bool = False
    engine: Any = None
    through_engine: bool = False
    sources: list[Tensor] = field(default_factory=list)
    task: int = -1


class _Pass:
    """One backward pass. Only autograd holds it, so it is closed when the pass ends, by an error too."""

    def __init__(self, group: Group) -> None:
        self.averages = False
        self.hooked: set[int] = set()
        self.overlap = Overlap(group)
        self.hooks = ExitStack()
        self.hooks.callback(self.overlap.wait)
        self.close = weakref.finalize(self, self.hooks.close)


class GradientSync:
    def __init__(self, root: nn.Module, group: Group, mode: bool | Literal["auto"]) -> None:
        self.root, self.group, self.mode = root, group, mode
        self.postponed = False
        self._reset()

    def _reset(self) -> None:
        self._unaveraged: dict[int, nn.Parameter] = {}
        self._passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()
        self._reductions = fsdp.Reductions(self.group, bool(self.mode))
        self._overrides: dict[Any, Override] = {}
        self._last_pass_was_split = False
        self._boundaries: Boundaries | None = None  # of the call that is running
        # Since the last backward pass: the parameters that layers have used, and whether a wrapper has made a call.
        self._claimed: set[int] = set()
        self._wrapped = False
        self._divider: zero.Divider | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> GradientSync:
        twin = memo[id(self)] = object.__new__(GradientSync)
        twin.group, twin.mode, twin.postponed = self.group, self.mode, False
        twin._reset()
        twin.root = copy.deepcopy(self.root, memo)
        return twin

    def undo(self) -> None:
        for override in self._overrides.values():
            override.undo()
        self._reset()

    def run(
        self,
        forward: Callable[[], Any],
        arguments: Mapping[str, Any],
        towers: Sequence[Tower],
        found: Survey,
        graph: CallGraph,
        compares_values: bool,
    ) -> Any:
        """Make one call of the model, which builds `graph`, and arrange for its backward passes."""
        duties = self._duties(found) if torch.is_grad_enabled() else None
        if duties is not None:
            duties.sources = [parameter for parameter in found.parameters.values() if parameter.requires_grad]
            graph.on_backward = partial(self._on_backward, duties, graph.reach)
        else:
            graph.on_backward = self._refuse_backward
        for unit in (unit for state in found.states for unit in units(state)):
            self._attach(unit)
        optional = len(towers) > 1 and any(tower.kind == "text" for tower in towers)
        if optional and found.engine is not None:
            zero.check_same_inputs(found.engine, arguments)
        boundaries = None
        if optional and found.states and batches_differ(found.states, arguments):
            lockstep = Lockstep(found.states, *_decoder(towers), self._reductions.due)
            with lockstep.watching():
                output = lockstep.finish(forward())
        elif duties is not None and duties.late and not duties.wrapped:
            boundaries = Boundaries(set(map(id, duties.late.values())) - self._claimed, self._on_boundary)
            output = self._run_with_boundaries(forward, boundaries)
        else:
            output = forward()
        if duties is None:
            return output
        self._wrapped |= duties.wrapped
        if self.group.size > 1:
            outside = agree_on_outside_weights(
                graph, found, boundaries, averages=bool(self.mode), compares_values=compares_values
            )
            duties.sources += outside.values()
            if self.mode:
                duties.trainable.update(outside)
                duties.early.update(outside)
        if duties.trainable or found.states or duties.engine is not None:
            if found.states:  # FSDP2's hook on a view is lost if the caller changes it in place
                output = map_tensors(output, lambda t: t.clone() if t.requires_grad and view_base(t) is not None else t)
            map_tensors(output, partial(_watch, graph.on_backward))
        return output

    def _run_with_boundaries(self, forward: Callable[[], Any], boundaries: Boundaries) -> Any:
        self._boundaries = boundaries
        try:
            output = forward()
        finally:
            self._boundaries = None
        self._claimed |= boundaries.claimed
        return output

    def layer_input(self, layer: nn.Module, hidden: Tensor) -> Tensor:
        """Each split layer's hidden states pass through here."""
        return hidden if self._boundaries is None else self._boundaries.mark(layer, hidden)

    def _duties(self, found: Survey) -> _Duties:
        if not self.mode:
            return _Duties()
        through = found.engine is not None and deepspeed.is_calling(found.engine)
        if self.group.size == 1:
            return _Duties(engine=found.engine, through_engine=through)
        for unit in (unit for state in found.states for unit in units(state)):
            self._reductions.check(unit)
        trainable = {name: parameter for name, parameter in found.parameters.items() if parameter.requires_grad}
        sums = found.engine is not None and zero.sums_over(found.engine, self.group)
        self._divider = zero.Divider.of(found.engine, self.group) if sums else None
        if found.engine is not None:
            covered = self.mode == "auto" and zero.averages_over(found.engine, self.group)
            return _Duties(trainable, {} if covered else trainable, engine=found.engine, through_engine=through)
        zero.check_not_owned(trainable.values())
        wrapper = running_ddp()
        done = ddp.averaged_by(wrapper, self.group) if self.mode == "auto" else set()
        duties = _Duties(trainable, postponed=wrapper is not None and not wrapper.require_backward_grad_sync)
        duties.wrapped = wrapper is not None or bool(found.states) or is_composable_ddp(self.root)
        # A communication hook may step the optimiser before the pass ends.
        hooked = wrapper is not None and bool(ddp_communication_hooks(wrapper))
        for name, parameter in trainable.items():
            # One that is not a leaf, as `functional_call` may give, passes its gradient on.
            if not parameter.is_leaf or is_read_during_backward(parameter) or (id(parameter) not in done and hooked):
                duties.early[name] = parameter
            elif id(parameter) not in done:
                duties.late[name] = parameter
        return duties

    def _refuse_backward(self, grads: Any) -> None:
        if self.mode and self.group.size > 1:
            raise SpcoreError(
                "The model was called without gradients, and has turned them on inside, so spcore has not prepared "
                "to average them. Call it under torch.enable_grad()."
            )

    def _on_backward(self, duties: _Duties, reach: Reach, grads: Any) -> None:
        task = backward_pass_id()
        if task == duties.task:
            return
        duties.task = task
        current = self._passes.get(task)
        if current is None:
            current = self._passes[task] = _Pass(self.group)
            self._claimed = set()  # now, in case the pass fails
            after_backward(current.overlap.wait)
            # Queued from a callback, it runs after those that DDP and FSDP2 have yet to queue.
            after_backward(partial(after_backward, partial(self._finish, task, current)))
        # `autograd.grad` and `backward(inputs=...)` are not whole: no wrapper reduces what the former returns.
        whole = backward_fills_all_gradients()
        engine, early = duties.engine, duties.early if whole else duties.trainable
        if engine is not None and not (duties.through_engine or deepspeed.is_in_backward(engine)):
            engine, early = None, duties.trainable  # bypassed, it may take the gradients or leave them
        if early or engine is not None:
            self._check_same_gradients(engine if whole else None, early)
        if self._divider is not None and (engine is None or not whole):
            raise SpcoreError(
                "DeepSpeed sums gradients over the group here, which spcore corrects only in the engine's own backward "
                "pass. Use engine.backward(loss), or give DeepSpeed no sequence-parallel size and let it average."
            )
        for parameter in early.values():
            if id(parameter) not in current.hooked and parameter.requires_grad:
                current.hooked.add(id(parameter))
                current.hooks.enter_context(_hook_first(parameter, self._mean))
        if reach.is_split and torch.is_grad_enabled():  # `create_graph`
            refuse = partial(_first_order, depending_on(duties.sources))
            for weight in (weight for weight in duties.sources if weight.requires_grad):
                current.hooks.enter_context(weight.register_hook(refuse))
        if whole:
            self._unaveraged.update({id(parameter): parameter for parameter in duties.late.values()})
            current.overlap.expect(duties.late.values())
        self._last_pass_was_split = True
        self._wrapped |= duties.wrapped
        current.averages |= not (self.postponed or duties.postponed)

    def _on_boundary(self, parameters: list[nn.Parameter]) -> None:
        current = self._passes.get(backward_pass_id())
        # A wrapper may be reducing `.grad` in place; `create_graph` records how `.grad` is made.
        if current is None or not current.averages or self._wrapped or torch.is_grad_enabled():
            return
        if backward_fills_all_gradients():
            current.overlap.start([parameter for parameter in parameters if parameter.requires_grad])

    def _check_same_gradients(self, engine: Any, early: Named) -> None:
        is_reached = reached_from(current_node())
        if engine is not None:
            zero.check_same_gradients(engine, is_reached)
        if early:
            remedy = (
                "Their gradients are read during the backward pass (by autograd.grad, a hook or DeepSpeed), and so "
                "are averaged one by one. Use a plain backward(), and read `.grad` after it."
            )
            facts = {name: "used" for name, parameter in early.items() if is_reached(parameter)}
            agree(self.group, facts, what="parameters in use", remedy=remedy)

    def _mean(self, grad: Tensor | None) -> Tensor | None:
        if grad is not None and grad.is_sparse:
            return mean_over_ranks(grad.to_dense(), self.group).to_sparse(grad.sparse_dim())
        return None if grad is None else mean_over_ranks(grad, self.group)

    def _finish(self, task: int, current: _Pass) -> None:
        current.close()
        self._passes.pop(task, None)
        self._reductions.settle()
        self._claimed, self._wrapped = set(), False
        if current.averages:
            parameters, self._unaveraged = self._unaveraged.values(), {}
            statuses = {parameter: status_of(parameter) for parameter in parameters}
            average_parameters({**statuses, **current.overlap.statuses()}, self.group)

    def _attach(self, unit: Any) -> None:
        if unit not in self._overrides:
            self._overrides[unit] = Override(unit, reduction_method(unit), self._reduce_unit)

    def _reduce_unit(self, unit: Any, original: Callable[..., Any], /, *args: Any) -> Any:
        if never_gathered(unit):
            return None  # it has no gradients, and FSDP2 would look for them while it accumulates in mixed precision
        # FSDP2's `finalize_backward` reduces after the pass has ended.
        afterwards = not in_backward()
        if not afterwards:
            self._last_pass_was_split = bool(self._passes)
        if self._last_pass_was_split:
            self._reductions.prepare(unit)
        result = original(*args)
        if afterwards:
            self._reductions.settle()
        return result


def _watch(on_backward: Callable[[Any], None], output: Tensor) -> Tensor:
    """A pass that starts at an output is noticed at once, while all that it will reach is still ahead."""
    # A view that is changed in place loses its hooks; its base does not.
    for watched in (output, view_base(output)):
        if watched is not None and watched.grad_fn is not None:
            watched.register_hook(on_backward)
    return output


def _first_order(sources: Tensor, grad: Tensor | None) -> Tensor | None:
    return first_order(grad, sources)


def _hook_first(parameter: nn.Parameter, hook: Callable[..., Any]) -> Any:
    earlier = list(gradient_hooks(parameter) or ())
    handle = parameter.register_hook(hook)
    hooks: Any = gradient_hooks(parameter)
    for key in earlier:  # autograd goes by the order of insertion, whatever `move_to_end` says
        hooks[key] = hooks.pop(key)
    return handle


def _decoder(towers: Sequence[Tower]) -> tuple[set[nn.Module], set[nn.Module]]:
    """The text towers' modules; and their layers, if there is just one such tower."""
    texts = [tower for tower in towers if tower.kind == "text"]
    owner, name = locate(texts[0].module, texts[0].layers)
    layers = set(getattr(owner, name).modules()) if len(texts) == 1 else set()
    return {module for tower in texts for module in tower.module.modules()}, layers
