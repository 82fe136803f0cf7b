"""Sparse attention to a split cache: the queries visit every rank's entries, which never move.

Each rank offers its best k entries, and the best k of all offers are the top-k of the whole cache.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from spcore import Layout, Shard
from spcore_glm_dsa.fetching import Attend, Runs, allowed, token_numbers, upload
from spcore_glm_dsa.selection import top_k, top_keys

_QUERIES_AT_ONCE = 1024  # from all ranks together


class Visiting:
    """The counterpart of `Fetching` once tokens are cached. `cache.append(name)` gave `entries` and `numbers`."""

    def __init__(self, shard: Shard, name: str, entries: Tensor, numbers: Tensor) -> None:
        assert shard.cache is not None
        self.shard, self.cache, self.name = shard, shard.cache, name
        self.entries, self.numbers = entries[:, 0], numbers

    def select(self, q: Tensor, weights: Tensor, k: int) -> Tensor:
        mask, numbers = self.shard.mask, self.numbers
        k = min(k, self.shard.forward.shape[1])
        token_of = torch.cat([numbers, numbers.new_full((1,), -1)]).int()

        def offer(queries: np.ndarray, q: Tensor, weights: Tensor) -> Tensor:
            ranges = self.cache.ranges(self.name, mask.lo[queries], mask.hi[queries])
            allow = None if mask.allow is None else allowed(mask, upload(queries, q.device), token_of)
            rows, scores = top_keys(self.shard, q, weights, self.entries, ranges, k, allow, needs_scores=True)
            assert scores is not None
            return torch.stack([scores.view(torch.int32), token_of[rows]], dim=1)  # one message for both

        def choose(offers: Tensor) -> Tensor:
            tokens, order = offers[:, :, 1].flatten(1).sort(dim=1)  # so that ties go to the earliest token
            _, places = top_k(offers[:, :, 0].flatten(1).gather(1, order).view(torch.float32), k)
            return tokens.gather(1, places.clamp_min(0)).masked_fill_(places < 0, -1)

        return self._visit(offer, choose, q, weights)

    @torch.no_grad()
    def attend(self, q: Tensor, indices: Tensor, attend: Attend) -> Tensor:
        row_of = indices.new_full((len(self.shard.mask) + 1,), -1)
        row_of[self.numbers] = torch.arange(len(self.numbers), dtype=indices.dtype, device=indices.device)
        row_of[-1:].fill_(-1)

        def part(queries: np.ndarray, q: Tensor, indices: Tensor) -> Tensor:
            rows = row_of[indices]
            if self.shard.layout.size > 1:  # most slots are other ranks'; in a long turn, dropping them pays
                rows = rows.topk(max(int((rows >= 0).sum(1).max()), 1), dim=1).values
            out, lse = attend(q, self.entries, rows)
            return torch.cat([out.to(lse.dtype), lse[..., None]], dim=-1)

        def merge(parts: Tensor) -> Tensor:
            return (parts[..., :-1] * parts[..., -1:].softmax(1).nan_to_num_(0.0)).sum(1).to(q.dtype)

        return self._visit(part, merge, q, indices)

    def _visit(self, answer: Callable[..., Tensor], combine: Callable[[Tensor], Tensor], *tensors: Tensor) -> Tensor:
        """Every rank answers every query, and the query's own rank combines the answers `[n, ranks, ...]`.

        `answer` gets the queries' token numbers, on the host, and their rows of `tensors`.
        """
        layout = self.shard.layout
        owned = [self._numbers_of(runs) for runs in layout.runs]
        if layout.size == 1:  # every rank holds all the new tokens
            return combine(self.cache.stack(answer(owned[0], *tensors)).transpose(0, 1))
        columns = [slice(rank, rank + 1) for rank in range(layout.size)]
        step, results = max(_QUERIES_AT_ONCE // layout.size, 1), []
        for start in range(0, max(layout.counts), step):
            size = min(step, max(layout.counts) - start)
            even = Layout.contiguous(layout.group, size * layout.size)
            rows = torch.arange(start, start + size, device=tensors[0].device).clamp_max(layout.rows - 1)
            queries = np.concatenate([theirs.take(np.arange(start, start + size), mode="clip") for theirs in owned])
            answers = answer(queries, *(even.gather(tensor[rows]) for tensor in tensors))
            results.append(combine(even.columns_to_tokens(answers[:, None], columns, layout.size)))
        return torch.cat(results)[: layout.rows]

    def _numbers_of(self, runs: Runs) -> np.ndarray:
        """The mask's numbers for a rank's new tokens. A dummy row counts as the first one."""
        return self.cache.numbers(torch.from_numpy(token_numbers(runs or ((0, 1),)))).numpy()
