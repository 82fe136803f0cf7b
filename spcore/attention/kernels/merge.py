"""Joins a kernel's pieces, rounding as a float32 sum would, with as little traffic as that allows.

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

_MANY = 3


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _covers(rows: Rows, total: int) -> bool:
    return isinstance(rows, slice) and rows.indices(total) == (0, total, 1)


class _Tally:
    """Counts on the host how many pieces each row has had."""

    def __init__(self, total: int) -> None:
        self.total, self._everywhere = total, 0
        self._counts: np.ndarray | None = None

    def add(self, rows: Rows) -> int:
        """Count a piece. Returns the most pieces that any of its rows now has."""
        if self._counts is None and _covers(rows, self.total):
            self._everywhere += 1
            return self._everywhere
        spans = runs.from_rows(rows, self.total)
        if spans is None:
            self._everywhere = _MANY
        if spans is None or self._everywhere >= _MANY:
            return _MANY
        if self._counts is None:
            self._counts = np.zeros(self.total, dtype=np.int32)
        for start, stop in spans:
            self._counts[start:stop] += 1
        most = max((int(self._counts[start:stop].max(initial=0)) for start, stop in spans), default=0)
        return self._everywhere + most


def _for_piece(total: Tensor, piece: Tensor, pieces: int) -> Tensor:
    """`total`, widened if it is to take a wider piece, or more than two."""
    dtype = torch.promote_types(total.dtype, piece.dtype)
    return total.to(wide(dtype) if pieces >= _MANY else dtype)


class Softmax:
    """Attention outputs over separate keys, merged by their log-sum-exp."""

    def __init__(self, q: Tensor, value_size: int) -> None:
        self._q, self._value_size = q, value_size
        self._state: tuple[Tensor, Tensor] | None = None
        self._tally = _Tally(q.shape[0])

    def add(self, rows: Rows, out: Tensor, lse: Tensor) -> None:
        pieces = self._tally.add(rows)
        if self._state is None and _covers(rows, self._tally.total):
            self._state = out, lse
            return
        total, total_lse = self._state or self._nothing(out.dtype)
        total = _for_piece(total, out, pieces)
        self._state = total, total_lse
        if pieces == 1:
            runs.put_rows(total, rows, out)
            runs.put_rows(total_lse, rows, lse)
            return
        merged = torch.logaddexp(total_lse[rows], lse)
        weight = (lse - merged).exp_().nan_to_num_(0.0).unsqueeze(-1)  # NaN where neither side has a key
        total_lse[rows] = merged
        earlier = total[rows]
        if earlier.dtype == weight.dtype:
            earlier.lerp_(out.to(weight.dtype), weight)
        else:
            torch.addcmul(earlier * (1 - weight), out, weight, out=earlier)
        if not isinstance(rows, slice):
            total[rows] = earlier

    def result(self) -> tuple[Tensor, Tensor]:
        """`out [T, H, Dv]` and `lse [T, H]`; zeros and minus infinity for a query that saw nothing."""
        return self._state or self._nothing(self._q.dtype)

    def _nothing(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        q, shape = self._q, self._q.shape[:2]
        return q.new_zeros(*shape, self._value_size, dtype=dtype), q.new_full(shape, -math.inf, dtype=wide(q.dtype))


class Sum:
    """The gradient of `like`, summed from pieces."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._total: Tensor | None = None
        self._tally = _Tally(like.shape[0])

    def add(self, rows: Rows, values: Tensor) -> None:
        pieces = self._tally.add(rows)
        if self._total is None and _covers(rows, self._tally.total):
            self._total = values
            return
        total = values.new_zeros(self._like.shape) if self._total is None else self._total
        self._total = _for_piece(total, values, pieces)
        write = runs.put_rows if pieces == 1 else runs.add_rows
        write(self._total, rows, values)

    def result(self) -> Tensor:
        return self._like.new_zeros(self._like.shape) if self._total is None else self._total.to(self._like.dtype)


def fold_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Count each head's sink once, after all keys. The kernels' backward pass is exact for the result."""
    total = torch.logaddexp(lse, sinks.to(lse.dtype))
    return out * (lse - total).exp().nan_to_num_(0.0).unsqueeze(-1), total


def sinks_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    along = (grad.to(lse.dtype) * out.to(lse.dtype)).sum(-1)
    return -((sinks.to(lse.dtype) - lse).exp() * along).sum(0)
