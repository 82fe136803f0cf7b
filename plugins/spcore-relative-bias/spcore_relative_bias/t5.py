"""T5's attention, which its relatives have copied. Its `position_bias` becomes a table by distance."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.models.t5.modeling_t5 import T5Attention

import spcore

# The stock `forward` builds a bias, of zeros if need be, unless it is given one. spcore's attention skips this value.
_NO_BIAS = False


def attention(
    original: Callable[..., Any],
    self: T5Attention,
    hidden_states: Tensor,
    mask: Tensor | None = None,
    key_value_states: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None, None]:
    """Around `T5Attention.forward`. The `position_bias` that it takes and returns is `[heads, distances]`, or None."""
    if position_bias is None and self.has_relative_attention_bias:
        position_bias = distance_table(self)
    layer_mask: Tensor | spcore.Mask | None = mask
    is_placeholder = mask is None or mask.numel() == 1  # spcore's attention refuses any other
    if position_bias is not None and is_placeholder:
        layer_mask = spcore.current_shard().mask.with_learned_bias(position_bias)
    out, *_ = original(self, hidden_states, layer_mask, key_value_states, _NO_BIAS, **kwargs)
    return out, position_bias, None


def umt5_attention(
    original: Callable[..., Any],
    self: T5Attention,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    *,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """In place of `UMT5Attention.forward`, which is T5's but for always building a bias. Each layer has its own."""
    out, *_ = attention(T5Attention.forward, self, hidden_states, attention_mask, encoder_hidden_states, **kwargs)
    return out, None


def distance_table(module: T5Attention) -> Tensor:
    """The model's own bias for one query, between as many keys on each side as its buckets tell apart."""
    reach = max(module.relative_attention_max_distance, module.relative_attention_num_buckets)
    return module.compute_bias(1, 2 * reach + 1, past_seen_tokens=reach)[0, :, 0].contiguous()
