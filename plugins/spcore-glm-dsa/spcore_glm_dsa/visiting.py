"""Sparse attention to a split cache: the queries visit every rank's entries, which never move.

Each rank offers its best k entries, and the best k of all offers are the top-k of the whole cache.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from spcore import LayerCache, Shard
from spcore_glm_dsa.fetching import Attend, allowed, upload
from spcore_glm_dsa.selection import top_k, top_keys

_QUERIES_AT_ONCE = 1024  # from all ranks together


def best_of_offers(cache: LayerCache, offer: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor) -> Tensor:
    """Each query's best `k` among all ranks' offers: `[n, k]`, or -1. A collective.

    `offer(queries, *inputs)` gives this rank's best `k`: float32 scores and int32 numbers, each `[queries, k]`.
    """

    def answer(queries: np.ndarray, *inputs: Tensor) -> Tensor:
        """`[queries, 2, k]`. The scores go as their bits, so that both are one message."""
        scores, numbers = offer(queries, *inputs)
        return torch.stack([scores.view(torch.int32), numbers], dim=1)

    def choose(answers: Tensor) -> Tensor:
        """`[ranks, queries, 2, k]` -> `[queries, k]`."""
        score_bits, numbers = answers.permute(2, 1, 0, 3).flatten(2).unbind()
        numbers, order = numbers.sort(dim=1)  # so that ties go to the earliest
        _, places = top_k(score_bits.gather(1, order).view(torch.float32), answers.shape[-1])
        return numbers.gather(1, places.clamp_min(0)).masked_fill_(places < 0, -1)

    return cache.visit(answer, choose, *inputs, chunk=_QUERIES_AT_ONCE)


class Visiting:
    """The counterpart of `Fetching` once tokens are cached. Indices that leave this class are token numbers, or -1.

    `entries [m, 1, size]` and their token `numbers [m]` are what `shard.cache.append(name, ...)` returned.
    """

    def __init__(self, shard: Shard, name: str, entries: Tensor, numbers: Tensor) -> None:
        cache = shard.cache
        assert cache is not None
        self.shard = shard
        self.cache = cache
        self.name = name
        self.entries = entries[:, 0]
        self.numbers = numbers

    @classmethod
    def after_adding(cls, shard: Shard, name: str, local: Tensor) -> Visiting | None:
        """Add `[n, size]` to the call's cache, if it has one. None unless earlier calls have left tokens there."""
        cache = shard.cache
        if cache is None:
            return None
        entries, numbers = cache.append(name, local[:, None])
        return cls(shard, name, entries, numbers) if shard.forward.past else None

    def select(self, q: Tensor, weights: Tensor, k: int) -> Tensor:
        """The best `k` tokens `[n, k]` for the indexer's `q [n, H, D]` and `weights [n, H]`."""
        k = min(k, self.shard.forward.shape[1])
        token_of = self._for_all_layers(self._tokens_of_entries)
        mask = self.shard.mask

        def offer(queries: np.ndarray, q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
            ranges = self.cache.ranges(self.name, mask.lo[queries], mask.hi[queries])
            allow = None if mask.allow is None else allowed(mask, upload(queries, q.device), token_of)
            rows, scores = top_keys(self.shard, q, weights, self.entries, ranges, k, allow, needs_scores=True)
            assert scores is not None
            return scores, token_of[rows]

        return best_of_offers(self.cache, offer, q, weights)

    def attend(self, q: Tensor, indices: Tensor, attend: Attend, *, sinks: Tensor | None = None) -> Tensor:
        """Attention from `q [n, H, D]` to the tokens `indices [n, k]`: `[n, H, Dv]`.

        `sinks [H]` count once for all ranks, so `attend` must leave them out.
        """
        row_of = self._for_all_layers(self._entries_of_tokens)

        def attend_here(queries: np.ndarray, q: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
            rows = row_of[indices]
            if self.shard.layout.size > 1:  # most slots are other ranks'; with many queries, dropping them pays
                most_here = int((rows >= 0).sum(1).max())
                rows = rows.topk(max(most_here, 1), dim=1).values
            return attend(q, self.entries, rows)

        if sinks is None:
            return self.cache.attend(attend_here, q, indices, chunk=_QUERIES_AT_ONCE)

        def answer(queries: np.ndarray, q: Tensor, indices: Tensor) -> Tensor:
            out, lse = attend_here(queries, q, indices)
            return torch.cat([out, lse[..., None]], dim=-1)

        def merge(answers: Tensor) -> Tensor:
            """`[ranks, queries, H, Dv + 1]` -> `[queries, H, Dv]`."""
            out, lse = answers.tensor_split([-1], dim=-1)
            total = torch.logaddexp(lse.logsumexp(0), sinks[:, None].to(lse.dtype))
            return (out * (lse - total).exp()).sum(0)

        return self.cache.visit(answer, merge, q, indices, chunk=_QUERIES_AT_ONCE).to(q.dtype)

    def _for_all_layers(self, make_table: Callable[[], Tensor]) -> Tensor:
        """Stores of one name and size number their entries alike, so a pass makes each table once."""
        memo = self.shard.forward.memo
        key = (make_table.__qualname__, self.name, len(self.numbers), self.numbers.device)
        if key not in memo:
            memo[key] = make_table()
        return memo[key]

    def _tokens_of_entries(self) -> Tensor:
        """It ends in -1, so that an empty slot stays one."""
        return torch.cat([self.numbers, self.numbers.new_full((1,), -1)]).int()

    def _entries_of_tokens(self) -> Tensor:
        """This rank's entry for each token, or -1. Spare entries write to the last place, which empty slots read."""
        row_of = self.numbers.new_full((len(self.shard.mask) + 1,), -1, dtype=torch.int32)
        row_of[self.numbers] = torch.arange(len(self.numbers), dtype=torch.int32, device=row_of.device)
        row_of[-1:].fill_(-1)
        return row_of
