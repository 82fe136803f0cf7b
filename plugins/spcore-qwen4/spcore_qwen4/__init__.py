"""Qwen4: gated delta nets beside attention to the groups of tokens that an indexer picks, and hashed n-grams."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

import spcore_qwen2vl
import spcore_recurrent

import spcore
from spcore import Patch, Projector, Tower
from spcore_qwen4._examples import examples

if TYPE_CHECKING:
    from torch import nn

__all__ = ["examples"]

_NOTE = "Under every strategy, sparse attention keeps its queries and fetches keys, values and the pooled indexer keys."
_DENSE = Tower(attention=("linear_attn", "self_attn"), tokenwise=("hyper_connection_mixer",), priority=-1, note=_NOTE)
_WITH_NGRAMS = replace(_DENSE, attention=(*_DENSE.attention, "ple"))
_VISION = Tower(layers="blocks", kind="vision", priority=-1)
_FAMILY = spcore.Family(
    {  # the model type is fixed, so that a subclass with a config of its own gets the patches too
        "Qwen4TextModel": replace(_DENSE, model_type="qwen4_text"),
        "Qwen4MoeTextModel": replace(_WITH_NGRAMS, model_type="qwen4_moe_text"),
        "Qwen4ExpTextModel": replace(_WITH_NGRAMS, model_type="qwen4_exp_text"),
        "Qwen4VisionModel": _VISION,
        "Qwen4MoeVisionModel": _VISION,
        "Qwen4ExpVisionModel": _VISION,
    }
)
_MODELING = "transformers.models.{model_type}.modeling_{model_type}"
_ATTENTION_PATCH = Patch(f"{_MODELING}.*TextAttention.forward", "spcore_qwen4.attention:attention")
_NGRAM_PATCH = Patch(f"{_MODELING}.*NGramEmbedding.forward", "spcore_qwen4.ngrams:ngram_embedding")


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | Projector]:
    found: list[Tower | Projector] = []
    for claim in _FAMILY.detect(model):
        if isinstance(claim, Tower) and claim.kind == "vision":
            for part in spcore_qwen2vl.vision_claims(claim.module):
                found.append(replace(part, priority=claim.priority) if isinstance(part, Tower) else part)
        else:
            found.append(claim)
    return found


@spcore.hookimpl
def spcore_wrap(tower: Tower) -> spcore.Wrap | None:
    if not _FAMILY.owns(tower):
        return None
    from spcore_qwen4.wrap import DecoderWrap

    return spcore_qwen2vl.vision_wrap() if tower.kind == "vision" else DecoderWrap()


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[Patch] | None:
    if tower.kind != "text" or not _FAMILY.owns(tower):
        return None
    from spcore_glm_dsa.patches import indexer_patches

    _refuse_early_indexer(tower)
    ngram_patches = [_NGRAM_PATCH] if "ple" in tower.attention else []
    return [*spcore_recurrent.patches(tower), *indexer_patches(tower), _ATTENTION_PATCH, *ngram_patches]


def _refuse_early_indexer(tower: Tower) -> None:
    """In 5.17 the indexer reads a dense mask query by query, and the model keeps all past positions on its cache."""
    modeling = import_module(_MODELING.format(model_type=tower.model_type.removesuffix("_text")))
    if not hasattr(modeling, "prepare_compression_groups"):
        raise spcore.UnsupportedModelError(
            f"This version of transformers has an early form of {type(tower.module).__name__}, whose indexer needs a "
            "dense mask. Upgrade to transformers 5.27 or later."
        )
