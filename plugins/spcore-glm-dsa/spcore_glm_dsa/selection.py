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

# A strip is some consecutive queries, which are scored together, tile by tile. On a CPU a tile should stay in cache.
_STRIP_QUERIES_ON_CPU, _TILE_SCORES_ON_CPU = 32, 1 << 18
_STRIP_QUERIES_ON_DEVICE, _TILE_SCORES_ON_DEVICE = 512, 1 << 26
_STRIP_SCORES = 1 << 26  # at most, once the heads are summed
_LONG_SEQUENCE = 512  # keys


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
    if allow is None:
        found = shard.top_keys(q, weights, keys, ranges, k, needs_scores=needs_scores)
        if found is not None:
            return found
    scores, rows = select(q, weights, keys, ranges, k, allow)
    return rows, scores


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` highest of each row of `[n, m]`, in no order, and their places. Of equal scores, the earliest win.

    Minus infinity is never chosen: slots that are left over have the place -1.
    """
    if type(scores) is Tensor and scores.is_cpu and scores.shape[1] > k:
        places = _partition(scores.numpy(), k)
        if places is not None:
            return scores.gather(1, places), places

    values, places = scores.topk(min(k, scores.shape[1]), dim=1, sorted=False)
    # Of the scores that equal the lowest chosen one, torch picks any. Give its i-th pick the i-th such place.
    lowest = values.amin(1, keepdim=True)
    is_tied = values == lowest
    ties_so_far = (scores == lowest).cumsum(1, dtype=torch.int32)
    earliest = torch.searchsorted(ties_so_far, is_tied.cumsum(1, dtype=torch.int32))
    places = torch.where(is_tied, earliest, places).masked_fill_(values == -math.inf, -1)
    padding = (0, k - values.shape[1])
    return F.pad(values, padding, value=-math.inf), F.pad(places, padding, value=-1)


def _partition(scores: np.ndarray, k: int) -> Tensor | None:
    """The places of each row's `k` highest, six times as fast as `topk`. None if a tie straddles the threshold."""
    queries, width = scores.shape
    threshold = np.partition(scores, -k, axis=1)[:, -k, None]
    found = np.flatnonzero(scores >= threshold)
    has_k_in_each_row = np.array_equal(found // width, np.arange(queries).repeat(k))
    return torch.from_numpy(found % width).view(-1, k) if has_k_in_each_row else None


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
    lo, hi = ranges
    if q.is_cpu:
        strip_queries, tile_scores = _STRIP_QUERIES_ON_CPU, _TILE_SCORES_ON_CPU
    else:
        strip_queries, tile_scores = _STRIP_QUERIES_ON_DEVICE, _TILE_SCORES_ON_DEVICE
    widest = int((hi - lo).max(initial=1))
    strip_queries = min(strip_queries, max(_STRIP_SCORES // widest, 1))

    device_lo, device_hi = (torch.from_numpy(ends).to(q.device, non_blocking=True)[:, None] for ends in ranges)
    best = q.new_full((len(q), k), -math.inf, dtype=torch.float32)
    chosen = q.new_full((len(q), k), -1, dtype=torch.int32)
    keys = keys.float()
    for strip in _strips(lo, hi, strip_queries):
        starts, stops = lo[strip], hi[strip]
        has_keys = stops > starts
        if not has_keys.any():
            continue
        span = slice(int(starts[has_keys].min()), int(stops[has_keys].max()))  # the keys that any of them sees
        scores = _scores(q[strip].float(), weights[strip].float(), keys[span], tile_scores)

        # Only the two margins of the span need a mask: every query of the strip sees the keys between them.
        left_margin = (span.start, min(starts.max(), span.stop))
        right_margin = (max(stops.min(), span.start), span.stop)
        for first, stop in (left_margin, right_margin):
            if first < stop:
                margin = torch.arange(first, stop, device=q.device)
                is_outside = (margin < device_lo[strip]) | (margin >= device_hi[strip])
                scores[:, first - span.start : stop - span.start].masked_fill_(is_outside, -math.inf)
        if allow is not None:
            scores.masked_fill_(~allow(strip, span), -math.inf)

        best[strip], places = top_k(scores, k)
        chosen[strip] = torch.where(places < 0, places, places + span.start)
    return best, chosen


def _strips(lo: np.ndarray, hi: np.ndarray, size: int) -> Iterator[slice]:
    """At most `size` queries each. A strip scores all keys that any of them sees, so it ends with a long sequence."""
    next_starts_afresh = lo[1:] >= hi[:-1]
    is_long = hi[:-1] - lo[:-1] >= _LONG_SEQUENCE
    breaks = np.flatnonzero(next_starts_afresh & is_long) + 1
    for first, stop in pairwise([0, *breaks.tolist(), len(lo)]):
        for start in range(first, stop, size):
            yield slice(start, min(start + size, stop))


def _scores(q: Tensor, weights: Tensor, keys: Tensor, tile_scores: int) -> Tensor:
    """`q [n, H, D]`, `weights [n, H]` and `keys [m, D]` -> `[n, m]`, in tiles of so many per-head scores."""
    queries, heads, _ = q.shape
    flat_q = q.flatten(0, 1)
    weights = weights[:, None]
    parts = []
    for block in keys.split(max(tile_scores // len(flat_q), 1)):
        # The products go to `out`, since a selective checkpoint would keep every ordinary one until the backward pass.
        by_head = torch.mm(flat_q, block.T, out=q.new_empty(len(flat_q), len(block))).relu_()
        summed = torch.bmm(weights, by_head.unflatten(0, (queries, heads)), out=q.new_empty(queries, 1, len(block)))
        parts.append(summed)
    return torch.cat(parts, dim=2).squeeze(1)
