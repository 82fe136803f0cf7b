"""Models that add a learned bias to their scores, by the keys' positions relative to the query: T5, MPNet and BEiT.

The layers get the bias as the small table that it is looked up in, and never as length x length.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import spcore
from spcore import Patch, Tower
from spcore_relative_bias._examples import examples as examples

if TYPE_CHECKING:
    from torch import nn

_T5 = Tower(layers="block", tokenwise=("final_layer_norm", "dropout"), priority=-1)
_FAMILY = spcore.Family(
    {
        "T5Stack": _T5,
        "MT5Stack": _T5,
        "UMT5Stack": _T5,
        "Pop2PianoStack": _T5,
        "SwitchTransformersStack": _T5,
        "Pix2StructTextModel": replace(_T5, layers="layer"),
        "MPNetModel": Tower(layers="encoder.layer", attention=("attention.attn",), priority=-1),
        "BeitModel": Tower(kind="vision", tokenwise=("layernorm",), class_token=True, priority=-1),
        "Data2VecVisionEncoder": Tower(
            layers="layer", kind="vision", attention=("attention.attention",), class_token=True, priority=-1
        ),
    }
)


def _patch(folder: str, target: str, replacement: str) -> Patch:
    file = "data2vec_vision" if folder == "data2vec" else folder
    return Patch(f"transformers.models.{folder}.modeling_{file}.{target}", f"spcore_relative_bias.{replacement}")


_PATCHES = spcore.PatchTable(
    {
        "t5": [_patch("t5", "T5Attention.forward", "t5:attention")],
        "mt5": [_patch("mt5", "MT5Attention.forward", "t5:attention")],
        "umt5": [_patch("umt5", "UMT5Attention.forward", "t5:umt5_attention")],
        "pop2piano": [_patch("pop2piano", "Pop2PianoAttention.forward", "t5:attention")],
        "switch_transformers": [
            _patch("switch_transformers", "SwitchTransformersAttention.forward", "t5:attention"),
            _patch("switch_transformers", "SwitchTransformersTop1Router.forward", "switch:route"),
        ],
        "pix2struct": [_patch("pix2struct", "Pix2StructTextAttention.forward", "t5:attention")],
        "mpnet": [
            _patch("mpnet", "MPNetEncoder.compute_position_bias", "mpnet:bias_table"),
            _patch("mpnet", "MPNetSelfAttention.forward", "mpnet:attention"),
        ],
        "beit": [
            _patch("beit", "BeitRelativePositionBias.forward", "beit:grid_bias"),
            _patch("beit", "BeitAttention.forward", "beit:attention"),
        ],
        "data2vec": [
            _patch("data2vec", "Data2VecVisionRelativePositionBias.forward", "beit:grid_bias"),
            _patch("data2vec", "Data2VecVision*SelfAttention.forward", "beit:data2vec_attention"),
        ],
    }
)


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | spcore.Projector]:
    return [_with_memory(claim) if _is_decoder(claim.module) else claim for claim in _FAMILY.detect(model)]


@spcore.hookimpl
def spcore_wrap(tower: Tower) -> spcore.Wrap | None:
    if not _FAMILY.owns(tower):
        return None
    from spcore_relative_bias.wraps import GridWrap, T5Wrap, TableWrap

    folder = _folder(tower)
    if folder in ("beit", "data2vec"):
        return GridWrap()
    return TableWrap() if folder in ("mpnet", "umt5") else T5Wrap()


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[Patch]:
    return _PATCHES.patches(replace(tower, model_type=_folder(tower))) if _FAMILY.owns(tower) else []


def _is_decoder(stack: nn.Module) -> bool:
    """T5's encoder and decoder have one class. Pix2Struct's decoder cross-attends whatever its config says."""
    return getattr(stack, "is_decoder", False) or hasattr(stack, "lm_head")


def _with_memory(claim: Any) -> Tower:
    return replace(claim, memory="encoder_hidden_states", memory_mask="encoder_attention_mask")


def _folder(tower: Tower) -> str:
    """The claimed class's folder in `transformers.models`. Its config may be another type's, as mT5's is in T5."""
    homes = (base.__module__ for base in type(tower.module).__mro__)
    return next(home for home in homes if home.startswith("transformers.models.")).split(".")[2]
