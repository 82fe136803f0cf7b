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

from spcore.attention.kernel import autocast_dtype
from spcore.attention.mask import Mask
from spcore.compat import transformers as compat
from spcore.distributed.agreement import agree, describe
from spcore.distributed.collectives import with_mean_gradient
from spcore.errors import SpcoreError
from spcore.model import documents, guard, head
from spcore.model.cache import SplitCache
from spcore.model.cached import CachedCut
from spcore.model.cut import Cut
from spcore.model.generation import new_cache
from spcore.model.lazy import Lazy, Sharded, map_tensors
from spcore.model.overrides import by_name, by_position, parameter_names, shadowed
from spcore.model.placement import compute_device
from spcore.model.randomness import Randomness, offer_seed
from spcore.model.scope import scope
from spcore.model.stacks import fsdp
from spcore.model.stacks.survey import Survey
from spcore.model.state import Parallel, SplitTower


class Call:
    """masks: built by transformers, and not yet taken by a tower. given: the caller's packing and padding."""

    def __init__(self, parallel: Parallel, split: bool, randomness: Randomness) -> None:
        self.parallel, self.split, self.randomness = parallel, split, randomness
        self.tracks_gradients = torch.is_grad_enabled()
        self.masks: list[Mask] = []
        self.given: dict[str, Any] = {}
        self.parameters: set[str] = set()
        self.token_shapes: set[tuple[int, ...]] = set()  # of the hidden states, whole and on each rank
        self.lazy_outputs = False

    def assemble(self, tensor: Tensor) -> Tensor:
        return tensor.whole() if isinstance(tensor, Lazy) else tensor

    def cut(self, tower: SplitTower, arguments: dict[str, Any]) -> Cut:
        cache = _cache(arguments)
        return Cut(self, tower, arguments) if cache is None else CachedCut(self, tower, arguments, cache)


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
        with parallel.group.turn:
            return self._enter(module, original, arguments, len(args))

    def _enter(
        self, module: nn.Module, original: Callable[..., Any], arguments: dict[str, Any], positional: int
    ) -> Any:
        parallel = self.parallel
        generation = None if parallel.alone else parallel.generation
        found: Survey | None
        if generation is not None and generation.found is not None and _only_decodes(module, arguments):
            # The ranks have compared this generation's arguments and first call, and they share every token since.
            found, checks = generation.found, False
            call = Call(parallel, True, Randomness(None, parallel.group.rank, generation.device))
        else:
            found, checks = None if parallel.alone else parallel.gradients.survey(), parallel.options.check_inputs
            call = self._begin(module, arguments, found)
            if generation is not None and generation.ends_together:
                generation.found = found
        if call.split and call.tracks_gradients and parallel.group.size > 1:
            arguments = map_tensors(arguments, self._with_true_gradient)
        with ExitStack() as stack:
            stack.enter_context(scope.bound(call=call, parallel=parallel if call.split else None, shard=None))
            if call.split:
                stack.enter_context(parallel.patches.applied())
                stack.enter_context(call.randomness.shared())
                stack.enter_context(compat.explaining_unmatched_features())
            forward = partial(self._run, call, module, original, arguments, positional)
            if found is None:
                return forward()
            towers = [tower.spec for tower in parallel.towers]
            return parallel.gradients.run(forward, arguments, towers, found, checks, call.token_shapes)

    def _begin(self, module: nn.Module, arguments: Mapping[str, Any], found: Survey | None) -> Call:
        parallel, group, cache = self.parallel, self.parallel.group, _cache(arguments)
        # Under FSDP2's CPU offload, the weights wait on the host.
        device = (
            fsdp.compute_device(found.states[0])
            if found is not None and found.states
            else compute_device(module, arguments.values())
        )
        group.follow(device)
        split, seed = not parallel.alone and isinstance(cache, SplitCache | None), None
        if found is not None and group.size > 1:
            contents = parallel.options.check_inputs
            facts = {name: describe(value, contents=contents) for name, value in arguments.items() if value is not None}
            facts["the method"] = f"{type(module).__name__}.{self.method}"
            facts["the cache's length"] = str(cache.get_seq_length() if isinstance(cache, Cache) else 0)
            facts["the mode"] = _mode(module, parallel, device.type)
            facts["the set of trainable weights"] = parallel.gradients.describe_weights(found, contents)
            remedy = "Give every rank of the group the same, whole batch, or run one rank alone in spcore.unsplit."
            seed = agree(group, facts, what="batches", remedy=remedy, offer=offer_seed())
        if not split and torch.is_grad_enabled():
            parallel.note_unsplit_graph()
        return Call(parallel, split, Randomness(seed if split else None, group.rank, device))

    def _with_true_gradient(self, tensor: Tensor) -> Tensor:
        return with_mean_gradient(tensor, self.parallel.group) if tensor.requires_grad else tensor

    def _run(
        self, call: Call, module: nn.Module, original: Callable[..., Any], arguments: dict[str, Any], positional: int
    ) -> Any:
        tower = self.parallel.tower_of(module) if self.method == "forward" else None
        head_name = head.head_name(module) if self.method == "forward" else None
        # Lazy tensors pass only through transformers' own code, never into the caller's or a wrapper's.
        outermost = call.split and not call.lazy_outputs and (tower is not None or isinstance(module, PreTrainedModel))
        with ExitStack() as stack:
            if call.split:
                self._prepare(call, module, arguments, tower)
                stack.enter_context(shadowed({(call, "given"): {**call.given, **_packing(arguments)}}))
                changes = compat.routed_configs([module], only=self.parallel.tower_configs())
                if head_name is not None:
                    changes.update(head.head_changes(call, module, head_name, arguments))
                stack.enter_context(shadowed({**changes, **({(call, "lazy_outputs"): True} if outermost else {})}))
                if tower is not None:
                    stack.enter_context(call.cut(tower, dict(arguments)).running())
            args, kwargs = by_position(arguments, positional)
            output = original(*args, **kwargs)
        if head_name is not None:
            output = head.finish_logits(call, module, output, arguments)
        return map_tensors(output, call.assemble) if outermost else output

    def _prepare(self, call: Call, module: nn.Module, arguments: dict[str, Any], tower: SplitTower | None) -> None:
        names = parameter_names(type(module), self.method)
        call.parameters.update(names)
        wanted = arguments.get("output_attentions")
        if getattr(getattr(module, "config", None), "output_attentions", False) if wanted is None else wanted:
            raise SpcoreError(
                "output_attentions asks for length x length weights, which a split model never builds. "
                "Leave it out, or make that call inside spcore.unsplit(model)."
            )
        cache = _cache(arguments)
        if not isinstance(cache, SplitCache | None):
            raise SpcoreError(
                f"{type(module).__name__} is handed a {type(cache).__name__} in the middle of a split call. "
                "Pass that cache to the outer call, or make the call inside spcore.unsplit(model)."
            )
        if cache is not None or not isinstance(module, PreTrainedModel):
            return
        if (
            arguments.get("use_cache")
            and module.training
            and call.tracks_gradients
            and module.is_gradient_checkpointing
        ):
            arguments["use_cache"] = False  # as transformers does, and so the call may be packed
        cache_name = next((name for name in compat.CACHE_ARGUMENTS if name in names), None)
        if arguments.get("use_cache") and cache_name is not None:
            for name in compat.CACHE_ARGUMENTS:
                if name not in names[: names.index(cache_name) + 1]:
                    arguments.pop(name, None)  # the other version's name for it, passed as None
            arguments[cache_name] = cache = new_cache(self.parallel, module)
        if cache is None and "use_cache" in names and (tower is not None or not arguments.get("use_cache")):
            arguments["use_cache"] = False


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


def _cache(arguments: Mapping[str, Any]) -> Any:
    return next((arguments[name] for name in compat.CACHE_ARGUMENTS if arguments.get(name) is not None), None)


def _packing(arguments: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: arguments[name] for name in documents.ARGUMENTS if isinstance(arguments.get(name), Tensor)}
    return {name: value for name, value in given.items() if name != "attention_mask" or value.ndim == 2}


def _only_decodes(module: nn.Module, arguments: Mapping[str, Any]) -> bool:
    cache = _cache(arguments)
    trains = module.training or torch.is_grad_enabled()
    return isinstance(cache, SplitCache) and cache.get_seq_length() > 0 and not trains


def _mode(module: nn.Module, parallel: Parallel, kind: str) -> str:
    """All else that decides which collectives run, and on what sizes."""
    checkpointed = sum(
        bool(getattr(layer, "gradient_checkpointing", False)) for t in parallel.towers for layer in t.layers
    )
    return (
        f"device={kind}, training={module.training}, grad={torch.is_grad_enabled()}, "
        f"autocast={autocast_dtype(kind)}, "
        f"checkpointed_layers={checkpointed}, reduce_logits={parallel.reducer is not None}, "
        f"keep_logits={parallel.options.keep_logits}"
    )
