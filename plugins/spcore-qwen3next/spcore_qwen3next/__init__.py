"""Qwen3-Next and Qwen3.5: decoders in which most layers mix tokens with a gated delta net."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import spcore_qwen2vl
import spcore_recurrent

import spcore
from spcore import Example, Patch, Projector, Tower

if TYPE_CHECKING:
    from torch import nn

_DECODER = Tower(
    attention=("linear_attn", "self_attn"),
    tokenwise=("norm",),
    note="The linear_attention layers take an all-to-all, or hand their states from rank to rank.",
)
_VISION = Tower(layers="blocks", kind="vision")
_FAMILY = spcore.Family(
    {
        "Qwen3NextModel": _DECODER,
        "Qwen3_5TextModel": _DECODER,
        "Qwen3_5MoeTextModel": _DECODER,
        "Qwen3_5VisionModel": _VISION,
        "Qwen3_5MoeVisionModel": _VISION,
    }
)

_TINY: dict[str, Any] = {
    "vocab_size": 128,
    "hidden_size": 48,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_DENSE_TEXT = {**_TINY, "intermediate_size": 64, "rope_parameters": _MROPE}
_MOE_TEXT = {**_TINY, **_EXPERTS, "rope_parameters": _MROPE}


def _with_vision(text: dict[str, Any]) -> Example:
    """Qwen3-VL's example, with this decoder, and without the deepstack features that Qwen3.5 lacks."""
    base = spcore_qwen2vl.examples["qwen3_vl"]
    vision = {name: value for name, value in base.config["vision_config"].items() if "deepstack" not in name}
    return replace(base, config={**base.config, "text_config": text, "vision_config": vision})


examples = {
    "qwen3_next": Example(config={**_TINY, **_EXPERTS, "intermediate_size": 64, "mlp_only_layers": [0]}),
    "qwen3_5_text": Example(config=_DENSE_TEXT),
    "qwen3_5_moe_text": Example(config=_MOE_TEXT),
    "qwen3_5": _with_vision(_DENSE_TEXT),
    "qwen3_5_moe": _with_vision(_MOE_TEXT),
}


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | Projector]:
    found: list[Tower | Projector] = []
    for claim in _FAMILY.detect(model):
        if isinstance(claim, Tower) and claim.kind == "vision":
            found += spcore_qwen2vl.vision_claims(claim.module)
        else:
            found.append(claim)
    return found


@spcore.hookimpl
def spcore_wrap(tower: Tower) -> spcore.Wrap | None:
    if not _FAMILY.owns(tower):
        return None
    from spcore_recurrent.wrap import RecurrentWrap

    return spcore_qwen2vl.vision_wrap() if tower.kind == "vision" else RecurrentWrap()


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[Patch] | None:
    return spcore_recurrent.patches(tower) if tower.kind == "text" and _FAMILY.owns(tower) else None
