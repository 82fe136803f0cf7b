"""Sparse attention for queries that stay on their rank and fetch the keys that they can see."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from spcore import Layout, Mask, Shard
from spcore_glm_dsa.selection import top_keys

Runs = tuple[tuple[int, int], ...]
# (q, latent, rows of the latent) -> (out, lse)
Attend = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Fetching:
    """What each rank fetches under one mask. Indices that leave this class are token numbers, or -1."""

    def __init__(self, layout: Layout, mask: Mask, device: torch.device) -> None:
        self.layout, self.mask = layout, mask
        self.wanted = [_visible(mask, token_numbers(runs)) for runs in layout.runs]
        keys, queries = token_numbers(self.wanted[layout.rank]), layout.tokens(torch.device("cpu")).numpy()
        lo, hi = np.searchsorted(keys, mask.lo[queries]), np.searchsorted(keys, mask.hi[queries])
        self.ranges = lo, hi if layout.counts[layout.rank] else lo  # a dummy row sees nothing
        # Each table ends in -1, so that an empty slot stays one.
        rows = np.full(layout.total + 1, -1)
        rows[keys] = np.arange(len(keys))
        self.token_of, self.row_of = (upload(table.astype(np.int32), device) for table in (np.r_[keys, -1], rows))

    @classmethod
    def of(cls, shard: Shard, device: torch.device) -> Fetching:
        memo, key = shard.forward.memo, (cls, shard.mask, device)
        if key not in memo:
            memo[key] = cls(shard.layout, shard.mask, device)
        return memo[key]

    def select(self, shard: Shard, q: Tensor, weights: Tensor, keys: Tensor, k: int) -> Tensor:
        keys, k = self.layout.fetch(keys, self.wanted), min(k, max(int(self.mask.widths.max()), 1))
        allow = allowed(self.mask, self.layout.tokens(q.device), self.token_of)
        return self.token_of[top_keys(shard, q, weights, keys, self.ranges, k, allow)[0]]

    def attend(self, q: Tensor, latent: Tensor, indices: Tensor, attend: Attend) -> Tensor:
        return attend(q, self.layout.fetch(latent, self.wanted), self.row_of[indices])[0]


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """A blocking copy would make the host wait for all that the device has queued."""
    return torch.from_numpy(values).to(device, non_blocking=True)


def allowed(mask: Mask, queries: Tensor, keys: Tensor) -> Callable[[slice, slice], Tensor] | None:
    """The mask's holes, for slices of the queries and the keys that have these token numbers."""
    if (allow := mask.allow) is None:
        return None
    return lambda rows, span: allow(queries.new_zeros(1, 1), queries[rows, None], keys[None, span].long())


def token_numbers(runs: Runs) -> np.ndarray:
    return np.concatenate([np.arange(start, stop) for start, stop in (*runs, (0, 0))])


def _visible(mask: Mask, queries: np.ndarray) -> Runs:
    """The union of these queries' key ranges."""
    queries = queries[mask.widths[queries] > 0]
    if not len(queries):
        return ()
    queries = queries[np.argsort(mask.lo[queries], kind="stable")]
    starts, reach = mask.lo[queries], np.maximum.accumulate(mask.hi[queries])
    gaps = np.flatnonzero(starts[1:] > reach[:-1])
    return tuple(zip(starts[np.r_[0, gaps + 1]].tolist(), reach[np.r_[gaps, -1]].tolist(), strict=True))
