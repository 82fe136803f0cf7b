"""Which cache a split call gets: the one that it is given, a split one, or none.

A stock decoder returns a cache without being asked. A split model builds one too, unless the call is plainly not the
start of decoding. Then it returns a stand-in, so that a caller who does go on gets an error, and not a text without
its context.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import Cache, GenerationMixin, PreTrainedModel
from transformers.utils import ModelOutput

from spcore.compat import transformers as compat
from spcore.errors import SpcoreError
from spcore.kit import documents
from spcore.model.discovery.detect import mixers
from spcore.model.generation.generate import new_cache
from spcore.model.generation.split_cache import SplitCache
from spcore.model.generation.withheld import WithheldCache, withhold
from spcore.model.split.memory import is_checkpointed

if TYPE_CHECKING:
    from spcore.model.entry.entry import Call
    from spcore.model.split.state import Parallel, SplitTower


@dataclasses.dataclass
class DefaultCache:
    """For a call without `use_cache`. withheld_because: why none is to be built. cache: what the decoder has made."""

    withheld_because: str | None = None
    cache: Cache | None = None


def cache_of(arguments: Mapping[str, Any]) -> Any:
    return next((arguments[name] for name in compat.CACHE_ARGUMENTS if arguments.get(name) is not None), None)


def choose_cache(
    call: Call,
    module: nn.Module,
    names: tuple[str, ...],
    arguments: dict[str, Any],
    tower: SplitTower | None,
    given: Mapping[str, Any],
) -> DefaultCache | None:
    """Set the cache and `use_cache` among the `arguments` of one of the modules through which a call passes.

    `names` are its parameters, and `given` is the call's packing. Returns None if the caller has made the choice.
    """
    cache, asked = cache_of(arguments), arguments.get("use_cache")
    if not isinstance(cache, SplitCache | None) and cache is not call.filled:
        raise SpcoreError(
            f"{type(module).__name__} is handed a {type(cache).__name__} in the middle of a split call. "
            "Pass that cache to the outer call, or make the call inside spcore.unsplit(model)."
        )
    if cache is not None:
        return None
    if not isinstance(module, PreTrainedModel):
        return call.default_cache
    if asked and not _checkpointing_drops_it(module) and _add_split_cache(call.parallel, module, names, arguments):
        return None
    if "use_cache" in names and (tower is not None or not asked or _checkpointing_drops_it(module)):
        arguments["use_cache"] = False  # or the model would make an ordinary one
    # A model around the decoder passes that False on, so only the outermost can tell that the caller left it open.
    default = call.default_cache or (DefaultCache() if asked is None else None)
    if default is None or asked:
        return None
    default.withheld_because = default.withheld_because or _reason_to_withhold(call.parallel, module, arguments)
    if tower is not None and "use_cache" in names and _stock_returns_one(tower):
        reason = default.withheld_because or _decoders_reason_to_withhold(tower, given)
        if reason is None and _add_split_cache(call.parallel, module, names, arguments):
            arguments["use_cache"], default.cache = True, cache_of(arguments)
        else:
            default.cache = WithheldCache(reason or "it was not asked to")
    return default


def _add_split_cache(parallel: Parallel, module: nn.Module, names: tuple[str, ...], arguments: dict[str, Any]) -> bool:
    cache_name = next((name for name in compat.CACHE_ARGUMENTS if name in names), None)
    if cache_name is None:
        return False
    for name in compat.CACHE_ARGUMENTS:
        if name not in names[: names.index(cache_name) + 1]:
            arguments.pop(name, None)  # the other version's name for it, passed as None
    arguments[cache_name] = new_cache(parallel, module)
    return arguments[cache_name] is not None


def _checkpointing_drops_it(module: nn.Module) -> bool:
    """As transformers does, and so the call may be packed."""
    trains = module.training and torch.is_grad_enabled()
    return trains and any(getattr(inner, "gradient_checkpointing", False) for inner in module.modules())


def _reason_to_withhold(parallel: Parallel, module: nn.Module, arguments: Mapping[str, Any]) -> str | None:
    if any(arguments.get(name) is not None for name in ("labels", "shift_labels")):
        return "it had labels"
    if parallel.reducer is not None:
        return "it reduced its logits"
    stock_head = isinstance(module, PreTrainedModel) and module.base_model is not module
    if stock_head and not isinstance(module, GenerationMixin) and compat.is_own_function(type(module).forward):
        return f"{type(module).__name__} does not generate"
    return None


def _stock_returns_one(tower: SplitTower) -> bool:
    config = tower.spec.module.config
    # Some decoders never read `is_decoder`, and leave it False.
    is_causal = any(getattr(mixer, "is_causal", False) for _, mixer in mixers(tower.spec, tower.layers[0]))
    decodes = tower.spec.kind == "text" and (is_causal or getattr(config, "is_decoder", True))
    return decodes and getattr(config, "use_cache", False) and not _checkpointing_drops_it(tower.spec.module)


def _decoders_reason_to_withhold(tower: SplitTower, given: Mapping[str, Any]) -> str | None:
    if documents.is_packed(given):
        return "its batch was packed"
    if torch.is_grad_enabled() and tower.spec.module.training and any(map(is_checkpointed, tower.layers)):
        return "its layers were checkpointed"
    return None


def with_cache(output: Any, cache: Cache) -> Any:
    """`output` with the cache, if the model has left it out. A withheld one has no slot in a tuple."""
    if type(output) is tuple:
        return tuple(item for item in output if not isinstance(item, WithheldCache))
    fields = [field.name for field in dataclasses.fields(output)] if isinstance(output, ModelOutput) else []
    name = next((name for name in fields if name in compat.CACHE_ARGUMENTS), None)
    if name is None or not isinstance(getattr(output, name), WithheldCache | None):
        return output
    if isinstance(cache, WithheldCache):
        withhold(output, name, cache)
    else:
        later = [key for key in output if key not in fields[: fields.index(name)]]
        setattr(output, name, cache)
        for key in later:
            output.move_to_end(key)
    return output
