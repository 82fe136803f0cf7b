"""Joins a kernel's pieces in at least float32. A lone piece that covers every row is kept as it is."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from spcore.distributed.runs import Rows, add_rows


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _covers(rows: Rows, total: int) -> bool:
    return isinstance(rows, slice) and rows.indices(total) == (0, total, 1)


class Softmax:
    """Attention outputs over separate keys, merged by their log-sum-exp."""

    def __init__(self, q: Tensor, value_size: int) -> None:
        self._q, self._value_size = q, value_size
        self._state: tuple[Tensor, Tensor] | None = None
        self._written: np.ndarray | None = None  # None while the state, if any, covers every row

    def add(self, rows: Rows, out: Tensor, lse: Tensor) -> None:
        if self._state is None:
            if _covers(rows, self._q.shape[0]):
                self._state = out, lse
                return
            self._written = np.zeros(len(self._q), dtype=bool)
        fresh = False
        if self._written is not None:
            fresh = isinstance(rows, slice) and not self._written[rows].any()
            self._written[rows if isinstance(rows, slice) else slice(None)] = True
        total, total_lse = self._state = tuple(t.to(wide(self._q.dtype)) for t in self.result())  # type: ignore[assignment]
        if fresh:
            total[rows], total_lse[rows] = out, lse
            return
        merged = torch.logaddexp(total_lse[rows], lse)
        weight = (lse - merged).exp_().nan_to_num_(0.0).unsqueeze(-1)  # NaN where neither side has a key
        total_lse[rows] = merged
        if isinstance(rows, slice):
            total[rows].lerp_(out.to(total.dtype), weight)
        else:
            total[rows] = total[rows].lerp_(out.to(total.dtype), weight)

    def result(self) -> tuple[Tensor, Tensor]:
        """`out [T, H, Dv]` and `lse [T, H]`; zeros and minus infinity for a query that saw nothing."""
        if self._state is not None:
            return self._state
        shape, dtype = self._q.shape[:2], wide(self._q.dtype)
        return self._q.new_zeros(*shape, self._value_size, dtype=dtype), self._q.new_full(shape, -math.inf, dtype=dtype)


class Sum:
    """The gradient of `like`, summed from pieces."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._total: Tensor | None = None

    def add(self, rows: Rows, values: Tensor) -> None:
        if self._total is None and _covers(rows, len(self._like)):
            self._total = values
            return
        dtype = wide(self._like.dtype)
        self._total = (
            self._like.new_zeros(self._like.shape, dtype=dtype) if self._total is None else self._total.to(dtype)
        )
        add_rows(self._total, rows, values)

    def result(self) -> Tensor:
        return self._like.new_zeros(self._like.shape) if self._total is None else self._total.to(self._like.dtype)


def fold_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Count each head's sink once, after all keys. The kernels' backward pass is exact for the result."""
    total = torch.logaddexp(lse, sinks.to(lse.dtype))
    return out * (lse - total).exp().nan_to_num_(0.0).unsqueeze(-1), total


def sinks_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    along = (grad.to(lse.dtype) * out.to(lse.dtype)).sum(-1)
    return -((sinks.to(lse.dtype) - lse).exp() * along).sum(0)
