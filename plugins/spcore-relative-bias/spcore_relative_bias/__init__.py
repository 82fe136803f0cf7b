"""Models that add a learned bias to their scores, by the keys' positions relative to the query: T5, MPNet and BEiT.

The layers get the bias as the small table that it is looked up in, and never as length x length.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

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
        "LongT5Stack": _T5,
        "UdopStack": _T5,
        "Pix2StructTextModel": replace(_T5, layers="layer"),
        "MPNetModel": Tower(layers="encoder.layer", attention=("attention.attn",), priority=-1),
        "LayoutLMv3Model": Tower(layers="encoder.layer", priority=-1),
        "BeitModel": Tower(kind="vision", tokenwise=("layernorm",), class_token=True, priority=-1),
        "Data2VecVisionEncoder": Tower(
            layers="layer", kind="vision", attention=("attention.attention",), class_token=True, priority=-1
        ),
    }
)
_UNSPLIT_ENCODERS = {
    "longt5": "Its transient global attention is not split by token.",
    "udop": "Its bias, which goes by the tokens' boxes, is not split by token.",
}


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
        "longt5": [
            _patch("longt5", "LongT5Attention.forward", "t5:attention"),
            _patch("longt5", "LongT5LocalAttention.forward", "longt5:local_attention"),
        ],
        "udop": [_patch("udop", "UdopAttention.forward", "t5:attention")],
        "layoutlmv3": [
            _patch("layoutlmv3", "LayoutLMv3Encoder._compute_position_bias", "layoutlmv3:bias_function"),
            _patch("layoutlmv3", "LayoutLMv3SelfAttention.forward", "layoutlmv3:attention"),
        ],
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
def spcore_detect(model: nn.Module) -> list[Tower]:
    towers = (_fitted(claim) for claim in _FAMILY.detect(model) if isinstance(claim, Tower))
    return [tower for tower in towers if tower is not None]


@spcore.hookimpl
def spcore_wrap(tower: Tower) -> spcore.Wrap | None:
    if not _FAMILY.owns(tower) or tower.replicated:
        return None
    from spcore_relative_bias.wraps import GridWrap, T5Wrap, TableWrap, require_stock_bias

    require_stock_bias(tower)
    folder = _folder(tower)
    if folder == "longt5" and not tower.memory:
        from spcore_relative_bias.longt5 import LocalWrap

        return LocalWrap()
    if folder in ("beit", "data2vec"):
        return GridWrap()
    return TableWrap() if folder in ("mpnet", "umt5", "layoutlmv3") else T5Wrap()


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[Patch]:
    if not _FAMILY.owns(tower) or tower.replicated:
        return []
    return _PATCHES.patches(replace(tower, model_type=_folder(tower)))


def _fitted(claim: Tower) -> Tower | None:
    """T5's encoder and decoder have one class, and some of its relatives' encoders attend in other ways."""
    module, folder = claim.module, _folder(claim)
    if folder == "pix2struct" or getattr(module, "is_decoder", False):
        return replace(claim, memory="encoder_hidden_states", memory_mask="encoder_attention_mask")
    if folder == "longt5" and module.config.encoder_attention_type == "local":
        return replace(claim, attention=("layer.0.LocalSelfAttention",))
    if folder in _UNSPLIT_ENCODERS:
        return replace(claim, tokenwise=(), replicated=True, by_sample=True, note=_UNSPLIT_ENCODERS[folder])
    if folder == "layoutlmv3":  # transformers 5.17 builds the bias inline
        return claim if hasattr(module.encoder, "_compute_position_bias") else None
    return claim


def _folder(tower: Tower) -> str:
    """The claimed class's folder in `transformers.models`. The types of its sub-configs have other names."""
    homes = (base.__module__ for base in type(tower.module).__mro__)
    return next(home for home in homes if home.startswith("transformers.models.")).split(".")[2]
