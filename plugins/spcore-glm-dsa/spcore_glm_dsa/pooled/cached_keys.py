"""The pooled keys in a split cache. Group `j` of every batch row lives on rank `j % ranks`, and never moves.

A store of the cache has an entry for each token. It would hold `size` times as much, and with groups of four, the
tokens that end them would all be on one of four ranks. So each rank keeps its groups in the cache's `state`.
"""

from __future__ import annotations

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from spcore import LayerCache, Shard
from spcore_glm_dsa.fetching import upload
from spcore_glm_dsa.pooled.groups import Groups
from spcore_glm_dsa.pooled.pooling import Pooling
from spcore_glm_dsa.selection import top_keys
from spcore_glm_dsa.visiting import best_of_offers

Count = TypeVar("Count", int, np.ndarray)

_POOLED_KEYS = "pooled keys"  # this rank's, `[batch, slots, D]`


def store_keys(cache: LayerCache, groups: Groups, pooling: Pooling, pooled: Tensor) -> None:
    """Add the keys that the ranks have just pooled, `[pooling.layout.rows, D]` on each. A collective."""
    kept = cache.state.get(_POOLED_KEYS)
    if kept is not None and not pooling.layout.total:
        return
    batch_size = len(groups.first) - 1
    most_groups = int(np.diff(groups.first).max())
    keys = pooled.new_zeros(batch_size, _held_among_first(cache, most_groups), pooled.shape[1])
    if kept is not None:
        slots = min(kept.shape[1], keys.shape[1])  # the longest row may have left the batch
        keys[:, :slots] = kept[:, :slots]

    batch_rows = groups.document[pooling.new_groups]
    new_slots, homes = np.divmod(pooling.new_groups - groups.first[batch_rows], cache.ranks)
    own = np.flatnonzero(homes == cache.rank)
    places = batch_rows[own] * keys.shape[1] + new_slots[own]
    keys.flatten(0, 1)[upload(places, keys.device)] = pooling.layout.gather(pooled)[upload(own, keys.device)]
    cache.state[_POOLED_KEYS] = keys


def best_cached_groups(shard: Shard, cache: LayerCache, groups: Groups, q: Tensor, weights: Tensor, k: int) -> Tensor:
    """The numbers of the best `k` groups `[n, k]` for `q [n, H, D]` and `weights [n, H]`, or -1. A collective."""
    keys = cache.state[_POOLED_KEYS]
    slots = keys.shape[1]

    def offer(queries: np.ndarray, q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        batch_rows, complete = groups.seen_by(queries)
        lo = batch_rows * slots
        ranges = (lo, lo + _held_among_first(cache, complete))
        rows, scores = top_keys(shard, q, weights, keys.flatten(0, 1), ranges, k, None, needs_scores=True)
        assert scores is not None
        # Row `lo + slot` has the group `first + slot * ranks + rank`.
        offsets = upload(groups.first[batch_rows] + cache.rank - lo * cache.ranks, q.device)
        return scores, torch.where(rows < 0, -1, rows * cache.ranks + offsets[:, None]).int()

    return best_of_offers(cache, offer, q, weights)


def _held_among_first(cache: LayerCache, count: Count) -> Count:
    """How many of a batch row's first `count` groups this rank keeps."""
    return (count - cache.rank + cache.ranks - 1) // cache.ranks
