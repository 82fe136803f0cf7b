"""Checks an indexer's kernel against dense float64 scores."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.indexer import Indexer, Ranges
from spcore.attention.tiles import Tile


def check_indexer(
    indexer: Indexer, config: AttentionConfig, device: torch.device, tiles: Sequence[Tile], tolerance: float
) -> bool:
    """Raise `AssertionError` unless it picks the best keys, up to rounding. False if it answers no call."""
    assert config.top_k is not None
    lo, hi = _ranges(tiles)
    key = torch.arange(int(hi.max()), device="cpu")
    visible = (torch.from_numpy(lo)[:, None] <= key) & (key < torch.from_numpy(hi)[:, None])
    random = torch.Generator().manual_seed(0)
    q = torch.randn(len(lo), config.heads, config.head_size, generator=random, device="cpu").to(config.dtype)
    keys = torch.randn(len(key), config.head_size, generator=random, device="cpu").to(config.dtype)
    weights = torch.randn(len(lo), config.heads, generator=random, dtype=torch.float32, device="cpu")
    exact = torch.einsum("qh,qhk->qk", weights.double(), (q.double() @ keys.double().T).relu())
    limit = tolerance * max(float(exact.abs().max()), 1.0)
    # Minus infinity in the last column serves the row -1, and in the others a `top_k` beyond the number of keys.
    exact = torch.nn.functional.pad(exact.masked_fill(~visible, -math.inf), (0, config.top_k), value=-math.inf)
    best = exact.topk(config.top_k).values

    answered = False
    for needs_scores in (False, True):
        inputs = [tensor.to(device, copy=True) for tensor in (q, weights, keys)]
        answer = indexer.top_keys(inputs[0], inputs[1], inputs[2], (lo.copy(), hi.copy()), config.top_k, needs_scores)
        if answer is None:
            continue
        answered = True
        rows, scores = answer[0].cpu(), answer[1]
        if rows.shape != best.shape or rows.dtype != torch.int32:
            raise AssertionError(f"Expected int32 rows {list(best.shape)}, not {rows.dtype} {list(rows.shape)}.")
        _expect_in_each_row((rows >= -1) & (rows < len(key)), "holds a key that does not exist")
        ordered = rows.sort().values
        _expect_in_each_row((ordered[:, 1:] != ordered[:, :-1]) | (ordered[:, 1:] < 0), "holds a key twice")
        chosen = exact.gather(1, rows.long() % exact.shape[1])
        _expect_in_each_row(chosen.isfinite() | (rows < 0), "holds a key outside its range")
        _expect_in_each_row(chosen.sort(descending=True).values.isclose(best, 0, limit), "lacks one of its best keys")
        if needs_scores:
            if scores is None or scores.shape != best.shape or scores.dtype != torch.float32:
                raise AssertionError(f"Expected float32 scores {list(best.shape)}, since `needs_scores` is set.")
            _expect_in_each_row(scores.cpu().double().isclose(chosen, 0, limit), "has a wrong score")
        if not all(torch.equal(after.cpu(), before) for after, before in zip(inputs, (q, weights, keys), strict=True)):
            raise AssertionError("The indexer changed its inputs.")
    return answered


def _ranges(tiles: Sequence[Tile]) -> Ranges:
    """From each query's first key in any tile to its last one. A query in no tile gets a reversed range."""
    queries, keys = max(tile.q_stop for tile in tiles), max(tile.k_stop for tile in tiles)
    visible = np.zeros((queries, keys), dtype=bool)
    for tile in tiles:
        visible[tile.queries, tile.keys] |= tile.visible(torch.device("cpu")).numpy()
    key = np.arange(keys)
    return np.where(visible, key, keys).min(1), np.where(visible, key + 1, 0).max(1)


def _expect_in_each_row(right: torch.Tensor, problem: str) -> None:
    if not right.all():
        raise AssertionError(f"The selection in row {int((~right).any(1).nonzero()[0])} {problem}.")
