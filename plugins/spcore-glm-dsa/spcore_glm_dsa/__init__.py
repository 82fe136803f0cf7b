"""DeepSeek sparse attention (DSA): an indexer picks each query's keys, and attention reads their compressed latent."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import spcore
from spcore import Patch, Projector, Tower
from spcore_glm_dsa._examples import examples

if TYPE_CHECKING:
    from torch import nn

__all__ = ["examples"]

_DECODER = Tower(
    attention=("self_attn",),
    tokenwise=("norm",),
    note="Under every strategy, sparse attention keeps its queries and fetches the KV latent and the indexer's keys.",
)
_YIELDING = replace(_DECODER, priority=-1)  # to a third party's plugin for the same model
_STREAMS = replace(_YIELDING, stream_dim=2, tokenwise=("hc_head", "norm"))
_DECODERS = spcore.Family(
    {
        "GlmMoeDsaModel": replace(_DECODER, model_type="glm_moe_dsa"),
        "DeepseekV32Model": replace(_DECODER, model_type="deepseek_v32"),
        "AXK2Model": _YIELDING,
        "Dots3NoteTextModel": _YIELDING,
        "MistralLarge4TextModel": _YIELDING,
        "HYV4Model": _STREAMS,
        "HYV4VLTextModel": _STREAMS,
    }
)
# Most of their layers are recurrent.
_HYBRIDS = spcore.Family({"Glm5NextTextModel": _STREAMS})

_VISION = Tower(layers="blocks", kind="vision", priority=-1)
_ENCODERS = spcore.Family(
    {
        "Dots3NoteVisionModel": replace(_VISION, tokenwise=("patch_embed", "norm", "merger")),
        "Glm5NextVisionModel": replace(_VISION, tokenwise=("patch_embed", "post_layernorm")),
        "HYV4VLVisionModel": replace(_VISION, layers="layers"),
    }
)
_PROJECTORS = spcore.Family(
    {
        "Dots3NoteVisionModel": Projector(path="merger"),
        "Glm5NextVisionModel": Projector(path="merger", tokenwise=True),
        "HYV4VLVisionModel": Projector(path="patch_merger"),
        "MistralLarge4Model": Projector(path="multi_modal_projector"),
    }
)


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | Projector]:
    claims = _DECODERS.detect(model) + _HYBRIDS.detect(model)
    for tower in _ENCODERS.detect(model):
        if isinstance(tower, Tower) and "merger" in tower.tokenwise:
            tower = replace(tower, merge=tower.module.spatial_merge_size**2)
        claims.append(tower)
    return claims + _PROJECTORS.detect(model)


@spcore.hookimpl
def spcore_wrap(tower: Tower) -> spcore.Wrap | None:
    if _DECODERS.owns(tower):
        from spcore_glm_dsa.masks import SparseWrap

        return SparseWrap()
    if _HYBRIDS.owns(tower):
        from spcore_glm_dsa.hybrid import hybrid_wrap

        return hybrid_wrap(tower)
    if _ENCODERS.owns(tower):
        return spcore.RaggedWrap()
    return None


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[Patch]:
    if _DECODERS.owns(tower):
        from spcore_glm_dsa.patches import sparse_patches

        return sparse_patches(tower)
    if _HYBRIDS.owns(tower):
        from spcore_glm_dsa.hybrid import hybrid_patches

        return hybrid_patches(tower)
    return []
