"""Kolibri's choice: a pool of groups of keys, by their means, and then the best single keys in the pool.

The first and the last keys of a query always count. Of equal scores, the earliest win.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from spcore_glm_dsa.fetching import upload
from spcore_glm_dsa.selection import top_keys
from torch import Tensor

from spcore import Mask, Shard
from spcore_block_sparse.holding import Held, rows_of_blocks
from spcore_block_sparse.masks import real_tokens
from spcore_block_sparse.pools import best_in_pools


@dataclass(frozen=True)
class Budget:
    """How many keys a query takes. `pool` counts keys too, in groups of `group`."""

    sinks: int
    best: int
    local: int
    pool: int
    group: int

    @property
    def total(self) -> int:
        return self.sinks + self.best + self.local


class Candidates:
    """Which keys each query of one pass chooses from. Indices that leave this class are token numbers, or -1.

    Stock takes all of a row's padding to be on the left. So a query that has `c` real tokens up to its own scores
    the `c` keys that start as far into the row as the row has padding. For the `i`-th of them it attends to the row's
    `i`-th real token, unless the row is within the budget: then to that very key. With left padding, these agree.

    Attributes:
        reach: For each query, a range that includes the keys that it scores and those that it attends to.
        needs_pool: Whether any query has so many keys that the pool narrows its choice.
    """

    def __init__(self, shard: Shard, budget: Budget, device: torch.device) -> None:
        self._budget = budget
        self._device = device
        forward = shard.forward
        real = real_tokens(forward)
        tokens = np.arange(len(real))
        real_before = np.append(0, real.cumsum())
        real_numbers = np.append(np.flatnonzero(real), len(real))

        # All of these have an entry for each token, which describes its batch row or packed document.
        lengths = forward.documents
        stops = np.repeat(lengths.cumsum(), lengths)
        starts = stops - np.repeat(lengths, lengths)
        if len(lengths) > forward.shape[0]:  # the padding that fills a packed row is not part of its last document
            stops = np.maximum(np.append(-1, real_numbers)[real_before[stops]] + 1, starts)
        is_within_budget = stops - starts <= budget.total

        self._lo = stops - (real_before[stops] - real_before[starts])
        counts = np.where(real | is_within_budget, real_before[1:] - real_before[starts], 0)
        self._hi = self._lo + counts
        self._is_narrowed = counts > max(budget.pool, budget.total)
        self._most_keys = int(counts.max())
        self.reach = Mask(np.minimum(real_numbers[real_before[starts]], self._lo), np.where(counts, self._hi, 0))
        self.needs_pool = bool(self._is_narrowed.any())

        places = np.maximum(tokens - self._lo, 0)  # of each key, among those that are scored
        is_scored = (self._lo <= tokens) & (tokens < stops)
        ith_real = real_numbers.take(real_before[starts] + places, mode="clip")
        self._attended_for = self._table(np.where(is_within_budget, tokens, ith_real))
        self._group_ends = np.flatnonzero(is_scored & (places % budget.group == budget.group - 1))

        own = shard.layout.tokens(torch.device("cpu")).numpy()
        if forward.past:  # the layout numbers only the new tokens
            new_tokens = forward.shape[1] - forward.past
            own = own + (own // new_tokens + 1) * forward.past
        self._own_lo, self._own_hi = (self._upload(ends[own])[:, None] for ends in (self._lo, self._hi))

    @classmethod
    def of(cls, shard: Shard, budget: Budget, device: torch.device) -> Candidates:
        """The one that all layers of this pass share."""
        memo = shard.forward.memo
        key = (cls, budget, device)
        if key not in memo:
            memo[key] = cls(shard, budget, device)
        return memo[key]

    def choose_pool(self, shard: Shard, held: Held, q: Tensor, means: Tensor) -> Tensor:
        """Each query's groups, `[n, pool / group]`, numbered over the batch. All are -1 if it needs no pool.

        `means [m, D]` has, for each held token, the mean of the group of keys that would end with it. An unfinished
        group scores zero and comes last, so it is in no pool that leaves any group out.
        """
        first, stop = held.ranges(self._group_ends, self._group_ends + 1)
        is_held = stop > first
        ends = self._group_ends[is_held]
        summaries = means.index_select(0, self._upload(first[is_held]))
        group_of = self._table(np.flatnonzero(is_held))

        def offer(queries: np.ndarray, q: Tensor) -> tuple[Tensor, Tensor]:
            lo = self._lo[queries]
            hi = np.where(self._is_narrowed[queries], self._hi[queries], lo)
            ranges = np.searchsorted(ends, lo), np.searchsorted(ends, hi)
            scores, rows = _best_rows(shard, q, summaries, ranges, self._budget.pool // self._budget.group)
            return scores, group_of[rows]

        return held.best(offer, q)

    def choose_keys(self, shard: Shard, held: Held, q: Tensor, keys: Tensor, pool: Tensor | None) -> Tensor:
        """The tokens `[n, k]` to attend to, for the indexer's `q [n, H, D]` and the held `keys [m, D]`."""
        budget = self._budget
        k = min(budget.best, max(self._most_keys - budget.sinks - budget.local, 1))

        def offer(queries: np.ndarray, q: Tensor, pool: Tensor | None = None) -> tuple[Tensor, Tensor]:
            first = np.minimum(self._lo[queries] + budget.sinks, self._hi[queries])
            lo, hi = held.ranges(first, np.maximum(self._hi[queries] - budget.local, first))
            uses_pool = self._is_narrowed[queries] & (hi > lo)
            scores, rows = _best_rows(shard, q, keys, (lo, np.where(uses_pool, lo, hi)), k)
            if uses_pool.any():
                assert pool is not None
                which = upload(np.flatnonzero(uses_pool), self._device)
                groups = rows_of_blocks(held, self._group_ends + 1 - budget.group, self._group_ends + 1)
                ranges = (lo[uses_pool], hi[uses_pool])
                scores[which], rows[which] = best_in_pools(q[which], keys, groups, pool[which], ranges, k)
            return scores, held.token_of[rows]

        best = held.best(offer, q) if pool is None else held.best(offer, q, pool)
        lo, hi = self._own_lo, self._own_hi
        sinks = lo + self._count_to(budget.sinks)
        local = hi - 1 - self._count_to(budget.local)
        chosen = [sinks.masked_fill(sinks >= hi, -1), best, local.masked_fill(local < lo + budget.sinks, -1)]
        return self._attended_for[torch.cat(chosen, dim=1)]

    def _count_to(self, stop: int) -> Tensor:
        return torch.arange(min(stop, self._most_keys), dtype=torch.int32, device=self._device)

    def _upload(self, values: np.ndarray) -> Tensor:
        return upload(values.astype(np.int32), self._device)

    def _table(self, values: np.ndarray) -> Tensor:
        """It ends in -1, so that an empty slot stays one."""
        return self._upload(np.append(values, -1))


def _best_rows(
    shard: Shard, q: Tensor, keys: Tensor, ranges: tuple[np.ndarray, np.ndarray], k: int
) -> tuple[Tensor, Tensor]:
    """The best `k` scores and rows of `keys`. Stock gives all heads one positive weight, which changes no order."""
    weights = q.new_ones(q.shape[:2], dtype=torch.float32)
    rows, scores = top_keys(shard, q, weights, keys, ranges, k, None, needs_scores=True)
    assert scores is not None
    return scores, rows
