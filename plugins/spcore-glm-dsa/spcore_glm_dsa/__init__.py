"""DeepSeek sparse attention (DSA): an indexer picks each query's keys, and attention reads their compressed latent."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import spcore
from spcore import Example, Patch, Tower

if TYPE_CHECKING:
    from torch import nn

_DECODER = Tower(
    attention=("self_attn",),
    tokenwise=("norm",),
    note="Under every strategy, sparse attention keeps its queries and fetches the KV latent and the indexer's keys.",
)
_FAMILY = spcore.Family(
    {  # the model type is fixed, so that a subclass with a config of its own gets the patches too
        "GlmMoeDsaModel": replace(_DECODER, model_type="glm_moe_dsa"),
        "DeepseekV32Model": replace(_DECODER, model_type="deepseek_v32"),
    }
)
_MODELING = "transformers.models.{model_type}.modeling_{model_type}"
_PATCHES = spcore.PatchTable(
    {
        "glm_moe_dsa": [
            Patch(f"{_MODELING}.GlmMoeDsaAttention.forward", "spcore_glm_dsa.layers:glm_attention"),
            Patch(f"{_MODELING}.GlmMoeDsaIndexer.forward", "spcore_glm_dsa.layers:glm_indexer"),
        ],
        "deepseek_v32": [
            Patch(f"{_MODELING}.DeepseekV32Attention.forward", "spcore_glm_dsa.layers:deepseek_attention"),
            Patch(f"{_MODELING}.DeepseekV32Indexer.forward", "spcore_glm_dsa.layers:deepseek_indexer"),
        ],
    }
)

_TINY: dict[str, Any] = {
    "vocab_size": 128,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 10,
    "index_topk": 5,
    "index_head_dim": 8,
    "index_n_heads": 32,  # with few heads, the ReLU leaves ties, which stock breaks in no fixed way
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
examples = {
    "glm_moe_dsa": Example(config={**_TINY, "num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}),
    "deepseek_v32": Example(config=_TINY),
}


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | spcore.Projector]:
    return _FAMILY.detect(model)


@spcore.hookimpl
def spcore_wrap(tower: Tower) -> spcore.Wrap | None:
    if not _FAMILY.owns(tower):
        return None
    from spcore_glm_dsa.masks import SparseWrap

    return SparseWrap()


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[Patch]:
    if not _FAMILY.owns(tower):
        return []
    from spcore_glm_dsa.masks import mask_patches

    return _PATCHES.patches(tower) + mask_patches(tower.model_type)
