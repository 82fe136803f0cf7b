"""What the fallback refuses by a tower's structure or by its layers' arguments, and how it splits the rest."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from spcore import Forward, Shard, Tower, UnsupportedModelError, Wrap
from spcore_generic.stacks import NOTE_ON_USE, attention_modules, holds_layers, parameters

_REMEDY = "It needs a plugin of its own (`spcore new-plugin`)."
_MIXER = re.compile(r"(Attention|Mixer|LSTMLayer|RecurrentBlock)$")
_OTHER_SEQUENCE = re.compile(r"(encoder|image|vision|cross_attention|key_value)_(hidden_)?states")
# Containers in which one layer leaves its keys for a later one. What they hold is split already.
_SHARED = ("shared_kv_states",)
# One entry for each batch row. A shard is a single row, so they must all be the same.
_BY_ROW = ("lang_ids",)


@dataclass(frozen=True)
class GenericWrap(Wrap):
    """refusal: why the tower cannot be split, to be raised if it ever runs."""

    refusal: str | None = None

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> None:
        if refusal := self.refusal or _refuse_arguments(forward, arguments):
            raise UnsupportedModelError(refusal)

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        rows, length = shard.forward.shape
        # A factor for each query, shaped to broadcast over heads: its rows and tokens are not next to each other.
        shape = (rows, 1, length - shard.forward.past, 1)
        factors = {name: value for name, value in arguments.items() if getattr(value, "shape", None) == shape}
        by_row = {name: value[:1] for name in _BY_ROW if isinstance(value := arguments.get(name), Tensor)}
        rest = {name: value for name, value in arguments.items() if name not in (*_SHARED, *factors, *by_row)}
        return {
            **super().split(shard, rest),
            **by_row,
            **{name: shard.split(value[:, 0])[:, None] for name, value in factors.items()},
        }


def make_wrap(tower: Tower) -> GenericWrap:
    refusal = _refuse_structure(tower)
    if refusal is not None and tower.note != NOTE_ON_USE:
        raise UnsupportedModelError(refusal)
    return GenericWrap(refusal)


def _label(tower: Tower) -> str:
    return f"`{'.'.join(filter(None, [tower.name, tower.layers]))}` ({type(tower.module).__name__})"


def _refuse_structure(tower: Tower) -> str | None:
    module, label = tower.module, _label(tower)
    layers = module.get_submodule(tower.layers)
    classes = [type(inner).__name__ for inner in layers.modules()]
    if not attention_modules(layers):
        mixer = next((f", such as {name}" for name in classes if _MIXER.search(name)), "")
        return (
            f"The layers at {label} never call transformers' attention interface: they mix tokens in code of "
            f"their own{mixer}. {_REMEDY}"
        )
    if indexer := next((name for name in classes if name.endswith("Indexer")), None):
        return f"The layers at {label} choose their keys with {indexer}, which would see one shard alone. {_REMEDY}"
    has_encoder = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    if has_encoder and "encoder_hidden_states" in parameters(module):
        return f"The layers at {label} attend to an encoder, and cross-attention is not split. {_REMEDY}"
    if sum(isinstance(child, nn.ModuleList) and holds_layers(child) for child in module.children()) > 1:
        return f"The layers at {label} are one of several stacks that run in one pass. {_REMEDY}"
    return None


def _refuse_arguments(forward: Forward, arguments: Mapping[str, Any]) -> str | None:
    label, (rows, length) = _label(forward.tower), forward.shape
    given = forward.arguments.get("attention_mask")
    callers_own = isinstance(given, Mapping) or (isinstance(given, Tensor) and given.ndim > 2)
    packed = len(forward.documents) > rows
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            continue
        # Were the other sequence as long as this one, it would be split alike, and be given this one's mask.
        if _OTHER_SEQUENCE.fullmatch(name):
            return f"The layers at {label} attend to `{name}`, and cross-attention is not split. Leave that input out."
        if name in _BY_ROW and bool((value != value[:1]).any()):
            return f"The layers at {label} get `{name}` that differ between rows. Pass rows that agree in one batch."
        if "mask" in name and value.ndim == 4 and value.shape[-1] == length > 1 and not callers_own:
            if value.shape[-2] > 1:
                return f"The layers at {label} get a length x length `{name}` that the model builds itself. {_REMEDY}"
            if packed:
                return f"The layers at {label} get a mask that ignores packed documents. Pass one document a row."
    if packed and "position_ids" not in parameters(forward.tower.module):
        return (
            f"The model around {label} takes no `position_ids`, so its positions would run on from one packed "
            "document into the next. Pass one document a row."
        )
    return None
