"""MiniMax-M3's indexer and its attention, on a shard.

Stock scores every pair of tokens in the middle of the one, and attends under a dense mask in the other, so both are
replaced. The projections, the norms and the rotary function are still the model's own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.models.minimax_m3_vl import modeling_minimax_m3_vl as modeling

import spcore
from spcore import SpcoreError
from spcore_block_sparse.blocks import HeldBlocks
from spcore_block_sparse.holding import hold

Rotary = tuple[Tensor, Tensor]  # cos and sin


def attention(
    original: Callable[..., Any],
    module: modeling.MiniMaxM3VLAttention,
    hidden_states: Tensor,
    position_embeddings: Rotary,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if module.indexer is None:
        return original(module, hidden_states, position_embeddings, *args, **kwargs)
    return _sparse_attention(module, hidden_states, position_embeddings), None


@torch.compiler.disable
def _sparse_attention(module: modeling.MiniMaxM3VLAttention, hidden: Tensor, rotary: Rotary) -> Tensor:
    shard = spcore.current_shard()
    dropout = module.attention_dropout if module.training else 0.0
    by_head = (-1, module.head_dim)
    q = module.q_norm(module.q_proj(hidden).unflatten(2, by_head))  # [1, n, H, D]
    k = module.k_norm(module.k_proj(hidden).unflatten(2, by_head))
    v = module.v_proj(hidden).unflatten(2, by_head)
    q, k = modeling.apply_rotary_pos_emb(q, k, *rotary, unsqueeze_dim=2)

    kv_heads = k.shape[2]
    if module.indexer.num_heads not in (1, kv_heads):
        raise SpcoreError(
            f"The indexer has {module.indexer.num_heads} heads, but it chooses the blocks for {kv_heads} KV heads. "
            "Set index_n_heads to num_key_value_heads."
        )
    # Under autocast the rotated keys are wider than the values, and attention would cast them anyway.
    held, keys_and_values = hold(shard, "keys and values", torch.cat([k[0].to(v.dtype), v[0]], dim=-1), shard.mask)
    blocks, _ = module.indexer(hidden, rotary, None)
    blocks = blocks[0].transpose(0, 1).expand(-1, kv_heads, -1)

    held_k, held_v = keys_and_values.chunk(2, dim=-1)
    held_blocks = HeldBlocks(shard, held, module.indexer.block_size)
    out = held_blocks.attend(q[0], held_k, held_v, blocks, module.scaling, dropout)
    return module.o_proj(out.flatten(1)[None])


@torch.compiler.disable
@torch.no_grad()
def indexer(
    original: Callable[..., Any],
    module: modeling.MiniMaxM3VLIndexer,
    hidden_states: Tensor,
    position_embeddings: Rotary,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The numbers of each query's blocks, `[1, heads, n, k]`. As for a fused kernel, no keys are listed."""
    shard = spcore.current_shard()
    by_head = (-1, module.head_dim)
    q = module.q_norm(module.q_proj(hidden_states).unflatten(2, by_head))  # [1, n, G, D]
    k = module.k_norm(module.k_proj(hidden_states).unflatten(2, by_head))  # [1, n, 1, D]
    cos, sin = (table[..., : module.head_dim] for table in position_embeddings)
    q, k = modeling.apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=2)

    held, keys = hold(shard, "indexer keys", k[0], shard.mask)
    blocks = HeldBlocks(shard, held, module.block_size)
    return blocks.choose(q[0], keys[:, 0], module.topk_blocks, module.local_blocks).transpose(0, 1)[None], None
