"""Scores the keys of each query's own pool, and no others, so that the work does not grow with the context."""

from __future__ import annotations

import math

import numpy as np
import torch
from spcore_glm_dsa.selection import top_k
from torch import Tensor

from spcore_block_sparse.holding import column

# Gathered elements in a strip of queries: on a CPU they should stay in cache, and elsewhere few launches matter more.
_ELEMENTS_ON_CPU, _ELEMENTS_ON_DEVICE = 1 << 19, 1 << 27


def best_in_pools(
    q: Tensor, keys: Tensor, groups: Tensor, pools: Tensor, ranges: tuple[np.ndarray, np.ndarray], k: int
) -> tuple[Tensor, Tensor]:
    """Each query's best `k` scores and rows of `keys`, by the sum over heads of `relu(q . key)`. The row -1 is none.

    Args:
        q: `[n, H, D]`.
        keys: `[m, D]`.
        groups: `[groups, width]`, the rows of each group's keys, or -1.
        pools: `[n, pool]`, each query's groups.
        ranges: Query `i` takes only the rows `ranges[0][i] .. ranges[1][i]`.
        k: How many to choose.
    """
    lo, hi = (column(ends, q.device) for ends in ranges)
    pools = pools.sort(dim=1).values  # so that ties go to the earliest key
    slots = pools.shape[1] * groups.shape[1]
    most_elements = _ELEMENTS_ON_CPU if q.is_cpu else _ELEMENTS_ON_DEVICE
    queries_at_once = max(most_elements // (slots * keys.shape[1]), 1)

    best = q.new_empty(len(q), k, dtype=torch.float32)
    chosen = groups.new_empty(len(q), k)
    for start in range(0, len(q), queries_at_once):
        strip = slice(start, start + queries_at_once)
        rows = groups[pools[strip]].flatten(1)
        gathered = keys.index_select(0, rows.flatten().clamp_min(0)).float().unflatten(0, rows.shape)
        # The product goes to `out`, since a selective checkpoint would keep an ordinary one until the backward pass.
        by_head = torch.bmm(q[strip].float(), gathered.mT, out=best.new_empty(len(rows), q.shape[1], slots))
        scores = by_head.relu_().sum(1).masked_fill_((rows < lo[strip]) | (rows >= hi[strip]), -math.inf)
        best[strip], places = top_k(scores, k)
        chosen[strip] = rows.gather(1, places.clamp_min(0)).masked_fill_(places < 0, -1)
    return best, chosen
