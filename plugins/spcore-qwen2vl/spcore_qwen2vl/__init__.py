"""Qwen's vision-language models: a tower over the patches of all images at once, its mergers, and the decoder."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import spcore
from spcore import Patch, Projector, Tower
from spcore_qwen2vl._examples import examples

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedModel

__all__ = ["examples", "vision_claims", "vision_wrap"]

_VISION = Tower(layers="blocks", kind="vision")
_DECODER = Tower(tokenwise=("norm",))
_FAMILY = spcore.Family(
    {
        "Qwen2VisionTransformerPretrainedModel": _VISION,
        "Qwen2_5_VisionTransformerPretrainedModel": _VISION,
        "Qwen3VLVisionModel": _VISION,
        "Qwen3VLMoeVisionModel": _VISION,
        "Qwen2VLTextModel": _DECODER,
        "Qwen2_5_VLTextModel": _DECODER,
        "Qwen3VLTextModel": _DECODER,
        "Qwen3VLMoeTextModel": _DECODER,
    }
)


def vision_claims(module: PreTrainedModel) -> list[Tower | Projector]:
    """For `spcore_detect`: the claims on a vision tower built like Qwen's, and on its merger."""
    tokenwise = tuple(name for name in ("patch_embed", "merger", "deepstack_merger_list") if hasattr(module, name))
    tower = replace(_VISION, module=module, tokenwise=tokenwise, merge=module.spatial_merge_size**2)
    return [tower, Projector(module=module, path="merger")]


def vision_wrap() -> spcore.Wrap:
    """For `spcore_wrap`: the answer for a tower that `vision_claims` claimed."""
    return spcore.RaggedWrap()


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | Projector]:
    found: list[Tower | Projector] = []
    for claim in _FAMILY.detect(model):
        if isinstance(claim, Tower) and claim.kind == "vision":
            found += vision_claims(claim.module)
        else:
            found.append(claim)
    return found


@spcore.hookimpl
def spcore_wrap(tower: Tower) -> spcore.Wrap | None:
    return vision_wrap() if tower.kind == "vision" and _FAMILY.owns(tower) else None


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[Patch] | None:
    if tower.kind != "vision" or not _FAMILY.owns(tower):
        return None
    return [Patch((type(tower.module), "forward"), "spcore_qwen2vl._layers:encode_checked")]
