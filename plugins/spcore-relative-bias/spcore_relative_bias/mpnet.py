"""MPNet, whose encoder makes one bias for all its layers, and whose attention is computed inline."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder, MPNetSelfAttention

import spcore


def bias_table(
    original: Callable[..., Tensor], self: MPNetEncoder, x: Tensor, position_ids: None = None, num_buckets: int = 32
) -> Tensor:
    """In place of `compute_position_bias`: `[heads, distances]`."""
    if position_ids is not None:
        raise spcore.UnsupportedModelError("MPNet's bias is split only by token distance. Give it no `position_ids`.")
    reach = inspect.signature(self.relative_position_bucket).parameters["max_distance"].default
    distances = torch.arange(-reach, reach + 1, device=x.device)
    return self.relative_attention_bias(self.relative_position_bucket(distances, num_buckets=num_buckets)).T


def attention(
    original: Callable[..., Any],
    self: MPNetSelfAttention,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor]:
    """In place of `MPNetSelfAttention.forward`: `[1, n, hidden]` in and out."""
    shard = spcore.current_shard()
    mask = shard.mask if position_bias is None else shard.mask.with_learned_bias(position_bias)
    q, k, v = (
        projection(hidden_states)[0].unflatten(1, (-1, self.attention_head_size))
        for projection in (self.q, self.k, self.v)
    )
    out = shard.attention(q, (k, v), mask=mask, dropout=self.dropout.p if self.dropout.training else 0.0)
    return (self.o(out.flatten(1)[None]),)
