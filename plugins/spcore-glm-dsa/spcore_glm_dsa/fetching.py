"""Sparse attention for queries that stay on their rank and fetch the keys that they can see."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from spcore import Layout, Mask, Runs, Shard
from spcore_glm_dsa.selection import top_keys

# (q, latent, rows of the latent) -> (out, lse)
Attend = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Fetching:
    """What each rank fetches under one mask. Indices that leave this class are token numbers, or -1.

    Attributes:
        wanted: For each rank, the keys that its queries can see.
        ranges: Each local query's range among this rank's fetched keys.
        token_of: The token number of each fetched key.
        row_of: For each token, its row among the fetched keys, or -1.
    """

    def __init__(self, layout: Layout, mask: Mask, device: torch.device) -> None:
        self.layout = layout
        self.mask = mask
        self.wanted = [_visible(mask, token_numbers(owned)) for owned in layout.runs]

        keys = token_numbers(self.wanted[layout.rank])
        queries = layout.tokens(torch.device("cpu")).numpy()
        lo = np.searchsorted(keys, mask.lo[queries])
        has_tokens = layout.counts[layout.rank] > 0
        hi = np.searchsorted(keys, mask.hi[queries]) if has_tokens else lo  # a dummy row sees nothing
        self.ranges = (lo, hi)

        # Each table ends in -1, so that an empty slot stays one.
        self.token_of = upload(np.append(keys, -1).astype(np.int32), device)
        rows = np.full(layout.total + 1, -1, dtype=np.int32)
        rows[keys] = np.arange(len(keys))
        self.row_of = upload(rows, device)

    @classmethod
    def of(cls, shard: Shard, device: torch.device) -> Fetching:
        """The one that all layers of this pass with the shard's mask share."""
        memo = shard.forward.memo
        key = (cls, shard.mask, device)
        if key not in memo:
            memo[key] = cls(shard.layout, shard.mask, device)
        return memo[key]

    def select(self, shard: Shard, q: Tensor, weights: Tensor, keys: Tensor, k: int) -> Tensor:
        """The best `k` tokens `[n, k]` for the indexer's `q [n, H, D]`, `weights [n, H]` and `keys [n, D]`."""
        fetched = self.layout.fetch(keys, self.wanted)
        most_visible = max(int(self.mask.widths.max()), 1)
        allow = allowed(self.mask, self.layout.tokens(q.device), self.token_of)
        rows, _ = top_keys(shard, q, weights, fetched, self.ranges, min(k, most_visible), allow)
        return self.token_of[rows]

    def attend(self, q: Tensor, latent: Tensor, indices: Tensor, attend: Attend) -> Tensor:
        """Attention from `q [n, H, D]` to the tokens `indices [n, k]` of all ranks' `latent`: `[n, H, Dv]`."""
        out, _ = attend(q, self.layout.fetch(latent, self.wanted), self.row_of[indices])
        return out


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device. A blocking copy would make the CPU wait for all that the device has queued."""
    return torch.from_numpy(values).to(device, non_blocking=True)


def allowed(mask: Mask, queries: Tensor, keys: Tensor) -> Callable[[slice, slice], Tensor] | None:
    """The mask's `allow`, as a function of slices of the queries and keys that have these token numbers."""
    allow = mask.allow
    if allow is None:
        return None

    def allow_slices(query_rows: slice, key_rows: slice) -> Tensor:
        first_head = queries.new_zeros(1, 1)  # all heads have the same mask
        return allow(first_head, queries[query_rows, None], keys[None, key_rows].long())

    return allow_slices


def token_numbers(runs: Runs) -> np.ndarray:
    """Every number in the runs, in order."""
    if not runs:
        return np.zeros(0, dtype=np.int64)
    return np.concatenate([np.arange(start, stop) for start, stop in runs])


def _visible(mask: Mask, queries: np.ndarray) -> Runs:
    """The union of these queries' key ranges."""
    queries = queries[mask.widths[queries] > 0]
    if not len(queries):
        return ()
    queries = queries[np.argsort(mask.lo[queries], kind="stable")]
    starts = mask.lo[queries]
    furthest_stops = np.maximum.accumulate(mask.hi[queries])
    # A run ends where the next range starts beyond all earlier ones.
    last_of_run = np.flatnonzero(starts[1:] > furthest_stops[:-1])
    run_starts = starts[np.append(0, last_of_run + 1)]
    run_stops = furthest_stops[np.append(last_of_run, -1)]
    return tuple(zip(run_starts.tolist(), run_stops.tolist(), strict=True))
