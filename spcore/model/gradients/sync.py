"""Sees to it that each gradient is averaged over the group, since the ranks' mean is the unsplit model's gradient.

A call with gradients works out its `Duties`, and hooks its graph (see `graph`). Any backward pass that reaches that
graph then takes those duties on.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from spcore.compat import deepspeed
from spcore.compat.deepspeed import DeepSpeedEngine
from spcore.compat.fsdp import Unit, never_gathered, reduction_method
from spcore.compat.torch import (
    after_backward,
    backward_fills_all_gradients,
    backward_pass_id,
    current_node,
    gradient_hooks,
    in_backward,
    is_dtensor,
    view_base,
)
from spcore.distributed.agreement import agree
from spcore.distributed.averaging import average_parameters, status_of
from spcore.distributed.collectives import mean_over_ranks
from spcore.distributed.first_order import depending_on, first_order
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.kit.family import Tower
from spcore.kit.lazy import Lazy
from spcore.model.gradients.duties import Duties, SyncMode, find_duties
from spcore.model.gradients.graph import CallGraph, Reach, reached_from
from spcore.model.gradients.origins import own_leaf
from spcore.model.gradients.outside import agree_on_outside_weights
from spcore.model.gradients.overlap import Boundaries, Overlap
from spcore.model.patching.overrides import Override
from spcore.model.replicas.tensor_axis import GradientCheck
from spcore.model.wrappers import fsdp, zero
from spcore.model.wrappers.fsdp_skipped_towers import SkippedTowers, may_skip
from spcore.model.wrappers.survey import Survey
from spcore.nested import list_tensors, map_tensors


class _BackwardPass:
    """Only autograd holds this, so its hooks are removed when the pass ends, by an error too.

    Attributes:
        averages: False if all the calls that it has reached are postponed by `no_sync`.
        has_reentrant_experts: Whether it has reached a call with divided experts in re-entrant checkpoints.
        hooked: The ids of the parameters that it averages early.
    """

    def __init__(self, group: Group) -> None:
        self.averages = False
        self.has_reentrant_experts = False
        self.hooked: set[int] = set()
        self.overlap = Overlap(group)
        self.hooks = ExitStack()
        self.hooks.callback(self.overlap.wait)
        self.close = weakref.finalize(self, self.hooks.close)


class GradientSync:
    """One model's averaging: what a forward pass arranges, and what autograd and FSDP2 then call."""

    def __init__(self, root: nn.Module, group: Group, peers: Group, mode: SyncMode) -> None:
        self.root = root
        self.group = group
        self.peers = peers
        self.mode = mode
        self._tensor_axis_check = GradientCheck(peers)
        self._postponed = False
        self._reset()

    def _reset(self) -> None:
        self._unaveraged: dict[int, nn.Parameter] = {}  # by id: those whose `.grad` awaits the late average
        self._passes: weakref.WeakValueDictionary[int, _BackwardPass] = weakref.WeakValueDictionary()
        self._fsdp_reductions = fsdp.Reductions(self.group, bool(self.mode))
        self.skipped_towers = SkippedTowers(self.group, self._fsdp_reductions.due)
        self._fsdp_overrides: dict[Unit, Override] = {}
        self._last_pass_was_split = False
        self._boundaries: Boundaries | None = None  # of the call that is running
        self._divider: zero.Divider | None = None
        # Since the last backward pass: the parameters that layers have used, and whether a wrapper has made a call.
        self._claimed: set[int] = set()
        self._wrapped = False

    def __deepcopy__(self, memo: dict[int, Any]) -> GradientSync:
        copied = GradientSync(self.root, self.group, self.peers, self.mode)
        memo[id(self)] = copied  # first, since the root leads back here
        copied.root = copy.deepcopy(self.root, memo)
        return copied

    def undo(self) -> None:
        for override in self._fsdp_overrides.values():
            override.undo()
        self._reset()

    @contextmanager
    def postponing(self) -> Iterator[None]:
        before, self._postponed = self._postponed, True
        try:
            yield
        finally:
            self._postponed = before

    # The forward pass.

    def run(
        self,
        forward: Callable[[], Any],
        arguments: Mapping[str, Any],
        towers: Sequence[Tower],
        survey: Survey,
        graph: CallGraph,
        *,
        compares_values: bool,
    ) -> Any:
        """Make one call of the model, which builds `graph`, and arrange for its backward passes."""
        # 1. Decide who averages what.
        duties = None
        if torch.is_grad_enabled():
            self._prepare_wrappers(survey)
            duties = find_duties(self.root, survey, self.group, self.mode)
            graph.on_backward = partial(self._on_backward, duties, graph.reach)
        else:
            graph.on_backward = self._refuse_backward
        for unit in fsdp.all_units(survey.states):
            if unit not in self._fsdp_overrides:
                self._fsdp_overrides[unit] = Override(unit, reduction_method(unit), self._reduce_fsdp_unit)

        # 2. Make the call.
        if may_skip(towers) and survey.engine is not None:
            zero.check_same_inputs(survey.engine, arguments)
        boundaries = None
        if duties is not None and duties.late and not duties.wrapped:
            unclaimed = {id(parameter) for parameter in duties.late.values()} - self._claimed
            boundaries = Boundaries(unclaimed, self._on_boundary)
            output = self._run_with_boundaries(forward, boundaries)
        else:
            output = self.skipped_towers.run(forward, arguments, towers, survey)
        if duties is None:
            return output
        self._wrapped |= duties.wrapped

        # 3. Add the tensors that the call has used as weights, though they are not the model's.
        if self.group.size > 1:
            outside = agree_on_outside_weights(
                graph, survey, boundaries, averages=bool(self.mode), compares_values=compares_values
            )
            duties.sources += outside.values()
            if self.mode:
                duties.trainable.update(outside)
                duties.early.update(outside)

        # 4. Notice at once a pass that starts at an output, while all that it will reach is still ahead.
        if survey.states:
            output = map_tensors(output, _without_view)
        if duties.trainable or survey.states or duties.engine is not None:
            for tensor in list_tensors(output):
                _hook_output(tensor, graph.on_backward)
        return output

    def _prepare_wrappers(self, survey: Survey) -> None:
        if not self.mode or self.group.size == 1:
            return
        for unit in fsdp.all_units(survey.states):
            self._fsdp_reductions.check(unit, survey.axes)
        if survey.engine is not None and zero.sums_over(survey.engine, self.group):
            self._divider = zero.Divider.of(survey.engine, self.group)
        else:
            self._divider = None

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
        if layer in self.skipped_towers.differentiated and not hidden.requires_grad:
            hidden = own_leaf(hidden).clone()  # the layer may change it in place
        return hidden if self._boundaries is None else self._boundaries.mark(layer, hidden)

    # The backward pass.

    def _refuse_backward(self, grads: object) -> None:
        if self.mode and self.group.size > 1:
            raise SpcoreError(
                "The model was called without gradients, and has turned them on inside, so spcore has not prepared "
                "to average them. Call it under torch.enable_grad()."
            )

    def _on_backward(self, duties: Duties, reach: Reach, grads: object) -> None:
        """Called at many nodes of a call's graph. The first that a pass reaches makes it take on the duties."""
        pass_id = backward_pass_id()
        if pass_id == duties.last_pass:
            return
        duties.last_pass = pass_id
        current = self._passes.get(pass_id) or self._start_pass(pass_id)

        if duties.trains_divided_experts and reach.is_reentrant:
            _refuse_second_reentrant_call(current)
        self._hook_early_averages(current, duties)
        if reach.is_split and torch.is_grad_enabled():  # `create_graph`
            _refuse_second_derivatives(current, duties.sources)
        if backward_fills_all_gradients():
            self._unaveraged.update({id(parameter): parameter for parameter in duties.late.values()})
            current.overlap.expect(duties.late.values())
        self._last_pass_was_split = True
        self._wrapped |= duties.wrapped
        if not self._postponed and not duties.postponed:
            current.averages = True

    def _start_pass(self, pass_id: int) -> _BackwardPass:
        current = self._passes[pass_id] = _BackwardPass(self.group)
        self._claimed = set()  # now, in case the pass fails
        after_backward(current.overlap.wait)
        # Queued from a callback, it runs after those that DDP and FSDP2 have yet to queue.
        finish = partial(self._finish_pass, pass_id, current)
        after_backward(partial(after_backward, finish))
        return current

    def _hook_early_averages(self, current: _BackwardPass, duties: Duties) -> None:
        # No wrapper reduces what `autograd.grad` returns. A DeepSpeed engine that is bypassed may take the gradients
        # or leave them. In both cases, all gradients are averaged early.
        is_plain_backward = backward_fills_all_gradients()
        engine = duties.engine
        is_bypassed = engine is not None and not (duties.through_engine or deepspeed.is_in_backward(engine))
        if is_plain_backward and not is_bypassed:
            early = duties.early
        else:
            early, engine = duties.trainable, None

        if early or engine is not None:
            self._check_same_gradients(engine, early)
        if self._divider is not None and engine is None:
            raise SpcoreError(
                "DeepSpeed sums gradients over the group here, which spcore corrects only in the engine's own backward "
                "pass. Use engine.backward(loss), or give DeepSpeed no sequence-parallel size and let it average."
            )
        for parameter in early.values():
            if id(parameter) not in current.hooked and parameter.requires_grad:
                current.hooked.add(id(parameter))
                current.hooks.enter_context(_hook_first(parameter, self._mean))

    def _check_same_gradients(self, engine: DeepSpeedEngine | None, early: Mapping[str, Tensor]) -> None:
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

    def _mean(self, grad: Any) -> Tensor | None:
        if grad is None:
            return None
        if is_dtensor(grad):  # the group's ranks hold the same part of it
            mean = mean_over_ranks(grad.to_local(), self.group)
            return type(grad).from_local(
                mean, grad.device_mesh, grad.placements, shape=grad.shape, stride=grad.stride()
            )
        if grad.is_sparse:
            return mean_over_ranks(grad.to_dense(), self.group).to_sparse(grad.sparse_dim())
        return mean_over_ranks(grad, self.group)

    def _on_boundary(self, parameters: list[nn.Parameter]) -> None:
        """The pass has come to the input of the layer that has these parameters."""
        current = self._passes.get(backward_pass_id())
        # A wrapper may be reducing `.grad` in place; `create_graph` records how `.grad` is made.
        if current is None or not current.averages or self._wrapped or torch.is_grad_enabled():
            return
        if backward_fills_all_gradients():
            current.overlap.start([parameter for parameter in parameters if parameter.requires_grad])

    def _finish_pass(self, pass_id: int, current: _BackwardPass) -> None:
        current.close()
        self._passes.pop(pass_id, None)
        self._fsdp_reductions.settle()
        self._claimed = set()
        self._wrapped = False
        if current.averages:
            statuses = {parameter: status_of(parameter) for parameter in self._unaveraged.values()}
            self._unaveraged = {}
            average_parameters({**statuses, **current.overlap.statuses()}, self.group)
        if self.peers is not self.group:
            self._tensor_axis_check.after_pass(self.root)

    def _reduce_fsdp_unit(self, unit: Unit, original: Callable[..., Any], /, *args: Any) -> Any:
        """The override of the method in which FSDP2 reduces a unit's gradients."""
        if never_gathered(unit):
            return None  # it has no gradients, and FSDP2 would look for them while it accumulates in mixed precision
        is_during_pass = in_backward()  # FSDP2's `finalize_backward` reduces after the pass has ended
        if is_during_pass:
            self._last_pass_was_split = bool(self._passes)
        if self._last_pass_was_split:
            self._fsdp_reductions.prepare(unit)
        result = original(*args)
        if not is_during_pass:
            self._fsdp_reductions.settle()
        return result


def _refuse_second_reentrant_call(current: _BackwardPass) -> None:
    """The experts are a unit of FSDP2 inside the checkpoint, which would leave a gradient to the next step."""
    if current.has_reentrant_experts:
        raise SpcoreError(
            "This backward pass goes through several calls of a model with expert parallelism, in which FSDP2 loses "
            "the experts' gradients under re-entrant checkpoints. Checkpoint with use_reentrant=False."
        )
    current.has_reentrant_experts = True


def _without_view(output: Tensor) -> Tensor:
    """FSDP2's hook on a view is lost if the caller changes it in place."""
    return output.clone() if output.requires_grad and view_base(output) is not None else output


def _hook_output(output: Tensor, hook: Callable[[Any], None]) -> None:
    """A view that is changed in place loses its hooks; its base does not."""
    if isinstance(output, Lazy):  # its shard has the hook already
        return
    for tensor in (output, view_base(output)):
        if tensor is not None and tensor.grad_fn is not None:
            tensor.register_hook(hook)


def _refuse_second_derivatives(current: _BackwardPass, weights: list[Tensor]) -> None:
    """Make each weight's gradient raise if it is differentiated, with respect to any of them."""
    all_weights = depending_on(weights)
    for weight in weights:
        if weight.requires_grad:
            current.hooks.enter_context(weight.register_hook(lambda grad: first_order(grad, all_weights)))


def _hook_first(parameter: Tensor, hook: Callable[..., Any]) -> RemovableHandle:
    """`register_hook`, but ahead of the hooks that are there already."""
    earlier_keys = list(gradient_hooks(parameter) or ())
    handle = parameter.register_hook(hook)
    hooks = gradient_hooks(parameter)
    for key in earlier_keys:  # autograd goes by the order of insertion, whatever `move_to_end` says
        hooks[key] = hooks.pop(key)
    return handle
