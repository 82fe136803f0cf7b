"""Which cache a split call gets: the one that it is given, a split one, or none.

A stock decoder returns a cache without being asked. A split model builds one too, unless the call is plainly not the
start of decoding. Then it returns a `WithheldCache`, so that a caller who does go on gets an error, and not a text
without its context.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import Cache, GenerationMixin, PreTrainedModel
from transformers.utils import ModelOutput

from spcore.compat import transformers as compat
from spcore.errors import SpcoreError
from spcore.kit.documents import Marks, is_packed
from spcore.model.discovery.towers import mixers
from spcore.model.generation.split_cache import SplitCache, new_cache, unwrapped_cache
from spcore.model.generation.withheld import WithheldCache, withhold
from spcore.model.split.call import Call, DefaultCache
from spcore.model.split.offload import is_checkpointed
from spcore.model.split.state import Parallel
from spcore.model.split.tower import SplitTower


def cache_of(parallel: Parallel, arguments: Mapping[str, Any]) -> Any:
    """The cache among a call's arguments, under any of its names; or None."""
    cache = next((arguments[name] for name in parallel.cache_names if arguments.get(name) is not None), None)
    return unwrapped_cache(cache)


def choose_cache(
    call: Call,
    module: nn.Module,
    parameters: tuple[str, ...],
    arguments: dict[str, Any],
    tower: SplitTower | None,
    marks: Marks,
) -> DefaultCache | None:
    """Set the cache and `use_cache` among the `arguments` of one of the modules through which a call passes.

    `tower` is the module's own, if it is one. Returns None if the caller has made the choice.
    """
    # 1. A cache that is passed in stays.
    cache = cache_of(call.parallel, arguments)
    if cache is not None:
        if not isinstance(cache, SplitCache) and cache is not call.filled:
            raise SpcoreError(
                f"{type(module).__name__} is handed a {type(cache).__name__} in the middle of a split call. "
                "Pass that cache to the outer call, or make the call inside spcore.unsplit(model)."
            )
        return None
    if not isinstance(module, PreTrainedModel):
        return call.nesting.default_cache

    # 2. `use_cache=True` gets a split one. Otherwise the model must not make an ordinary one.
    use_cache = arguments.get("use_cache")
    wants_cache = use_cache and not _training_drops_it(module)
    if wants_cache and _add_split_cache(call.parallel, module, parameters, arguments):
        return None
    if "use_cache" in parameters and (tower is not None or not wants_cache):
        arguments["use_cache"] = False

    # 3. A model around the decoder passes that False on, so only the outermost can tell that the caller left it open.
    default = call.nesting.default_cache
    caller_said_false = use_cache is not None and default is None
    if use_cache or caller_said_false:
        return None
    if default is None:
        default = DefaultCache()
    if default.withheld_because is None:
        default.withheld_because = _models_reason_to_withhold(call.parallel, module, arguments)

    # 4. The decoder then makes the cache that the stock one would have returned, or withholds it.
    if tower is not None and "use_cache" in parameters and _stock_returns_one(tower):
        reason = default.withheld_because or _decoders_reason_to_withhold(tower, marks)
        if reason is None and _add_split_cache(call.parallel, module, parameters, arguments):
            arguments["use_cache"] = True
            default.cache = cache_of(call.parallel, arguments)
        else:
            default.cache = WithheldCache(reason or "it was not asked to")
            _mask_as_if_cached(module, arguments)
    return default


def _mask_as_if_cached(decoder: nn.Module, arguments: dict[str, Any]) -> None:
    tokens = arguments.get("input_ids")
    has_no_mask = arguments.get("attention_mask") is None
    if has_no_mask and tokens is not None and compat.hides_padding_unless_cached(type(decoder)):
        arguments["attention_mask"] = torch.ones_like(tokens)


def _add_split_cache(
    parallel: Parallel, module: nn.Module, parameters: tuple[str, ...], arguments: dict[str, Any]
) -> bool:
    """False if the module takes no cache, or has not exactly one decoder."""
    cache_name = next((name for name in parallel.cache_names if name in parameters), None)
    if cache_name is None:
        return False
    may_be_positional = parameters[: parameters.index(cache_name) + 1]
    for name in parallel.cache_names:
        if name not in may_be_positional:
            arguments.pop(name, None)  # another version's name for it, passed as None
    arguments[cache_name] = new_cache(parallel, module)
    return arguments[cache_name] is not None


def _training_drops_it(module: nn.Module) -> bool:
    """As transformers does, and so the call may be packed."""
    if module.training and compat.hides_padding_unless_cached(type(module)):
        return True
    trains = module.training and torch.is_grad_enabled()
    return trains and any(getattr(inner, "gradient_checkpointing", False) for inner in module.modules())


def _models_reason_to_withhold(parallel: Parallel, model: PreTrainedModel, arguments: Mapping[str, Any]) -> str | None:
    if any(arguments.get(name) is not None for name in ("labels", "shift_labels")):
        return "it had labels"
    if parallel.reducer is not None:
        return "it reduced its logits"
    has_head = model.base_model is not model
    if has_head and not isinstance(model, GenerationMixin) and compat.is_own_function(type(model).forward):
        return f"{type(model).__name__} does not generate"
    return None


def _stock_returns_one(tower: SplitTower) -> bool:
    config = tower.spec.module.config
    # Some decoders never read `is_decoder`, and leave it False.
    is_causal = any(map(_is_always_causal, mixers(tower.spec, tower.layers[0])))
    decodes = tower.spec.kind == "text" and (is_causal or getattr(config, "is_decoder", True))
    return decodes and getattr(config, "use_cache", False) and not _training_drops_it(tower.spec.module)


def _is_always_causal(mixer: nn.Module) -> bool:
    """A module that can also attend in both directions has one of these two settings."""
    return getattr(mixer, "is_causal", not hasattr(mixer, "is_decoder"))


def _decoders_reason_to_withhold(tower: SplitTower, marks: Marks) -> str | None:
    if is_packed(marks):
        return "its batch was packed"
    if torch.is_grad_enabled() and tower.spec.module.training and any(map(is_checkpointed, tower.layers)):
        return "its layers were checkpointed"
    return None


def with_cache(parallel: Parallel, output: Any, cache: Cache) -> Any:
    """`output` with the cache, if the model has left it out. A withheld one has no slot in a tuple."""
    if type(output) is tuple:
        return tuple(item for item in output if not isinstance(item, WithheldCache))
    if not isinstance(output, ModelOutput):
        return output
    fields = [field.name for field in dataclasses.fields(output)]
    name = next((name for name in fields if name in parallel.cache_names), None)
    if name is None or not isinstance(getattr(output, name), WithheldCache | None):
        return output
    if isinstance(cache, WithheldCache):
        withhold(output, name, cache)
        return output
    # A new item comes last, but `output[i]` has to follow the order of the fields.
    earlier_fields = fields[: fields.index(name)]
    later_items = [key for key in output if key not in earlier_fields]
    setattr(output, name, cache)
    for key in later_items:
        output.move_to_end(key)
    return output
