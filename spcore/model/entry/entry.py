"""One call of a parallel model, from whichever of its modules the caller enters by."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from spcore.attention.mask import Mask
from spcore.compat import transformers as compat
from spcore.errors import SpcoreError
from spcore.kit import documents
from spcore.kit.lazy import Lazy, Sharded, map_tensors
from spcore.model.entry.rank_check import Start, compare_ranks
from spcore.model.generation.cache_choice import DefaultCache, cache_of, choose_cache, with_cache
from spcore.model.generation.cached_pass import CachedCut
from spcore.model.generation.filling_pass import WHY_WHOLE, FillingCut
from spcore.model.generation.split_cache import SplitCache
from spcore.model.generation.withheld import WithheldCache
from spcore.model.gradients.graph import CallGraph
from spcore.model.guard import guard
from spcore.model.loss import head
from spcore.model.patching.overrides import by_name, by_position, parameter_names, shadowed
from spcore.model.replicas.randomness import Randomness, first_ranks_host_draws
from spcore.model.scope import scope
from spcore.model.split.state import Parallel, SplitTower
from spcore.model.split.tower_pass import Cut
from spcore.model.wrappers import fsdp
from spcore.model.wrappers.placement import compute_device
from spcore.model.wrappers.survey import Survey, survey


class Call:
    """masks: built by transformers, and not yet taken by a tower. given: the caller's packing and padding.

    filled: the caller's own cache, if the call fills it.
    """

    def __init__(self, parallel: Parallel, split: bool, start: Start, device: torch.device) -> None:
        self.parallel, self.split, self.start = parallel, split, start
        self.randomness = Randomness(start.seed if split else None, parallel.group.rank, device)
        self.tracks_gradients = torch.is_grad_enabled()
        self.graph = CallGraph(parallel.group)
        self.masks: list[Mask] = []
        self.given: dict[str, Any] = {}
        self.parameters: set[str] = set()
        self.default_cache: DefaultCache | None = None
        self.filled: Cache | None = None
        self.lazy_outputs = False
        self.ran_head = False

    def assemble(self, tensor: Tensor) -> Tensor:
        return tensor.whole() if isinstance(tensor, Lazy) else tensor

    def cut(self, tower: SplitTower, arguments: dict[str, Any]) -> Cut:
        cache = cache_of(arguments)
        if cache is None:
            return Cut(self, tower, arguments)
        return (FillingCut if cache is self.filled else CachedCut)(self, tower, arguments, cache)


@dataclass(frozen=True)
class Entry:
    """The override of a method by which a call may enter: on a tower's module, or on a model around it."""

    parallel: Parallel
    method: str = "forward"

    @torch.compiler.disable  # a layer that is compiled by itself still runs compiled
    def __call__(self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        parallel, call = self.parallel, scope.call
        arguments = by_name(parameter_names(type(module), self.method), args, kwargs)
        if call is not None and call.parallel is parallel:
            return self._run(call, module, original, arguments, len(args))
        with parallel.group.call_lock:
            return self._enter(module, original, arguments, len(args))

    def _enter(
        self, module: nn.Module, original: Callable[..., Any], arguments: dict[str, Any], positional: int
    ) -> Any:
        parallel = self.parallel
        generation = None if parallel.alone else parallel.generation
        found: Survey | None
        if generation is not None and generation.found is not None and _only_decodes(module, arguments):
            # The ranks have compared this generation's arguments and first call, and they share every token since.
            found = generation.found
            call = Call(parallel, True, Start(), generation.device)
        else:
            found = None if parallel.alone else survey(parallel.root, parallel.group)
            call = self._begin(module, arguments, found)
            if generation is not None and generation.ends_together:
                generation.found = found
        if call.split and call.tracks_gradients:
            arguments = map_tensors(arguments, call.graph.with_true_gradient)
        with ExitStack() as stack:
            stack.callback(call.graph.close)
            stack.enter_context(scope.bound(call=call, parallel=parallel if call.split else None, shard=None))
            stack.enter_context(first_ranks_host_draws(parallel.group, call.start.host))
            if call.split:
                stack.enter_context(parallel.patches.applied())
                stack.enter_context(call.randomness.shared())
                stack.enter_context(compat.explaining_unmatched_features())
            forward = partial(self._run, call, module, original, arguments, positional)
            if found is None:
                return forward()
            towers, compares = [tower.spec for tower in parallel.towers], parallel.weights.enabled
            output = parallel.gradients.run(forward, arguments, towers, found, call.graph, compares)
            parallel.weights.check_suspects(parallel.root)
            return output

    def _begin(self, module: nn.Module, arguments: Mapping[str, Any], found: Survey | None) -> Call:
        parallel, group, cache = self.parallel, self.parallel.group, cache_of(arguments)
        if isinstance(cache, WithheldCache):
            cache.refuse()
        # Under FSDP2's CPU offload, the weights wait on the host.
        device = (
            fsdp.compute_device(found.states[0])
            if found is not None and found.states
            else compute_device(module, arguments.values())
        )
        group.use_device(device)
        start = Start()
        if found is not None and group.size > 1:
            start = compare_ranks(parallel, module, self.method, arguments, cache, found, device)
        split = not parallel.alone and (start.fills or isinstance(cache, SplitCache | None))
        call = Call(parallel, split, start, device)
        call.filled = cache if start.fills else None
        if not call.split and not parallel.alone:
            parallel.whole.note(f"a call with a {type(cache).__name__}", WHY_WHOLE)
        if not call.split and torch.is_grad_enabled():
            parallel.note_unsplit_graph()
        return call

    def _run(
        self, call: Call, module: nn.Module, original: Callable[..., Any], arguments: dict[str, Any], positional: int
    ) -> Any:
        tower = self.parallel.tower_of(module) if self.method == "forward" else None
        head_name = head.head_name(module) if self.method == "forward" else None
        # Lazy tensors pass only through transformers' own code, never into the caller's or a wrapper's.
        outermost = call.split and not call.lazy_outputs and (tower is not None or isinstance(module, PreTrainedModel))
        default = None
        with ExitStack() as stack:
            if call.split:
                names = parameter_names(type(module), self.method)
                call.parameters.update(names)
                _refuse_attention_weights(module, arguments)
                given = {**call.given, **documents.marks(arguments, packing=self.parallel.options.packing)}
                default = choose_cache(call, module, names, arguments, tower, given)
                if "attention_mask" in names and cache_of(arguments) is None:
                    withheld = tower is not None and default is not None and default.cache is not None
                    documents.stop_cuts_at_jumps(arguments, packing=self.parallel.options.packing, withheld=withheld)
                changes = compat.routed_configs([module], only=self.parallel.tower_configs())
                changes.update({(call, "given"): given, (call, "default_cache"): default})
                if head_name is not None:
                    changes.update(head.head_changes(call, module, head_name, arguments))
                stack.enter_context(shadowed({**changes, **({(call, "lazy_outputs"): True} if outermost else {})}))
                if tower is not None:
                    stack.enter_context(call.cut(tower, dict(arguments)).running())
            args, kwargs = by_position(arguments, positional)
            output = original(*args, **kwargs)
        if head_name is not None:
            output = head.finish_logits(call, module, output, arguments)
        if outermost:
            output = map_tensors(output, call.assemble)
        return output if default is None or default.cache is None else with_cache(output, default.cache)


def _refuse_attention_weights(module: nn.Module, arguments: Mapping[str, Any]) -> None:
    wanted = arguments.get("output_attentions")
    if getattr(getattr(module, "config", None), "output_attentions", False) if wanted is None else wanted:
        raise SpcoreError(
            "output_attentions asks for length x length weights, which a split model never builds. "
            "Leave it out, or make that call inside spcore.unsplit(model)."
        )


def run_projector(module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The override of a token-wise projector's `forward`: each rank projects a share of the tokens."""
    call = scope.call
    if call is None or not call.split or len(args) != 1 or kwargs or not args[0].numel():
        return original(*args, **kwargs)
    features = Sharded.evenly(args[0], call.parallel.group)
    given = features.local[None]
    with guard.tokenwise(call.parallel, module, given, forward=original), call.randomness.own():
        local = original(given).squeeze(0)
    return Sharded.of(local, features.tokens, features.leading).whole()


def _only_decodes(module: nn.Module, arguments: Mapping[str, Any]) -> bool:
    cache = cache_of(arguments)
    trains = module.training or torch.is_grad_enabled()
    return isinstance(cache, SplitCache) and cache.get_seq_length() > 0 and not trains
