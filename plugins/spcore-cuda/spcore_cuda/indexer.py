"""The indexer of sparse attention: Triton scores a strip of queries, and torch's top-k finds the threshold."""

from __future__ import annotations

import math

import numpy as np
import torch
import triton
from torch import Tensor

from spcore import AttentionConfig
from spcore_cuda import indexer_triton
from spcore_cuda.sparse import block_size

# A strip's float32 scores take at most 512 MiB, however long the sequence is.
STRIP_SCORES, STRIP_QUERIES = 1 << 27, 8192
BLOCK_QUERIES, BLOCK_KEYS, BLOCK_COLUMNS = 64, 64, 1024
_MAX_KEY_BYTES = 256


class TritonIndexer:
    """The answer to `spcore_kernel` for an indexer. `Shard.top_keys` describes the arguments."""

    name = "triton-indexer"

    @staticmethod
    def fits(config: AttentionConfig) -> bool:
        return block_size(config.head_size) * config.dtype.itemsize <= _MAX_KEY_BYTES

    def top_keys(
        self,
        q: Tensor,
        weights: Tensor,
        keys: Tensor,
        ranges: tuple[np.ndarray, np.ndarray],
        top_k: int,
        needs_scores: bool,
    ) -> tuple[Tensor, Tensor]:
        ends = np.stack(ranges, axis=1).astype(np.int32)  # [queries, 2]
        ends[ends[:, 0] >= ends[:, 1]] = 0  # the programs know an empty range as (0, 0)
        on_device = torch.from_numpy(ends).to(q.device, non_blocking=True)
        rows = q.new_empty(len(q), top_k, dtype=torch.int32)
        best = q.new_empty(len(q), top_k, dtype=torch.float32)
        step = min(max(STRIP_SCORES // _width(ends, top_k), 1), STRIP_QUERIES)
        with torch.cuda.device_of(q):
            for start in range(0, len(q), step):
                strip = slice(start, start + step)
                scores = _scores(q[strip], weights[strip], keys, ends[strip], on_device[strip], top_k)
                _choose(scores, on_device[strip], rows[strip], best[strip])
                del scores  # before the next strip's are made
        return rows, best


def _width(ends: np.ndarray, top_k: int) -> int:
    """The columns that these queries' scores take: the longest range, and enough for a top-k."""
    return max(int(np.diff(ends).max()), top_k)


def _scores(q: Tensor, weights: Tensor, keys: Tensor, ends: np.ndarray, on_device: Tensor, top_k: int) -> Tensor:
    """`[queries, width]`: each query's scores from the start of its range, then minus infinity."""
    queries, heads, size = q.shape
    width = _width(ends, top_k)
    scores = q.new_full((queries, width), -math.inf, dtype=torch.float32)
    nonempty = ends[ends[:, 1] > 0]
    if not len(nonempty):
        return scores
    first_key, last_key = int(nonempty.min()), int(nonempty.max())
    grid = triton.cdiv(last_key - first_key, BLOCK_KEYS), triton.cdiv(queries, BLOCK_QUERIES)
    indexer_triton.score[grid](
        *(q, weights, keys, on_device, scores),
        *(q.stride(0), q.stride(1), weights.stride(0), keys.stride(0), queries, first_key, last_key, width),
        HEADS=heads,
        SIZE=size,
        BLOCK_SIZE=block_size(size),
        BLOCK_QUERIES=BLOCK_QUERIES,
        BLOCK_KEYS=BLOCK_KEYS,
        num_warps=4,
        num_stages=3,
    )
    return scores


def _choose(scores: Tensor, ranges: Tensor, rows: Tensor, best: Tensor) -> None:
    """Fill `rows` and `best`. torch's own indices would break ties in no fixed way."""
    queries, width = scores.shape
    top_k = rows.shape[1]
    thresholds = scores.topk(top_k, sorted=False).values.amin(1)
    indexer_triton.collect[(queries,)](scores, thresholds, ranges, rows, best, width, top_k, BLOCK=BLOCK_COLUMNS)
