"""Vision towers with a class token, CLIP's text tower, and LLaVA's projector."""

from __future__ import annotations

from typing import TYPE_CHECKING

import spcore
from spcore import Projector, Tower
from spcore_clip._examples import examples

if TYPE_CHECKING:
    from torch import nn

__all__ = ["examples"]

_IMAGE_EMBEDDING = Projector(path="visual_projection")  # takes one pooled vector an image: nothing to shard
_FAMILY = spcore.Family(
    {
        "CLIPVisionModel": Tower(layers="encoder.layers", kind="vision", class_token=True),
        "CLIPTextModel": Tower(layers="encoder.layers", tokenwise=("final_layer_norm",)),
        "CLIPModel": _IMAGE_EMBEDDING,
        "CLIPVisionModelWithProjection": _IMAGE_EMBEDDING,
        "ViTModel": Tower(kind="vision", class_token=True, tokenwise=("layernorm",)),
        "LlavaModel": Projector(path="multi_modal_projector", tokenwise=True),
    }
)


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | Projector]:
    return _FAMILY.detect(model)
