"""Replacements for the attention modules that bypass transformers' attention interface. The mask holds their bias."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.models.bloom import modeling_bloom
from transformers.models.falcon import modeling_falcon
from transformers.models.mpt import modeling_mpt

import spcore


def falcon_forward(
    original: Callable[..., Any],
    self: modeling_falcon.FalconAttention,
    hidden_states: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    **_: Any,
) -> tuple[Tensor, None]:
    """In place of `FalconAttention.forward`: `[1, n, hidden]` in and out."""
    q, k, v = (tensor[0] for tensor in self._split_heads(self.query_key_value(hidden_states)))
    repeats = k.shape[1] // self.num_kv_heads  # the model copies each KV head for all of its query heads
    k, v = k[:, ::repeats], v[:, ::repeats]
    if not self.config.alibi:
        cos, sin = position_embeddings
        q, k = modeling_falcon.apply_rotary_pos_emb(q, k, cos[0], sin[0])
    dropout = self.attention_dropout.p if self.training and self.config.alibi else 0.0  # stock applies no other
    out = spcore.current_shard().attention(q, (k, v), scale=self.inv_norm_factor, dropout=dropout)
    return self.dense(out.flatten(1)[None]), None


def mpt_forward(
    original: Callable[..., Any], self: modeling_mpt.MptAttention, hidden_states: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """In place of `MptAttention.forward`: `[1, n, hidden]` in and out."""
    fused = self.Wqkv(hidden_states)
    if self.clip_qkv:
        fused = fused.clamp(-self.clip_qkv, self.clip_qkv)
    q, k, v = fused[0].unflatten(1, (3, self.n_heads, self.head_dim)).unbind(1)
    dropout = self.attn_dropout_p if self.training else 0.0
    out = spcore.current_shard().attention(q, (k, v), scale=self.softmax_scale, dropout=dropout)
    return self.out_proj(out.flatten(1)[None]), None


def bloom_forward(
    original: Callable[..., Any],
    self: modeling_bloom.BloomAttention,
    hidden_states: Tensor,
    residual: Tensor,
    **_: Any,
) -> tuple[Tensor, None]:
    """In place of `BloomAttention.forward`, which also adds the residual: `[1, n, hidden]` in and out."""
    q, k, v = (tensor[0].transpose(0, 1) for tensor in self._reshape(self.query_key_value(hidden_states)))
    dropout = self.attention_dropout.p if self.attention_dropout.training else 0.0
    out = spcore.current_shard().attention(q, (k, v), scale=self.inv_norm_factor, dropout=dropout).flatten(1)[None]
    # Where the model imitates the sum over its pretraining's tensor-parallel ranks, it leaves the bias out.
    skips_bias = self.pretraining_tp > 1 and self.slow_but_exact
    out = nn.functional.linear(out, self.dense.weight) if skips_bias else self.dense(out)
    return modeling_bloom.dropout_add(out, residual, self.hidden_dropout, self.training), None
