"""Reads a `Mask` pair by pair, and keeps the encoders from building theirs as length x length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spcore import Forward, Mask, Shard


def is_visible(shard: Shard, queries: Tensor, keys: Tensor) -> Tensor:
    """Whether the layer's mask shows these keys to these queries. Both are token numbers, and broadcast."""
    mask, memo = shard.mask, shard.forward.memo
    key = (is_visible, mask, queries.device)
    if key not in memo:
        memo[key] = torch.from_numpy(np.stack([mask.lo, mask.hi])).to(queries.device, non_blocking=True)
    lo, hi = memo[key]
    in_range = (lo[queries] <= keys) & (keys < hi[queries])
    if mask.allow is None:
        return in_range
    return in_range & mask.allow(queries.new_zeros(()), queries, keys.clamp(0, len(mask) - 1))


def chunk_mask(forward: Forward, size: int, earlier_chunks: int) -> Mask:
    """Each clip is cut into chunks of `size` tokens. A query sees its own chunk, and so many before it."""
    batch_size, length = forward.shape
    chunks = np.arange(length) // size
    clip_starts = np.arange(batch_size)[:, None] * length
    lo = clip_starts + np.maximum(chunks - earlier_chunks, 0) * size
    hi = clip_starts + np.minimum((chunks + 1) * size, length)
    return Mask(lo.flatten(), hi.flatten())


def leave_placeholder(original: Callable[..., Tensor], module: nn.Module, mask_4d: Tensor) -> Tensor:
    """Gemma 4 cuts its mask into blocks. `blocks.gemma4_forward` makes just those that it needs."""
    return mask_4d


def leave_padding(
    original: Callable[..., Tensor], module: nn.Module, attention_mask: Tensor | None, hidden_states: Tensor
) -> Tensor | None:
    """SeamlessM4T v2 joins its chunks and its padding in one tensor. `SeamlessV2Wrap` adds the chunks instead."""
    return attention_mask


def mark_real_frames(original: Callable[..., Tensor], module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    return original(module, *args, **kwargs).as_subclass(_RealFrames)


class _RealFrames(Tensor):
    """Parakeet's `[batch, length]` mask, which it expands and joins with its transpose by `&`.

    That gives only the keys' part, `[batch, 1, length]`, and `ParakeetWrap` adds the queries'. Any other use gives
    an ordinary tensor.
    """

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain = [value.as_subclass(Tensor) if isinstance(value, cls) else value for value in args]
        if function is Tensor.__and__ and all(isinstance(value, cls) and value.ndim == 3 for value in args):
            keys, queries = plain
            if keys.stride(1) == 0 and queries.stride(2) == 0:
                return keys[:, :1]
        result = super().__torch_function__(function, types, args, kwargs)
        if function in (Tensor.unsqueeze, Tensor.expand, Tensor.transpose) or not isinstance(result, cls):
            return result
        return result.as_subclass(Tensor)
