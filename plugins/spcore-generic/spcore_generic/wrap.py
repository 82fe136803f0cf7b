"""What the fallback refuses by a tower's structure or by its layers' arguments, and how it splits the rest."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from spcore import Forward, Mask, RaggedWrap, Shard, Tower, UnsupportedModelError
from spcore_generic.cross import split_query_length
from spcore_generic.stacks import GenericTower, attention_modules, parameters

_REMEDY = "It needs a plugin of its own (`spcore new-plugin`)."
_MIXER = re.compile(r"(Attention|Mixer|LSTMLayer|RecurrentBlock)$")
_OTHER_SEQUENCE = re.compile(r"(encoder|image|vision|cross_attention|key_value)_(hidden_)?states")
# Containers in which one layer leaves its keys for a later one. What they hold is split already.
_SHARED = ("shared_kv_states",)
# One entry for each batch row. A shard is a single row, so they must all be the same.
_BY_ROW = ("lang_ids",)


class GenericWrap(RaggedWrap):
    """Checks each layer's arguments, and splits some that the default would not."""

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        refusal = _argument_refusal(forward, arguments)
        if refusal is not None:
            raise UnsupportedModelError(refusal)
        return super().mask(forward, arguments)

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        batch_size, length = shard.forward.shape
        # A factor for each query, shaped to broadcast over heads: its batch and token dimensions are not adjacent.
        factor_shape = (batch_size, 1, length - shard.forward.past, 1)
        special: dict[str, Any] = {}
        ordinary = {}
        for name, value in arguments.items():
            if getattr(value, "shape", None) == factor_shape:
                special[name] = shard.split(value[:, 0])[:, None]
            elif name in _BY_ROW and isinstance(value, Tensor):
                special[name] = value[:1]
            elif name == "query_length" and shard.forward.tower.memory:
                special[name] = split_query_length(shard, value)
            elif name in _SHARED:
                special[name] = value
            else:
                ordinary[name] = value
        return {**super().split(shard, ordinary), **special}


def make_wrap(tower: GenericTower) -> GenericWrap:
    refusal = structure_refusal(tower)
    if refusal is not None:
        raise UnsupportedModelError(refusal)
    return GenericWrap()


def _label(tower: Tower) -> str:
    path = f"{tower.name}.{tower.layers}" if tower.name else tower.layers
    return f"`{path}` ({type(tower.module).__name__})"


def structure_refusal(tower: Tower) -> str | None:
    """Why no batch could be split in this tower, if that shows in its modules."""
    module = tower.module
    label = _label(tower)
    layers = module.get_submodule(tower.layers)
    classes = [type(inner).__name__ for inner in layers.modules()]
    if not tower.attention and not attention_modules(layers):
        mixers = [name for name in classes if _MIXER.search(name)]
        example = f", such as {mixers[0]}" if mixers else ""
        return (
            f"The layers at {label} never call transformers' attention interface: they mix tokens in code of "
            f"their own{example}. {_REMEDY}"
        )
    indexers = [name for name in classes if name.endswith("Indexer")]
    if indexers:
        return f"The layers at {label} choose their keys with {indexers[0]}, which would see one shard alone. {_REMEDY}"
    if any(isinstance(layer, nn.ModuleList) for layer in layers.children()):
        return f"The layers at {label} come in stages, each a list of its own, and only one list is split. {_REMEDY}"
    if tower.kind != "text" and any(hasattr(inner, "shift_size") for inner in layers.modules()):
        return f"The layers at {label} attend within shifted windows of a grid, which a shard would cut. {_REMEDY}"
    if any(_computes_a_bias(attention) for attention in attention_modules(layers)):
        return f"The layers at {label} compute a bias for each pair of tokens, and a shard lacks most pairs. {_REMEDY}"
    if isinstance(tower, GenericTower) and (cause := _hidden_second_sequence(tower, layers)):
        return f"The layers at {label} {cause}. {_REMEDY}"
    if isinstance(tower, GenericTower) and tower.siblings:
        others = " and ".join(f"`{name}`" for name in tower.siblings)
        return (
            f"One `forward` runs both the layers at {label} and those at {others}, and the fallback can follow only "
            f"one stack through it. {_REMEDY}"
        )
    return None


def _hidden_second_sequence(tower: GenericTower, layers: nn.Module) -> str | None:
    """How the layers attend to a second sequence that is no argument of theirs, if they do."""
    if tower.memory:
        return None
    if "decoder_input_ids" in parameters(tower.module) and "input_ids" not in parameters(tower.module):
        return "read their encoder's keys from its cache, and a split cache serves only the tower that has filled it"
    takes_another = any(_OTHER_SEQUENCE.fullmatch(name) for layer in layers.children() for name in parameters(layer))
    crossing = [module for name, module in layers.named_modules() if name.endswith(".cross_attention")]
    if not takes_another and any("encoder_hidden_states" in parameters(module) for module in crossing):
        return "attend to a second sequence that they make themselves, such as another row of the batch"
    return None


def _computes_a_bias(attention: nn.Module) -> bool:
    """One that is only handed a `position_bias` may be handed `None`."""
    if hasattr(attention, "relative_attention_bias"):
        return True
    code = getattr(inspect.unwrap(type(attention).forward), "__code__", None)
    return code is not None and "position_bias" in code.co_varnames and "position_bias" not in parameters(attention)


def _argument_refusal(forward: Forward, arguments: Mapping[str, Any]) -> str | None:
    """Why a layer with these arguments cannot be split, if it cannot."""
    label = _label(forward.tower)
    batch_size, length = forward.shape
    given = forward.arguments.get("attention_mask")
    is_callers_mask = isinstance(given, Mapping) or (isinstance(given, Tensor) and given.ndim > 2)
    packed = len(forward.documents) > batch_size
    for name, value in arguments.items():
        if not isinstance(value, Tensor) or name in (forward.tower.memory, forward.tower.memory_mask):
            continue
        # Were the other sequence as long as this one, it would be split alike, and be given this one's mask.
        if _OTHER_SEQUENCE.fullmatch(name):
            return f"The layers at {label} get a second sequence, `{name}`, in a way that is not known. {_REMEDY}"
        if name.endswith("_kv_states") and name not in _SHARED and (batch_size > 1 or value.shape[1] == length):
            return (
                f"The layers at {label} attend to `{name}` in code of their own, which cannot tell the rows of a "
                "shard apart. Pass one row a batch, of another length than that sequence."
            )
        if name in _BY_ROW and bool((value != value[:1]).any()):
            return f"The layers at {label} get `{name}` that differ between rows. Pass rows that agree in one batch."
        if name == "cu_seqlens" and forward.tower.kind != "text" and not _attention_takes_edges(forward):
            return f"The layers at {label} get `cu_seqlens`, but not all their attention modules take it. {_REMEDY}"
        is_dense_mask = "mask" in name and value.ndim == 4 and length > 1 and value.shape[-1] == length
        if is_dense_mask and not is_callers_mask:
            if value.shape[-2] > 1:
                return f"The layers at {label} get a length x length `{name}` that the model builds itself. {_REMEDY}"
            if packed:
                return f"The layers at {label} get a mask that ignores packed documents. Pass one document a row."
    if packed and "position_ids" not in parameters(forward.tower.module) and _may_count_positions(forward.tower):
        return (
            f"The model around {label} takes no `position_ids`, so its positions would run on from one packed "
            "document into the next. Pass one document a row."
        )
    return None


def _attention_takes_edges(forward: Forward) -> bool:
    """One that does not would attend across the images, and so must not be given their mask."""
    if _attention_takes_edges not in forward.memo:
        layers = dict(forward.tower.module.named_modules())[forward.tower.layers]  # the attribute holds proxies now
        modules = attention_modules(layers)
        forward.memo[_attention_takes_edges] = all("cu_seqlens" in parameters(module) for module in modules)
    return bool(forward.memo[_attention_takes_edges])


def _may_count_positions(tower: Tower) -> bool:
    """A purely recurrent model has no positions: no attention, and no table but that of its tokens."""
    tables = [inner for inner in tower.module.modules() if isinstance(inner, nn.Embedding)]
    return len(tables) > 1 or bool(attention_modules(tower.module))
