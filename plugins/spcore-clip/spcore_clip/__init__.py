"""Vision towers with a class token, V-JEPA 2, CLIP's text tower, and LLaVA's projector."""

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
# These yield to any other plugin that knows them.
_DINO = Tower(layers="layer", kind="vision", class_token=True, priority=-1)
_WITH_PREFIX = spcore.Family({"DINOv3ViTEncoder": _DINO, "Sapiens2Encoder": _DINO})
_JEPA = Tower(layers="layer", kind="vision", tokenwise=("layernorm",), priority=-1)
_COUNTING = spcore.Family({"VJEPA2Encoder": _JEPA, "VJEPA2Predictor": _JEPA})


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | Projector]:
    return _FAMILY.detect(model) + _WITH_PREFIX.detect(model) + _COUNTING.detect(model)


@spcore.hookimpl
def spcore_wrap(tower: Tower) -> spcore.Wrap | None:
    from spcore_clip.positions import PrefixWrap

    return PrefixWrap() if _WITH_PREFIX.owns(tower) else None


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[spcore.Patch]:
    from spcore_clip.positions import INDICES

    return [INDICES] if _COUNTING.owns(tower) else []
