"""Arithmetic on token numbers, done on the CPU and alike on every rank.

A token's number is the mask's, which counts cached tokens too. The number -1 stands for no token.
"""

from __future__ import annotations

import numpy as np
from spcore_glm_dsa.fetching import token_numbers

from spcore import Forward, Runs, Shard


class RealTokens:
    """Compression groups count the real tokens of a document, so padding moves their edges.

    Attributes:
        is_real: For each token, false at padding.
        document_starts: For each token, the first token of its document.
        counts: For each token, the real tokens of its document up to and including it.
        position_offsets: For each token, what the rotary positions of its document start from.
    """

    def __init__(self, forward: Forward, is_real: np.ndarray) -> None:
        lengths = forward.documents
        self.is_real = is_real
        self.document_starts = np.repeat(lengths.cumsum() - lengths, lengths)
        self._real_before = np.append(0, is_real.cumsum())
        self._numbers = np.append(np.flatnonzero(is_real), -1)
        self.counts = self._real_before[1:] - self._real_before[self.document_starts]

        # Entries are rotated by their count. Where the queries' positions run on into a document, so must theirs.
        restarts = (self.counts == 1) & self._position_restarts(forward)
        row_starts = self.document_starts - self.document_starts % forward.shape[1]
        origins = np.maximum.accumulate(np.where(restarts, self.document_starts, row_starts))
        self.position_offsets = self._real_before[self.document_starts] - self._real_before[origins]

    def latest(self, tokens: np.ndarray, width: int) -> np.ndarray:
        """For each of `tokens`, the last real tokens of its document up to and including it: `[tokens, width]`."""
        steps_back = np.arange(width, 0, -1)
        exists = steps_back <= self.counts[tokens, None]
        return self._numbers[np.where(exists, self._real_before[tokens + 1, None] - steps_back, -1)]

    def _position_restarts(self, forward: Forward) -> np.ndarray:
        """Whether the positions start afresh. It holds only for the first real token of each document."""
        positions = forward.arguments.get("position_ids")
        if positions is None:  # the model then counts through each batch row
            return np.zeros_like(self.is_real)
        if forward.past or forward.arguments.get("cu_seq_lens_q") is None:  # then only a restart marks a document
            return np.ones_like(self.is_real)
        real = self._numbers[:-1]
        restarts = np.zeros_like(self.is_real)
        restarts[real[1:]] = np.diff(positions.expand(forward.shape).cpu().numpy().ravel()[real]) <= 0
        return restarts


def tokens_of(shard: Shard, rank: int) -> np.ndarray:
    """The tokens that a rank of the layout runs. A dummy row is left out."""
    return with_cached(shard.forward, token_numbers(shard.layout.runs[rank]))


def with_cached(forward: Forward, new: np.ndarray) -> np.ndarray:
    """Token numbers, from the layout's numbers, which count only new tokens."""
    row = new // (forward.shape[1] - forward.past)
    return new + (row + 1) * forward.past


def without_cached(forward: Forward, tokens: np.ndarray) -> np.ndarray:
    """The inverse of `with_cached`."""
    row = tokens // forward.shape[1]
    return tokens - (row + 1) * forward.past


def row_ends(forward: Forward, length: int) -> np.ndarray:
    """The last of the first `length` tokens of each batch row."""
    batch_size, row_length = forward.shape
    return np.arange(batch_size) * row_length + length - 1


def union(lo: np.ndarray, hi: np.ndarray) -> Runs:
    """The union of the ranges `lo[i] .. hi[i]`. Both ends must ascend, apart from those of empty ranges."""
    lo, hi = lo[lo < hi], hi[lo < hi]
    if not len(lo):
        return ()
    before_gaps = np.flatnonzero(lo[1:] > hi[:-1])
    starts = lo[np.append(0, before_gaps + 1)]
    stops = hi[np.append(before_gaps, -1)]
    return tuple(zip(starts.tolist(), stops.tolist(), strict=True))


def local_ranges(lo: np.ndarray, hi: np.ndarray, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A rank's queries' ranges, as rows of a tensor that holds the keys `held`. A dummy query sees nothing."""
    if not len(lo):
        return np.zeros(1, dtype=np.int64), np.zeros(1, dtype=np.int64)
    return np.searchsorted(held, lo), np.searchsorted(held, hi)
