"""LayoutLMv3, whose bias goes by the distances between two tokens in the text and on the page.

The model gives its tables no gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.layoutlmv3.modeling_layoutlmv3 import LayoutLMv3Encoder, LayoutLMv3SelfAttention

import spcore

_LEFT, _BOTTOM = 0, 3  # the coordinates of a box that the bias reads


def bias_function(
    original: Callable[..., Any], self: LayoutLMv3Encoder, position_ids: Tensor, bbox: Tensor
) -> spcore.Pointwise | None:
    """In place of `_compute_position_bias`."""
    if not self.has_relative_attention_bias:
        return None

    def term(positions: Tensor, weights: nn.Linear, buckets: int, reach: int) -> spcore.Pointwise:
        distances = torch.arange(-reach, reach + 1, device=positions.device)
        table = weights.weight.detach()[:, self.relative_position_bucket(distances, True, buckets, reach)]
        flat = positions.to(torch.int64, copy=True).flatten()
        return lambda head, query, key: table[head, (flat[key] - flat[query]).clamp(-reach, reach) + reach]

    terms = []
    if self.has_spatial_attention_bias:
        for side, weights in ((_LEFT, self.rel_pos_x_bias), (_BOTTOM, self.rel_pos_y_bias)):
            terms.append(term(bbox[:, :, side], weights, self.rel_2d_pos_bins, self.max_rel_2d_pos))
    terms.append(term(position_ids, self.rel_pos_bias, self.rel_pos_bins, self.max_rel_pos))
    divisor = math.sqrt(self.config.hidden_size // self.config.num_attention_heads)
    return lambda head, query, key: torch.stack([each(head, query, key) for each in terms]).sum(0) / divisor


def attention(
    original: Callable[..., Any],
    self: LayoutLMv3SelfAttention,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    position_bias: spcore.Pointwise | None = None,
    **kwargs: Any,
) -> Any:
    """Around `LayoutLMv3SelfAttention.forward`, which gets the bias in its mask."""
    mask = attention_mask if position_bias is None else spcore.current_shard().mask.with_bias(position_bias)
    return original(self, hidden_states, mask, None, **kwargs)
