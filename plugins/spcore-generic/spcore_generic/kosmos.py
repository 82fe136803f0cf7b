"""Kosmos-2's decoder, which would build its causal mask itself, as a length x length tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from spcore import Forward, Mask, Patch, Tower
from spcore_generic.wrap import GenericWrap

_DECODER = "transformers.models.kosmos2.modeling_kosmos2.Kosmos2TextTransformer"


class KosmosDecoderWrap(GenericWrap):
    """The layers get no mask from the model, since `_no_mask` has taken the place of its builder."""

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        super().mask(forward, arguments)  # for its refusals
        return forward.default_mask(causal=True, padding=True)


def is_kosmos_decoder(tower: Tower) -> bool:
    owner = tower.module.get_submodule(tower.layers.rpartition(".")[0])
    return any(f"{base.__module__}.{base.__name__}" == _DECODER for base in type(owner).__mro__)


def mask_patches(tower: Tower) -> list[Patch]:
    """Empty for any other tower."""
    return [Patch(f"{_DECODER}._prepare_decoder_attention_mask", _no_mask)] if is_kosmos_decoder(tower) else []


def _no_mask(original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> None:
    return None
