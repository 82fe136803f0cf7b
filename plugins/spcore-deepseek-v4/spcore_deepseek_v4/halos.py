"""Brings each rank a few earlier tokens: from the ranks that run them, or from a tail that the cache has kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from spcore_glm_dsa.fetching import upload
from torch import Tensor

from spcore import Shard
from spcore_deepseek_v4.tokens import union, without_cached


class Halo:
    """The layers of a pass share one for each kind of exchange.

    Args:
        shard: Any layer's.
        needed: For each rank, an array of the tokens that it is to get, in any shape. For -1 it gets zeros.
        tail_tokens: `tail_tokens(length)` is `[batch, width]`, the tokens that a cache of that length has to keep.
        device: Where the layers run.
    """

    def __init__(
        self,
        shard: Shard,
        needed: Sequence[np.ndarray],
        tail_tokens: Callable[[int], np.ndarray],
        device: torch.device,
    ) -> None:
        self._shard = shard
        self._tail_tokens = tail_tokens
        self._device = device
        past = shard.forward.past
        self._cached = tail_tokens(past).ravel() if past else np.zeros(0, dtype=np.int64)
        self._needed = _Lookup(shard, needed, self._cached, device)

    def fetch(self, shard: Shard, name: str, local: Tensor) -> Tensor:
        """From the shard's `[n, size]` to `[*needed[rank].shape, size]`. A cache keeps its tail under `name`."""
        cache = shard.cache
        tail = cache.state[name] if cache is not None and shard.forward.past else None
        if cache is not None:  # an exchange of its own, since a checkpoint's recomputation has no cache
            with torch.no_grad():
                cache.state[name] = self._next_tail.read(local, tail)
        return self._needed.read(local, tail)

    @cached_property
    def _next_tail(self) -> _Lookup:
        shard = self._shard
        kept = self._tail_tokens(shard.forward.shape[1])
        return _Lookup(shard, [kept] * shard.layout.size, self._cached, self._device)


class _Lookup:
    """Finds tokens among the fetched ones, which are followed by the `cached` ones and by a row of zeros."""

    def __init__(self, shard: Shard, needed: Sequence[np.ndarray], cached: np.ndarray, device: torch.device) -> None:
        forward, layout = shard.forward, shard.layout
        batch_size, length = forward.shape
        self._layout = layout
        fetched = [np.unique(tokens[(tokens >= 0) & (tokens % length >= forward.past)]) for tokens in needed]
        in_layout = [without_cached(forward, tokens) for tokens in fetched]
        self._wanted = [union(numbers, numbers + 1) for numbers in in_layout]

        sources = np.concatenate([fetched[layout.rank], cached, [-1]])
        row_of = np.zeros(batch_size * length + 1, dtype=np.int64)
        row_of[sources] = np.arange(len(sources))
        self._rows = upload(row_of[needed[layout.rank]], device)

    def read(self, local: Tensor, tail: Tensor | None) -> Tensor:
        sources = [self._layout.fetch(local, self._wanted)]
        if tail is not None:
            sources.append(tail.flatten(0, 1))
        sources.append(local.new_zeros(1, local.shape[1]))
        found = torch.cat(sources).index_select(0, self._rows.flatten())
        return found.view(*self._rows.shape, local.shape[1])
