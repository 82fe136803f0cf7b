"""Without cached tokens: queries stay on their rank, and fetch the compressed entries that they can see."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
from spcore_glm_dsa.fetching import token_numbers
from spcore_glm_dsa.selection import top_keys
from torch import Tensor

from spcore import Shard, Tile
from spcore_deepseek_v4.pooling import Pooling
from spcore_deepseek_v4.softmax import Keys
from spcore_deepseek_v4.tokens import RealTokens, local_ranges, tokens_of, union


class Fetching:
    """What each rank fetches of one `Pooling`'s entries. Indices are rows of the fetched entries, or -1."""

    def __init__(self, shard: Shard, real: RealTokens, pooling: Pooling) -> None:
        self._layout = pooling.layout
        self._most_visible = max(int(pooling.visible.max()), 1)
        lo = pooling.entries_before[real.document_starts]
        hi = lo + pooling.visible
        by_rank = [tokens_of(shard, rank) for rank in range(shard.layout.size)]
        self._wanted = [union(lo[queries], hi[queries]) for queries in by_rank]

        queries, fetched = by_rank[shard.layout.rank], token_numbers(self._wanted[shard.layout.rank])
        self._ranges = local_ranges(lo[queries], hi[queries], fetched)
        self._kernel_cache: dict[Any, Any] = {}
        self._tiles: tuple[Tile, ...] | None = None

    def select(self, shard: Shard, q: Tensor, weights: Tensor, keys: Tensor, k: int) -> Tensor:
        """The best `k` entries `[n, k]` for the indexer's `q [n, H, D]`, `weights [n, H]` and pooled `keys [m, D]`."""
        fetched = self._layout.fetch(keys, self._wanted)
        with shard.hidden_from_checkpoint():
            rows, _ = top_keys(shard, q, weights, fetched, self._ranges, min(k, self._most_visible), None)
        return rows

    def fetch(self, entries: Tensor, indices: Tensor | None) -> Keys:
        """From this rank's `entries [m, D]`. Without `indices`, a query sees all that are complete."""
        fetched = self._layout.fetch(entries, self._wanted)
        if indices is not None:
            return Keys(fetched, indices=indices)
        if self._tiles is None:
            self._tiles = full_tiles(*self._ranges)
        return Keys(fetched, tiles=self._tiles, cache=self._kernel_cache)


def full_tiles(lo: np.ndarray, hi: np.ndarray) -> tuple[Tile, ...]:
    """A tile for each stretch of queries that have the same range of keys."""
    changes = np.flatnonzero((np.diff(lo) != 0) | (np.diff(hi) != 0)) + 1
    tiles = []
    for start, stop in pairwise([0, *changes.tolist(), len(lo)]):
        if lo[start] < hi[start]:
            tiles.append(Tile(start, stop, int(lo[start]), int(hi[start])))
    return tuple(tiles)
