"""The indexer's scores and their top-k, in tiles, on one rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spcore import Shard

# Queries in a strip, and per-head scores in a tile. On the host a tile should stay in the cache.
_HOST, _DEVICE = (32, 1 << 18), (512, 1 << 26)
_STRIP_SCORES = 1 << 26
_LONG = 512  # keys


def top_keys(
    shard: Shard,
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    ranges: tuple[np.ndarray, np.ndarray],
    k: int,
    allow: Callable[[slice, slice], Tensor] | None,
    *,
    needs_scores: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Key rows and their scores from a backend's indexer, which knows no holes in a range, or else from `select`."""
    if allow is None and (found := shard.top_keys(q, weights, keys, ranges, k, needs_scores=needs_scores)):
        return found
    scores, rows = select(q, weights, keys, ranges, k, allow)
    return rows, scores


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` highest of each row of `[n, m]`, in no order, and their places. Of equal scores, the earliest win.

    Minus infinity is never chosen: slots that are left over have the place -1.
    """
    if type(scores) is Tensor and scores.is_cpu and scores.shape[1] > k:
        # numpy's vectorised partition is six times as fast as topk, and settles it unless a tie straddles the cut.
        table = scores.numpy()
        cut = np.partition(table, -k, axis=1)[:, -k, None]
        found = np.flatnonzero(table >= cut)
        if np.array_equal(found // table.shape[1], np.arange(len(table)).repeat(k)):
            places = torch.from_numpy(found % table.shape[1]).view(-1, k)
            return scores.gather(1, places), places
    values, places = scores.topk(min(k, scores.shape[1]), dim=1, sorted=False)
    lowest = values.amin(1, keepdim=True)
    tied = values == lowest
    earliest = torch.searchsorted((scores == lowest).cumsum(1, dtype=torch.int32), tied.cumsum(1, dtype=torch.int32))
    places = torch.where(tied, earliest, places).masked_fill_(values == -math.inf, -1)
    spare = (0, k - values.shape[1])
    return F.pad(values, spare, value=-math.inf), F.pad(places, spare, value=-1)


def select(
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    ranges: tuple[np.ndarray, np.ndarray],
    k: int,
    allow: Callable[[slice, slice], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Score `sum over heads of weights * relu(q . key)`, and return each query's best `k` scores and key rows.

    `q` is `[n, heads, D]`, `weights` is `[n, heads]` and `keys` is `[m, D]`. Query `i` chooses from the rows
    `ranges[0][i] .. ranges[1][i]`, less those that `allow(queries, keys)` hides.
    """
    strip, tile = _HOST if q.is_cpu else _DEVICE
    strip = min(strip, max(_STRIP_SCORES // int((ranges[1] - ranges[0]).max(initial=1)), 1))
    lo, hi = (torch.from_numpy(ends).to(q.device, non_blocking=True)[:, None] for ends in ranges)
    best = q.new_full((len(q), k), -math.inf, dtype=torch.float32)
    chosen = q.new_full((len(q), k), -1, dtype=torch.int32)
    keys = keys.float()
    for rows in _strips(*ranges, strip):
        starts, stops = ranges[0][rows], ranges[1][rows]
        if not (seeing := stops > starts).any():
            continue
        span = slice(int(starts[seeing].min()), int(stops[seeing].max()))
        scores = _scores(q[rows].float(), weights[rows].float(), keys[span], tile)
        # Every query of the strip sees the keys between these two edges.
        for first, last in ((span.start, min(starts.max(), span.stop)), (max(stops.min(), span.start), span.stop)):
            if first < last:
                edge = torch.arange(first, last, device=q.device)
                outside = (edge < lo[rows]) | (edge >= hi[rows])
                scores[:, first - span.start : last - span.start].masked_fill_(outside, -math.inf)
        if allow is not None:
            scores.masked_fill_(~allow(rows, span), -math.inf)
        best[rows], places = top_k(scores, k)
        chosen[rows] = torch.where(places < 0, places, places + span.start)
    return best, chosen


def _strips(lo: np.ndarray, hi: np.ndarray, size: int) -> Iterator[slice]:
    """A strip scores all keys that any of its queries sees, so it ends where a long sequence does."""
    ends = np.flatnonzero((lo[1:] >= hi[:-1]) & (hi[:-1] - lo[:-1] >= _LONG)) + 1
    for first, last in pairwise([0, *ends.tolist(), len(lo)]):
        yield from (slice(start, min(start + size, last)) for start in range(first, last, size))


def _scores(q: Tensor, weights: Tensor, keys: Tensor, tile: int) -> Tensor:
    """The products go to `out`, since a selective checkpoint would keep every ordinary one until the backward pass."""
    flat, weights, parts = q.flatten(0, 1), weights[:, None], []
    for block in keys.split(max(tile // len(flat), 1)):
        by_head = torch.mm(flat, block.T, out=q.new_empty(len(flat), len(block))).relu_()
        parts.append(torch.bmm(weights, by_head.unflatten(0, q.shape[:2]), out=q.new_empty(len(q), 1, len(block))))
    return torch.cat(parts, dim=2).squeeze(1)
