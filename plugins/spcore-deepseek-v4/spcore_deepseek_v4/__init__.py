"""DeepSeek-V4: one softmax covers a sliding window, a sink, and entries that each pool a group of earlier tokens."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

import spcore
from spcore import Example, Patch, Tower

if TYPE_CHECKING:
    from torch import nn

_FAMILY = spcore.Family(
    {
        "DeepseekV4Model": Tower(
            attention=("self_attn",),
            tokenwise=("hc_head", "norm"),
            stream_dim=2,
            priority=-1,
            note="Under every strategy, compressed attention keeps its queries, and fetches halos and pooled entries.",
        )
    }
)
_MODELING = "transformers.models.deepseek_v4.modeling_deepseek_v4"
_PATCHES = [
    Patch(f"{_MODELING}.create_compression_mask", "spcore_glm_dsa.masks:refuse_dense_mask"),
    Patch(f"{_MODELING}.DeepseekV4Attention.forward", "spcore_deepseek_v4.layers:attention"),
    Patch(f"{_MODELING}.compress_kv", "spcore_deepseek_v4.layers:compress_kv"),
    Patch(f"{_MODELING}.DeepseekV4Indexer.forward", "spcore_deepseek_v4.layers:indexer"),
    Patch(f"{_MODELING}.DeepseekV4IndexerScorer.forward", "spcore_deepseek_v4.layers:scorer"),
    Patch(f"{_MODELING}.select_compression_indices", "spcore_deepseek_v4.layers:select_compression_indices"),
    Patch(f"{_MODELING}.eager_attention_forward", "spcore_deepseek_v4.layers:eager_attention_forward"),
]

examples = {
    "deepseek_v4": Example(
        config={
            "vocab_size": 128,
            "hidden_size": 32,
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
            "mlp_layer_types": ["hash_moe", "hash_moe", "moe"],
            "num_attention_heads": 4,
            "head_dim": 16,
            "partial_rotary_factor": 0.25,
            "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
            "max_position_embeddings": 1024,
            "q_lora_rank": 16,
            "o_groups": 2,
            "o_lora_rank": 8,
            "sliding_window": 4,
            "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 5},
            "index_topk": 2,
            "index_head_dim": 8,
            "index_n_heads": 32,  # with few heads, the ReLU leaves ties, which stock breaks in no fixed way
            "hc_sinkhorn_iters": 3,
            "moe_intermediate_size": 16,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "pad_token_id": 0,
            "bos_token_id": 1,
            "eos_token_id": 2,
        }
    )
}


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | spcore.Projector]:
    return _FAMILY.detect(model)


@spcore.hookimpl
def spcore_wrap(tower: Tower) -> spcore.Wrap | None:
    if not _FAMILY.owns(tower):
        return None
    from spcore_deepseek_v4.wrap import CompressedWrap

    return CompressedWrap()


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[Patch]:
    if not _FAMILY.owns(tower):
        return []
    if not hasattr(import_module(_MODELING), "compress_kv"):
        raise spcore.UnsupportedModelError(
            "This version of transformers pools DeepSeek-V4's tokens inline, padding included, where spcore cannot "
            "split it. Upgrade transformers to 5.27 or later."
        )
    return _PATCHES
