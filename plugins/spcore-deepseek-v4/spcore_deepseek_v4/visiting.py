"""The compressed entries in a split cache. They never move: queries visit them.

Entry `e` of every batch row lives on rank `e % ranks`. `LayerCache.append` would take one for each token, so a rank
keeps its share in `LayerCache.state`, as `[batch, capacity, D]`.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from spcore_glm_dsa.fetching import upload
from spcore_glm_dsa.selection import top_k, top_keys
from torch import Tensor

from spcore import LayerCache, Shard, SpcoreError
from spcore_deepseek_v4 import softmax
from spcore_deepseek_v4.fetching import full_tiles
from spcore_deepseek_v4.pooling import Pooling
from spcore_deepseek_v4.softmax import Keys
from spcore_deepseek_v4.tokens import RealTokens, row_ends

_QUERIES_AT_ONCE = 1024  # from all ranks together
# A store has spare slots, so that a decoding step seldom copies it: one for so many entries, or else the least.
_ENTRIES_PER_SPARE = 32
_LEAST_SPARE = 8


class Visiting:
    """One layer's stores during one call. Indices are the numbers of entries within a batch row, or -1."""

    def __init__(self, shard: Shard, cache: LayerCache, real: RealTokens, pooling: Pooling) -> None:
        forward, state = shard.forward, cache.state
        self._shard = shard
        self._cache = cache
        self._pooling = pooling
        self._batch_size, self._length = forward.shape
        self._most_visible = max(int(pooling.visible.max()), 1)
        self._rank, self._ranks = cache.rank, cache.ranks

        # The counts stay on the CPU, so that reading them is no wait.
        if forward.past and (state["real tokens"].numpy() != real.counts[row_ends(forward, forward.past)]).any():
            raise SpcoreError(
                "The attention mask shows another number of cached tokens than it did when they were pooled. "
                "Pass the earlier mask, extended by the new tokens, and start from a new cache."
            )
        state["real tokens"] = torch.from_numpy(real.counts[row_ends(forward, self._length)])

    @torch.no_grad()
    def append(self, name: str, entries: Tensor) -> None:
        """Store the entries that this call has completed, of which this rank has made `[m, D]`. A collective."""
        pooling = self._pooling
        store = self._with_room(self._cache.state.get(name), entries)
        self._cache.state[name] = store
        if not pooling.layout.total:
            return
        everyones = pooling.layout.gather(entries)
        numbers = pooling.visible[pooling.last_tokens] - 1
        own = np.flatnonzero(numbers % self._ranks == self._rank)
        slots = pooling.last_tokens[own] // self._length * store.shape[1] + numbers[own] // self._ranks
        kept = everyones.index_select(0, upload(own, entries.device)).to(store.dtype)
        store.view(-1, store.shape[2]).index_copy_(0, upload(slots, entries.device), kept)

    def select(self, name: str, q: Tensor, weights: Tensor, k: int) -> Tensor:
        """The best `k` entries `[n, k]` for the indexer's `q [n, H, D]` and `weights [n, H]`.

        Each rank offers its best `k`, and the best of all offers are those of the whole cache.
        """
        store = self._cache.state[name]
        capacity = store.shape[1]
        k = min(k, self._most_visible)

        def offer(queries: np.ndarray, q: Tensor, weights: Tensor) -> Tensor:
            """`[queries, 2, k]`: the scores' bits and the entries, both int32, so that they are one message."""
            ranges = self._ranges(queries, capacity)
            slots, scores = top_keys(self._shard, q, weights, store.flatten(0, 1), ranges, k, None, needs_scores=True)
            assert scores is not None
            numbers = torch.where(slots < 0, -1, slots % capacity * self._ranks + self._rank)
            return torch.stack([scores.view(torch.int32), numbers], dim=1)

        def choose(offers: Tensor) -> Tensor:
            """`[ranks, queries, 2, k]` -> `[queries, k]`."""
            score_bits, numbers = offers.permute(2, 1, 0, 3).flatten(2).unbind()
            numbers, order = numbers.sort(dim=1)  # so that ties go to the earliest entry
            _, places = top_k(score_bits.gather(1, order).view(torch.float32), k)
            return numbers.gather(1, places.clamp_min(0)).masked_fill_(places < 0, -1)

        return self._cache.visit(offer, choose, q, weights, chunk=_QUERIES_AT_ONCE)

    def attend(
        self, name: str, q: Tensor, indices: Tensor | None, scale: float, dropout: float
    ) -> tuple[Tensor, Tensor]:
        """`out [n, H, D]` and `lse [n, H]`, over the entries `indices [n, k]`, or else all that are complete."""
        store = self._cache.state[name]
        capacity = store.shape[1]
        no_sinks = q.new_full((q.shape[1],), -math.inf)

        def answer(queries: np.ndarray, q: Tensor, indices: Tensor | None = None) -> Tensor:
            """`[queries, H, D + 1]`, with the log-sum-exp last."""
            first_slots, stop_slots = self._ranges(queries, capacity)
            if indices is None:
                keys = Keys(store.flatten(0, 1), tiles=full_tiles(first_slots, stop_slots))
            else:
                is_here = (indices >= 0) & (indices % self._ranks == self._rank)
                slots = upload(first_slots.astype(np.int32), q.device)[:, None] + indices // self._ranks
                keys = Keys(store.flatten(0, 1), indices=torch.where(is_here, slots, -1))
            out, lse = softmax.attend(self._shard, q, [keys], no_sinks, scale, dropout)
            return torch.cat([out, lse[..., None]], dim=-1)

        def combine(answers: Tensor) -> Tensor:
            out, lse = answers.tensor_split([-1], dim=-1)
            weights = lse.softmax(0).nan_to_num(0.0)  # NaN where no rank has an entry
            return torch.cat([(out * weights).sum(0), lse.logsumexp(0)], dim=-1)

        inputs = [q] if indices is None else [q, indices]
        merged = self._cache.visit(answer, combine, *inputs, chunk=_QUERIES_AT_ONCE)
        return merged[..., :-1], merged[..., -1]

    def _ranges(self, queries: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
        """The slots of this rank's store that each query may see."""
        first_slots = queries // self._length * capacity
        visible_here = (self._pooling.visible[queries] - self._rank + self._ranks - 1) // self._ranks
        return first_slots, first_slots + visible_here

    def _with_room(self, store: Tensor | None, entries: Tensor) -> Tensor:
        """The store, or a copy of it that this call can write all its entries to."""
        needed = math.ceil(self._most_visible / self._ranks)
        if store is not None:
            is_read_only = store.is_inference() and not torch.is_inference_mode_enabled()
            if needed <= store.shape[1] and not is_read_only:
                return store
            needed = max(needed, store.shape[1])
        capacity = needed + max(needed // _ENTRIES_PER_SPARE, _LEAST_SPARE)
        grown = entries.new_zeros(self._batch_size, capacity, entries.shape[1])
        if store is not None:
            grown[:, : store.shape[1]] = store
        return grown
