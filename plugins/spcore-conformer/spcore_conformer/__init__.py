"""Speech encoders whose layers convolve their tokens, and score pairs of them by their distance."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import spcore
from spcore import Patch, Tower
from spcore_conformer._examples import examples

if TYPE_CHECKING:
    from torch import nn

__all__ = ["examples"]

_MODELING = "transformers.models.{model_type}.modeling_{model_type}"
_HALO = "convolutions fetch a halo"
_BY_BLOCKS = f"{_HALO}; attention fetches the blocks around the shard, whatever the strategy"
_BY_CLIPS = f"{_HALO}; attention with relative positions fetches its clips' keys, whatever the strategy"


@dataclass(frozen=True, kw_only=True)
class Conformer(Tower):
    """This plugin's claim.

    Attributes:
        wrap: The name of its class in `spcore_conformer.wraps`.
        patches: What makes its token mixers work on a shard.
    """

    kind: Literal["text", "vision", "audio"] = "audio"
    priority: int = -1
    wrap: str = field(default="Wrap", repr=False)
    patches: tuple[Patch, ...] = field(default=(), repr=False)


def _patch(method: str, replacement: str) -> Patch:
    return Patch(f"{_MODELING}.{method}", f"spcore_conformer.{replacement}")


def _convolution(classes: str, replacement: str = "forward") -> Patch:
    target = f"{_MODELING}.{classes}.forward"
    return Patch(target, f"spcore_conformer.convolution:{replacement}", stand_in=_token_by_token)


def _token_by_token(*args: Any, **kwargs: Any) -> Any:
    from spcore_conformer.convolution import stand_in

    return stand_in(*args, **kwargs)


_MASKED_CONVOLUTION = _convolution("*ConvolutionModule", "forward_with_4d_mask")
_WAV2VEC2 = (_convolution("*ConvolutionModule"), _patch("*SelfAttention.forward", "relative:wav2vec2_forward"))
_GRANITE = Conformer(
    attention=("attn",),
    wrap="GraniteWrap",
    patches=(_convolution("*ConformerConvModule"), _patch("*ConformerAttention.forward", "blocks:granite_forward")),
    note=_BY_BLOCKS,
)
_FAMILY = spcore.Family(
    {
        "Gemma4AudioModel": Conformer(
            attention=("self_attn",),
            tokenwise=("output_proj",),
            wrap="Gemma4Wrap",
            patches=(
                _convolution("Gemma4AudioLightConv1d"),
                _patch("Gemma4AudioAttention.forward", "blocks:gemma4_forward"),
                _patch("Gemma4AudioModel._convert_4d_mask_to_blocked_5d", "masks:leave_placeholder"),
            ),
            note=_BY_BLOCKS,
        ),
        "Gemma3nAudioEncoder": Conformer(
            layers="conformer",
            attention=("attention",),
            wrap="Gemma3nWrap",
            patches=(
                _convolution("Gemma3nAudioConformerLightConv1d"),
                _patch("Gemma3nAudioConformerAttention.forward", "blocks:gemma3n_forward"),
            ),
            note=_BY_BLOCKS,
        ),
        "GraniteSpeechCTCEncoder": _GRANITE,
        "GraniteSpeechPlusCTCEncoder": _GRANITE,
        "ParakeetEncoder": Conformer(
            wrap="ParakeetWrap",
            patches=(
                _MASKED_CONVOLUTION,
                _patch("ParakeetEncoderAttention.forward", "relative:parakeet_forward"),
                _patch("ParakeetEncoder._get_output_attention_mask", "masks:mark_real_frames"),
            ),
            note=_BY_CLIPS,
        ),
        "LasrEncoder": Conformer(tokenwise=("out_norm",), patches=(_MASKED_CONVOLUTION,), note=_HALO),
        "CohereAsrV2Encoder": Conformer(
            tokenwise=("out_norm",), wrap="TwoMasksWrap", patches=(_MASKED_CONVOLUTION,), note=_HALO
        ),
        "FunAsrNanoEncoder": Conformer(patches=(_convolution("FunAsrNanoFSMN"),), note=_HALO),
        "Phi4MultimodalAudioModel": Conformer(
            layers="encoders",
            wrap="Phi4Wrap",
            patches=(
                _convolution("Phi4MultimodalAudioConvModule"),
                _patch("Phi4MultimodalAudioAttention.forward", "relative:phi4_forward"),
            ),
            note=_BY_CLIPS,
        ),
        "Wav2Vec2BertEncoder": Conformer(wrap="Wav2Vec2Wrap", patches=_WAV2VEC2, note=_BY_CLIPS),
        "Wav2Vec2ConformerEncoder": Conformer(
            tokenwise=("layer_norm",), wrap="Wav2Vec2Wrap", patches=_WAV2VEC2, note=_BY_CLIPS
        ),
        "SeamlessM4TConformerEncoder": Conformer(
            tokenwise=("layer_norm",), wrap="Wav2Vec2Wrap", patches=_WAV2VEC2, note=_BY_CLIPS
        ),
        "SeamlessM4Tv2ConformerEncoder": Conformer(
            tokenwise=("layer_norm",),
            wrap="SeamlessV2Wrap",
            patches=(*_WAV2VEC2, _patch("SeamlessM4Tv2ConformerEncoder._apply_chunk_attention", "masks:leave_padding")),
            note=_BY_CLIPS,
        ),
    }
)


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | spcore.Projector]:
    return _FAMILY.detect(model)


@spcore.hookimpl
def spcore_wrap(tower: Tower) -> spcore.Wrap | None:
    return pkgutil.resolve_name(f"spcore_conformer.wraps:{tower.wrap}")() if isinstance(tower, Conformer) else None


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[Patch] | None:
    return list(tower.patches) if isinstance(tower, Conformer) else None
