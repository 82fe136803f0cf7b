"""Falcon, MPT and Bloom. Their ALiBi is evaluated tile by tile, and never as a length x length bias."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import spcore
from spcore import Example, Patch, Tower

if TYPE_CHECKING:
    from torch import nn

_FAMILY = spcore.Family(
    {
        "FalconModel": Tower(layers="h", attention=("self_attention",), tokenwise=("ln_f",)),
        "MptModel": Tower(layers="blocks", attention=("attn",), tokenwise=("norm_f",)),
        "BloomModel": Tower(
            layers="h", attention=("self_attention",), tokenwise=("word_embeddings_layernorm", "ln_f"), priority=-1
        ),
    }
)
_MODELING = "transformers.models.{model_type}.modeling_{model_type}"


def _patch(target: str, replacement: str) -> list[Patch]:
    """ALiBi is in the mask, where it keeps a batch from sharing prefixes. Without it, Falcon shares them."""
    return [Patch(f"{_MODELING}.{target}", f"spcore_falcon.{replacement}", shares_prefixes=True)]


_PATCHES = spcore.PatchTable(
    {
        "falcon": _patch("FalconAttention.forward", "attention:falcon_forward"),
        "mpt": _patch("MptAttention.forward", "attention:mpt_forward"),
        "bloom": _patch("BloomAttention.forward", "attention:bloom_forward"),
    }
)
_SHORT_BIASES = spcore.PatchTable(
    {
        "falcon": _patch("build_alibi_tensor", "alibi:short_bias"),
        "mpt": _patch("MptModel.build_mpt_alibi_tensor", "alibi:short_mpt_bias"),
        "bloom": _patch("build_alibi_tensor", "alibi:short_bias"),
    }
)
_CHECK_TARGETS = Patch(f"{_MODELING}.*ForCausalLM.forward", "spcore_falcon.refusals:check_targets")

_TINY: dict[str, Any] = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

examples = {
    "falcon": Example(
        config={
            **_TINY,
            "hidden_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 6,
            "num_kv_heads": 2,
            "new_decoder_architecture": True,
            "alibi": True,
        },
        reference="sdpa",  # in transformers 5.17, eager adds the bias twice
    ),
    "mpt": Example(config={**_TINY, "d_model": 48, "n_layers": 2, "n_heads": 6, "attn_config": {"clip_qkv": 2.0}}),
    "bloom": Example(config={**_TINY, "hidden_size": 48, "n_layer": 2, "n_head": 6}),
}


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | spcore.Projector]:
    return _FAMILY.detect(model)


@spcore.hookimpl
def spcore_wrap(tower: Tower) -> spcore.Wrap | None:
    if not _FAMILY.owns(tower) or not _has_alibi(tower):
        return None
    from spcore_falcon.alibi import BloomWrap, FalconWrap, MptWrap

    return {"falcon": FalconWrap, "mpt": MptWrap, "bloom": BloomWrap}[tower.model_type]()


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[Patch]:
    if not _FAMILY.owns(tower):
        return []
    patches = []
    if tower.model_type != "falcon" or not _falcon_uses_the_interface():
        patches += _PATCHES.patches(tower)
    if _has_alibi(tower):
        patches += [*_SHORT_BIASES.patches(tower), _CHECK_TARGETS]
    return patches


def _has_alibi(tower: Tower) -> bool:
    """MPT and Bloom always have it. Falcon has either that or rotary embeddings."""
    if tower.model_type == "falcon":
        return tower.module.config.alibi
    return tower.model_type in ("mpt", "bloom")


def _falcon_uses_the_interface() -> bool:
    """True in transformers 5.27. In 5.17 the module takes the bias, and computes the attention itself."""
    from transformers.models.falcon.modeling_falcon import FalconAttention

    return "alibi" not in inspect.signature(FalconAttention.forward).parameters
