"""MiniMax-M3 and Kolibri 1.1: grouped-query attention to the keys that an indexer picks, block by block."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import spcore_qwen2vl

import spcore
from spcore import Patch, Tower
from spcore_block_sparse._examples import examples

if TYPE_CHECKING:
    from torch import nn

__all__ = ["examples"]

_NOTE = "Under every strategy, a layer with an indexer keeps its queries and fetches the keys and values."
_DECODER = Tower(attention=("self_attn",), tokenwise=("norm",), priority=-1, note=_NOTE)
_FAMILY = spcore.Family(
    {  # the model type is fixed, so that a subclass with a config of its own gets the patches too
        "MiniMaxM3VLTextModel": replace(_DECODER, model_type="minimax_m3_vl_text"),
        "Kolibri1_1Model": replace(_DECODER, model_type="kolibri1_1"),
        "MiniMaxM3VLVisionModel": Tower(kind="vision", tokenwise=("pre_layrnorm",), priority=-1),
    }
)
_MODELING = "transformers.models.{model_type}.modeling_{model_type}"
_CHECK_MASK = Patch(f"{_MODELING}.create_compression_mask", "spcore_glm_dsa.masks:refuse_dense_mask")
_PATCHES = spcore.PatchTable(
    {
        "minimax_m3_vl_text": [
            Patch(f"{_MODELING}.MiniMaxM3VLAttention.forward", "spcore_block_sparse.minimax:attention"),
            Patch(f"{_MODELING}.MiniMaxM3VLIndexer.forward", "spcore_block_sparse.minimax:indexer"),
            _CHECK_MASK,
        ],
        "kolibri1_1": [
            Patch(f"{_MODELING}.Kolibri1_1Attention.forward", "spcore_block_sparse.kolibri:attention"),
            Patch(f"{_MODELING}.Kolibri1_1Indexer.forward", "spcore_block_sparse.kolibri:indexer"),
            _CHECK_MASK,
        ],
    }
)


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower]:
    return [claim for claim in _FAMILY.detect(model) if isinstance(claim, Tower) and _needs_this_plugin(claim)]


@spcore.hookimpl
def spcore_wrap(tower: Tower) -> spcore.Wrap | None:
    if not _FAMILY.owns(tower):
        return None
    if tower.kind == "vision":  # its layers take the edges of the images as Qwen's do
        return spcore_qwen2vl.vision_wrap()
    from spcore_block_sparse.masks import IndexedWrap, KolibriWrap, check_version

    check_version(tower)
    return KolibriWrap(tower.module.config) if tower.model_type == "kolibri1_1" else IndexedWrap()


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[Patch]:
    if tower.kind == "vision" or not _FAMILY.owns(tower):
        return []
    from spcore_block_sparse.masks import has_count_masks

    return _PATCHES.patches(tower) if has_count_masks(tower) else []


def _needs_this_plugin(tower: Tower) -> bool:
    """A tower with ordinary attention is left to the other plugins."""
    if tower.kind == "vision":  # in older versions of transformers, all patches attend to each other
        return hasattr(tower.module, "merge_temporal")
    return any(getattr(module, "indexer", None) is not None for module in tower.module.modules())
