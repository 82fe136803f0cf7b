"""Replacements for attention that is computed inline. Each runs on the shard's `n` tokens, and returns no weights.

Three models keep the scores and the softmax in a method `_attn`, so only that is replaced. The others have them inside
`forward`. Their other arguments are the mask, which the shard knows, and those that `InlineWrap` refuses.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

import spcore
from spcore_gpt.wraps import neo_mask

Original = Callable[..., Any]


def neo_attend(
    original: Original, self: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None
) -> tuple[Tensor, None]:
    """In place of `GPTNeoSelfAttention._attn`: `[1, heads, n, size]` in and out. Its scores are not scaled."""
    shard = spcore.current_shard()
    window = self.config.window_size if self.attention_type == "local" else None
    mask = neo_mask(shard.forward, shard.mask, window)
    return _attend(query, key, value, _rate(self.attn_dropout), scale=1.0, mask=mask), None


def neox_attend(
    original: Original, self: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None
) -> tuple[Tensor, None]:
    """In place of `GPTNeoXJapaneseAttention._attn`: `[1, heads, n, size]` in and out."""
    return _attend(query, key, value, _rate(self.attention_dropout), scale=1 / self.norm_factor), None


def openai_attend(original: Original, self: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    """In place of the first GPT's `Attention._attn`. The same shapes, but the keys are `[1, heads, size, n]`."""
    return [_attend(q, k.mT, v, _rate(self.attn_dropout), scale=None if self.scale else 1.0)]


def bart_forward(
    original: Original, self: Any, hidden_states: Tensor, key_value_states: Tensor | None = None, **_: Any
) -> tuple[Tensor, None]:
    """In place of the `forward` of an attention module in BART's style: `[1, n, hidden]` in and out."""
    shard = spcore.current_shard()
    attend = shard.attention if key_value_states is None else shard.cross_attention
    source = hidden_states if key_value_states is None else key_value_states
    projected = (self.q_proj(hidden_states), self.k_proj(source), self.v_proj(source))
    q, k, v = (tensor.squeeze(0).unflatten(1, (-1, self.head_dim)) for tensor in projected)
    out = attend(q, (k, v), scale=self.scaling, dropout=self.dropout if self.training else 0.0)
    return self.out_proj(out.flatten(1).unsqueeze(0)), None


def bert_forward(original: Original, self: Any, hidden_states: Tensor, *args: Any, **_: Any) -> tuple[Tensor, None]:
    """The same in BERT's style, where another module holds the output projection."""
    return _merge_heads(_attend(*_bert_heads(self, hidden_states), _rate(self.dropout))), None


def blip_forward(
    original: Original, self: Any, hidden_states: Tensor, *, encoder_hidden_states: Tensor | None = None, **_: Any
) -> tuple[Tensor, None]:
    """As `bert_forward`, for a module that may also attend to an image."""
    if encoder_hidden_states is None:
        return bert_forward(original, self, hidden_states)
    projected = (self.query(hidden_states), self.key(encoder_hidden_states), self.value(encoder_hidden_states))
    q, k, v = (tensor.squeeze(0).unflatten(1, (-1, self.attention_head_size)) for tensor in projected)
    out = spcore.current_shard().cross_attention(q, (k, v), dropout=_rate(self.dropout))
    return out.flatten(1).unsqueeze(0), None


def roformer_forward(
    original: Original,
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    sinusoidal_pos: Tensor | None = None,
    *args: Any,
    **_: Any,
) -> tuple[Tensor, None]:
    """As `bert_forward`, with rotary positions `[1, 1, n, size]`."""
    q, k, v = _bert_heads(self, hidden_states)
    if self.rotary_value:
        q, k, v = self.apply_rotary_position_embeddings(sinusoidal_pos, q, k, v)
    else:
        q, k = self.apply_rotary_position_embeddings(sinusoidal_pos, q, k)
    return _merge_heads(_attend(q, k, v, _rate(self.dropout))), None


def _bert_heads(module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    projections = (module.query, module.key, module.value)
    q, k, v = (_split_heads(linear(hidden_states), module.attention_head_size) for linear in projections)
    return q, k, v


def _rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0


def _attend(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, *, scale: float | None = None, mask: spcore.Mask | None = None
) -> Tensor:
    """`[1, heads, n, size]` in and out."""
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (q, k, v))
    out = spcore.current_shard().attention(q, (k, v), scale=scale, mask=mask, dropout=dropout)
    return out.transpose(0, 1).unsqueeze(0)


def _split_heads(tensor: Tensor, size: int) -> Tensor:
    return tensor.unflatten(2, (-1, size)).transpose(1, 2)


def _merge_heads(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(2)
