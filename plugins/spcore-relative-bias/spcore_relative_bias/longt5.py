"""LongT5's local attention: T5's, within a radius around each query."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from transformers.models.longt5.modeling_longt5 import LongT5LocalAttention

import spcore
from spcore_relative_bias.wraps import T5Wrap


class LocalWrap(T5Wrap):
    """Describes the window in place of the model's mask, which is cut into blocks."""

    def mask(self, forward: spcore.Forward, arguments: Mapping[str, Any]) -> spcore.Mask:
        if LocalWrap not in forward.memo:
            rows = forward.default_mask(causal=False, padding=True)
            tokens, radius = np.arange(len(rows)), forward.tower.module.config.local_radius
            forward.memo[LocalWrap] = rows & spcore.Mask(tokens - radius, tokens + radius + 1)
        return forward.memo[LocalWrap]

    def split(self, shard: spcore.Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        return super().split(shard, {**arguments, "attention_mask": None})


def local_attention(
    original: Callable[..., Any],
    self: LongT5LocalAttention,
    hidden_states: Tensor,
    mask: Tensor | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """In place of `LongT5LocalAttention.forward`: `[1, n, hidden]` in and out, and `[heads, distances]`."""
    shard = spcore.current_shard()
    if position_bias is None and self.has_relative_attention_bias:
        # A block's first query has a whole block of keys before it.
        position_bias = self.compute_bias(self.block_len)[0, 0, :, 0, : 2 * self.block_len + 1].contiguous()
    biased = shard.mask if position_bias is None else shard.mask.with_learned_bias(position_bias)
    q, k, v = (projection(hidden_states)[0].unflatten(1, (self.n_heads, -1)) for projection in (self.q, self.k, self.v))
    out = shard.attention(q, (k, v), mask=biased, scale=1.0, dropout=self.dropout if self.training else 0.0)
    return self.o(out.flatten(1)[None]), position_bias
