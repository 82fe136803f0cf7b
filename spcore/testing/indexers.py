"""Checks an indexer's kernel against dense float64 scores."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.indexer import Indexer, Ranges
from spcore.attention.tiles import Tile


def check_indexer(
    indexer: Indexer, config: AttentionConfig, device: torch.device, tiles: Sequence[Tile], tolerance: float
) -> bool:
    """Raise `AssertionError` unless it picks the best keys, up to rounding. False if it answers no call."""
    top_k = config.top_k
    assert top_k is not None
    starts, stops = _key_ranges(tiles)
    key_count = int(stops.max())
    inputs = _random_inputs(config, len(starts), key_count)
    exact = _dense_scores(*inputs)
    allowed_error = tolerance * max(float(exact.abs().max()), 1.0)

    key_ids = torch.arange(key_count, device="cpu")
    visible = (torch.from_numpy(starts)[:, None] <= key_ids) & (key_ids < torch.from_numpy(stops)[:, None])
    exact = exact.masked_fill(~visible, -math.inf)
    # The added columns let `top_k` exceed the number of keys, and the last one is the score of -1, which is "no key".
    exact = F.pad(exact, (0, top_k), value=-math.inf)
    best_scores = exact.topk(top_k).values

    answered = False
    for needs_scores in (False, True):
        given = [tensor.to(device, copy=True) for tensor in inputs]
        q, weights, keys = given
        answer = indexer.top_keys(q, weights, keys, (starts.copy(), stops.copy()), top_k, needs_scores)
        if answer is None:
            continue
        answered = True
        selected, scores = answer
        selected = selected.cpu()
        _check_key_ids(selected, best_scores.shape, key_count)

        # Ties may be broken either way, so compare the selected keys' scores, and not the keys.
        selected_scores = exact.gather(1, selected.long() % exact.shape[1])
        _expect_in_each_row(selected_scores.isfinite() | (selected < 0), "holds a key outside its range")
        ranked = selected_scores.sort(descending=True).values
        _expect_in_each_row(ranked.isclose(best_scores, rtol=0, atol=allowed_error), "lacks one of its best keys")
        if needs_scores:
            _check_scores(scores, selected_scores, allowed_error)
        for after, before in zip(given, inputs, strict=True):
            if not torch.equal(after.cpu(), before):
                raise AssertionError("The indexer changed its inputs.")
    return answered


def _key_ranges(tiles: Sequence[Tile]) -> Ranges:
    """From each query's first key in any tile to its last one. A query in no tile gets a reversed range."""
    query_count = max(tile.q_stop for tile in tiles)
    key_count = max(tile.k_stop for tile in tiles)
    visible = np.zeros((query_count, key_count), dtype=bool)
    for tile in tiles:
        visible[tile.queries, tile.keys] |= tile.visible(torch.device("cpu")).numpy()
    key_ids = np.arange(key_count)
    starts = np.where(visible, key_ids, key_count).min(axis=1)
    stops = np.where(visible, key_ids + 1, 0).max(axis=1)
    return starts, stops


def _random_inputs(config: AttentionConfig, query_count: int, key_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Queries `[Q, H, D]`, the heads' weights `[Q, H]` and keys `[K, D]`, on the CPU."""
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(query_count, config.heads, config.head_size, generator=generator, device="cpu")
    keys = torch.randn(key_count, config.head_size, generator=generator, device="cpu")
    weights = torch.randn(query_count, config.heads, generator=generator, dtype=torch.float32, device="cpu")
    return q.to(config.dtype), weights, keys.to(config.dtype)


def _dense_scores(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """`[Q, K]` in float64."""
    by_head = (q.double() @ keys.double().T).relu()
    return torch.einsum("qh,qhk->qk", weights.double(), by_head)


def _check_key_ids(selected: Tensor, shape: torch.Size, key_count: int) -> None:
    """`selected [Q, top_k]` must hold distinct keys, and -1 in the places that it leaves empty."""
    if selected.shape != shape or selected.dtype != torch.int32:
        raise AssertionError(f"Expected int32 rows {list(shape)}, not {selected.dtype} {list(selected.shape)}.")
    _expect_in_each_row((selected >= -1) & (selected < key_count), "holds a key that does not exist")
    ordered = selected.sort().values
    previous, current = ordered[:, :-1], ordered[:, 1:]
    _expect_in_each_row((current != previous) | (current < 0), "holds a key twice")


def _check_scores(scores: Tensor | None, expected: Tensor, allowed_error: float) -> None:
    if scores is None or scores.shape != expected.shape or scores.dtype != torch.float32:
        raise AssertionError(f"Expected float32 scores {list(expected.shape)}, since `needs_scores` is set.")
    _expect_in_each_row(scores.cpu().double().isclose(expected, rtol=0, atol=allowed_error), "has a wrong score")


def _expect_in_each_row(correct: Tensor, problem: str) -> None:
    wrong_rows = (~correct).any(dim=1).nonzero()
    if len(wrong_rows):
        raise AssertionError(f"The selection in row {int(wrong_rows[0])} {problem}.")
