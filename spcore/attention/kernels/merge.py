"""Joins a kernel's pieces, rounding as a float32 sum would, with as little memory traffic as that allows.

A lone piece that covers every row is kept as it is. Two pieces of a row meet in float32 inside one op, which rounds
once. Only a third one moves the whole result to float32.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from spcore.distributed import runs
from spcore.distributed.runs import Rows

_MANY_PIECES = 3  # from so many pieces in one row, the result is kept in float32


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to accumulate: float32, or float64 for float64."""
    return torch.promote_types(dtype, torch.float32)


class Softmax:
    """Attention outputs over separate keys, merged by their log-sum-exp. It may overwrite the pieces that it gets."""

    def __init__(self, q: Tensor, value_size: int) -> None:
        self._q = q
        self._value_size = value_size
        self._state: tuple[Tensor, Tensor] | None = None
        self._counter = _PieceCounter(q.shape[0])

    def add(self, rows: Rows, out: Tensor, lse: Tensor) -> None:
        """Merge in `out [n, heads, value_size]` and `lse [n, heads]`, which belong to these `n` rows of `q`."""
        pieces = self._counter.add(rows)
        if self._state is None:
            if _covers(rows, self._counter.total):
                self._state = out, lse
                return
            self._state = self._nothing_seen(out.dtype)
        total, total_lse = self._state
        total = _widened(total, out, pieces)
        self._state = total, total_lse
        if pieces == 1:
            runs.put_rows(total, rows, out)
            runs.put_rows(total_lse, rows, lse)
            return

        merged_lse = torch.logaddexp(total_lse[rows], lse)
        weight = (lse - merged_lse).exp_().nan_to_num_(0.0).unsqueeze(-1)  # NaN where neither side has a key
        total_lse[rows] = merged_lse
        earlier = total[rows]
        if earlier.dtype == weight.dtype:
            earlier.lerp_(out.to(weight.dtype), weight)
        else:  # computed in the weight's float32, and rounded once on the way out
            torch.addcmul(earlier * (1 - weight), out, weight, out=earlier)
        if not isinstance(rows, slice):  # then `earlier` is a copy, not a view
            total[rows] = earlier

    def result(self) -> tuple[Tensor, Tensor]:
        """`out [tokens, heads, value_size]` and `lse [tokens, heads]`: 0 and -inf for a query that saw nothing."""
        return self._nothing_seen(self._q.dtype) if self._state is None else self._state

    def _nothing_seen(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        q = self._q
        tokens, heads = q.shape[:2]
        out = q.new_zeros(tokens, heads, self._value_size, dtype=dtype)
        lse = q.new_full((tokens, heads), -math.inf, dtype=wide(q.dtype))
        return out, lse


class Sum:
    """The gradient of `like`, summed from pieces. It may overwrite the pieces that it gets."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._total: Tensor | None = None
        self._counter = _PieceCounter(like.shape[0])

    def add(self, rows: Rows, values: Tensor) -> None:
        pieces = self._counter.add(rows)
        if self._total is None:
            if _covers(rows, self._counter.total):
                self._total = values
                return
            self._total = values.new_zeros(self._like.shape)
        self._total = _widened(self._total, values, pieces)
        if pieces == 1:
            runs.put_rows(self._total, rows, values)
        else:
            runs.add_rows(self._total, rows, values)

    def result(self) -> Tensor:
        """The sum, with the shape and dtype of `like`."""
        if self._total is None:
            return self._like.new_zeros(self._like.shape)
        return self._total.to(self._like.dtype)


def fold_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Count each head's sink once, after all keys. The kernels' backward pass is exact for the result."""
    lse_with_sinks = torch.logaddexp(lse, sinks.to(lse.dtype))
    share_of_keys = (lse - lse_with_sinks).exp().nan_to_num_(0.0)
    return out * share_of_keys.unsqueeze(-1), lse_with_sinks


def finish(out: Tensor, lse: Tensor, sinks: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The merged results, as the model and the kernel's backward pass take them."""
    if sinks is not None:
        out, lse = fold_sinks(out, lse, sinks)
    # A query that saw nothing gets a finite value, so that the backward pass computes exp(-inf - 0) for it.
    return out.to(dtype).contiguous(), lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=0.0).contiguous()


def sinks_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """`[heads]`, from the results of `fold_sinks`. A sink acts as a key whose value is zero."""
    grad_dot_out = (grad.to(lse.dtype) * out.to(lse.dtype)).sum(-1)
    sink_weights = (sinks.to(lse.dtype) - lse).exp()
    return -(sink_weights * grad_dot_out).sum(0)


class _PieceCounter:
    """Counts how many pieces each of `total` rows has had, without reading an index back from the device."""

    def __init__(self, total: int) -> None:
        self.total = total
        # A row's count is the sum of these two. The array is made only once a piece leaves some rows out.
        self._in_every_row = 0
        self._by_row: np.ndarray | None = None

    def add(self, rows: Rows) -> int:
        """Count a piece. Returns the most pieces that any of its rows now has, or `_MANY_PIECES` if that is unknown."""
        if self._by_row is None and _covers(rows, self.total):
            self._in_every_row += 1
            return self._in_every_row
        spans = runs.from_rows(rows, self.total)
        if spans is None:  # it could be any rows, any number of times
            self._in_every_row = _MANY_PIECES
        if spans is None or self._in_every_row >= _MANY_PIECES:
            return _MANY_PIECES
        if self._by_row is None:
            self._by_row = np.zeros(self.total, dtype=np.int32)
        for start, stop in spans:
            self._by_row[start:stop] += 1
        most = 0
        for start, stop in spans:
            most = max(most, int(self._by_row[start:stop].max(initial=0)))
        return self._in_every_row + most


def _covers(rows: Rows, total: int) -> bool:
    return isinstance(rows, slice) and rows.indices(total) == (0, total, 1)


def _widened(total: Tensor, piece: Tensor, pieces: int) -> Tensor:
    """`total`, in a wider dtype if it is to take a wider piece, or more than two."""
    dtype = torch.promote_types(total.dtype, piece.dtype)
    return total.to(wide(dtype) if pieces >= _MANY_PIECES else dtype)
