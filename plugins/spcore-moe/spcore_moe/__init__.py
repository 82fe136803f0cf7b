"""Mixture-of-experts decoders.

Routing is token by token, so experts need nothing special. The router logits that transformers collects are whole
when read, so the model's own balancing loss is that of the whole batch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import spcore
from spcore import Example, Patch, Tower

if TYPE_CHECKING:
    from torch import nn

_DECODER = Tower(tokenwise=("norm",))
_FAMILY = spcore.Family(
    {
        "Qwen3MoeModel": _DECODER,
        "MixtralModel": _DECODER,
        "GptOssModel": _DECODER,
        "DeepseekV3Model": _DECODER,
    }
)
_EXPAND_KV = "transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3Attention.expand_kv"
_PATCHES = spcore.PatchTable(
    {"deepseek_v3": [Patch(_EXPAND_KV, "spcore_moe.latent:keep_compressed", shares_prefixes=True)]}
)

_TINY: dict[str, Any] = {
    "vocab_size": 128,
    "hidden_size": 48,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {**_TINY, "num_key_value_heads": 2, "head_dim": 8}

examples = {
    "qwen3_moe": Example(config={**_GROUPED, "num_experts": 4, "moe_intermediate_size": 16}),
    "mixtral": Example(config={**_GROUPED, "num_local_experts": 4}),
    "gpt_oss": Example(config={**_GROUPED, "num_local_experts": 4, "sliding_window": 6}, reference="eager"),
    "deepseek_v3": Example(
        config={
            **_TINY,
            "num_key_value_heads": 6,
            "q_lora_rank": 16,
            "kv_lora_rank": 8,
            "qk_nope_head_dim": 8,
            "qk_rope_head_dim": 4,
            "v_head_dim": 16,
            "first_k_dense_replace": 1,
            "moe_intermediate_size": 16,
            "n_routed_experts": 8,
            "n_group": 2,
            "topk_group": 1,
        }
    ),
}


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | spcore.Projector]:
    return _FAMILY.detect(model)


@spcore.hookimpl
def spcore_wrap(tower: Tower) -> spcore.Wrap | None:
    if not _FAMILY.owns(tower) or tower.model_type != "deepseek_v3":
        return None
    from spcore_moe.latent import LatentWrap

    return LatentWrap()


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[Patch]:
    return _PATCHES.patches(tower) if _FAMILY.owns(tower) else []
