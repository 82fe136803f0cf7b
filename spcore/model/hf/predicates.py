"""Reads the predicate that transformers hands to a mask function, and turns it into key ranges.

The predicate is a tree of closures. Its known parts give exact ranges in linear time. If any part is unknown, or is
not a range, the known parts only bound the ranges, and the predicate itself is evaluated tile by tile.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import masking_utils

from spcore.attention.mask import Mask, Pointwise

Predicate = Callable[..., Tensor]
_FACTORIES = (
    "and_masks",
    "or_masks",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
    "chunked_overlay",
    "blockwise_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
)


class _Ranges(NamedTuple):
    """Key positions within a row, as arrays that broadcast to `[rows, length]`. Inexact ranges are too wide."""

    lo: Any
    hi: Any
    exact: bool = True


def mask_from_predicate(predicate: Predicate, rows: int, length: int, *, use_vmap: bool = False) -> Mask:
    """The mask over `rows * length` tokens."""
    query = np.arange(length)[None]
    lo, hi, exact = _ranges(predicate, query, length, remapped=False)
    offsets = np.arange(rows)[:, None] * length
    lo, hi = (np.broadcast_to(np.clip(edge, 0, length) + offsets, (rows, length)).ravel() for edge in (lo, hi))
    return Mask(lo, hi, None if exact else _pointwise(predicate, length, use_vmap))


@functools.cache
def _known_closures() -> dict[Any, str]:
    factories = ((name, getattr(masking_utils, name, None)) for name in _FACTORIES)
    constants = ((name, c) for name, factory in factories if factory for c in factory.__code__.co_consts)
    return {code: name for name, code in constants if inspect.iscode(code)}


def _ranges(predicate: Predicate, query: np.ndarray, length: int, remapped: bool) -> _Ranges:
    """With `remapped`, the predicate is given positions in place of indices: only distances keep their meaning."""
    unknown = _Ranges(0, length, False)
    if predicate is masking_utils.causal_mask_function:
        return _Ranges(0, query + 1)
    if predicate is masking_utils.bidirectional_mask_function:
        return _Ranges(0, length)
    kind = _known_closures().get(getattr(predicate, "__code__", None))
    if kind is None:
        return unknown
    cells = zip(predicate.__code__.co_freevars, predicate.__closure__ or (), strict=True)
    held = {name: cell.cell_contents for name, cell in cells}
    if kind in ("and_masks", "or_masks"):
        parts = [_ranges(part, query, length, remapped) for part in held["mask_functions"]]
        return functools.reduce(_both if kind == "and_masks" else _either, parts) if parts else unknown
    if kind == "sliding_window_overlay":
        return _Ranges(query - held["sliding_window"] + 1, length)
    if kind == "sliding_window_bidirectional_overlay":
        return _Ranges(query - held["sliding_window"], query + held["sliding_window"] + 1)
    if kind == "remap_positions_for_packed_sequence":  # always under a packing mask; in a document, positions step by 1
        return _ranges(held["mask_function"], query, length, remapped=True)
    # Block ids belong to tokens. Looked up by position, as 5.27 does, a document would get the first one's images.
    if remapped and kind != "blockwise_overlay":
        return unknown
    if kind == "chunked_overlay":
        lo = query - (query - held["left_padding"].cpu().numpy()[:, None]) % held["chunk_size"]
        return _Ranges(lo, lo + held["chunk_size"])
    ids = next(iter(held.values())).cpu().numpy()
    return _same_id(ids, query, kind == "blockwise_overlay") if ids.shape[1:] == (length,) else unknown


def _same_id(ids: np.ndarray, query: np.ndarray, skip_negative: bool) -> _Ranges:
    length = ids.shape[1]
    change = np.diff(ids, axis=1) != 0
    edge = np.ones((len(ids), 1), dtype=bool)
    opens, closes = np.c_[edge, change], np.c_[change, edge]
    counted = ids >= 0 if skip_negative else np.ones_like(opens)
    if any(len(np.unique(row[starts])) != starts.sum() for row, starts in zip(ids, opens & counted, strict=True)):
        return _Ranges(0, length, False)  # an id that comes back is not a range
    lo = np.maximum.accumulate(np.where(opens, query, 0), axis=1)
    hi = np.minimum.accumulate(np.where(closes, query + 1, length)[:, ::-1], axis=1)[:, ::-1]
    return _Ranges(lo, np.where(counted, hi, lo))


def _both(a: _Ranges, b: _Ranges) -> _Ranges:
    return _Ranges(np.maximum(a.lo, b.lo), np.minimum(a.hi, b.hi), a.exact and b.exact)


def _either(a: _Ranges, b: _Ranges) -> _Ranges:
    no_a, no_b = np.less_equal(a.hi, a.lo), np.less_equal(b.hi, b.lo)
    lo = np.where(no_a, b.lo, np.where(no_b, a.lo, np.minimum(a.lo, b.lo)))
    hi = np.where(no_a, b.hi, np.where(no_b, a.hi, np.maximum(a.hi, b.hi)))
    joined = no_a | no_b | (np.maximum(a.lo, b.lo) <= np.minimum(a.hi, b.hi))
    return _Ranges(lo, hi, a.exact and b.exact and bool(np.all(joined)))


def _pointwise(predicate: Predicate, length: int, use_vmap: bool) -> Pointwise:
    def allow(head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        # transformers builds one mask for all heads, with head index 0.
        indices = (query // length, torch.zeros_like(query), query % length, key % length)
        if not use_vmap or query.ndim == 0:
            return predicate(*indices)
        flat = torch.broadcast_tensors(*indices)
        with masking_utils.TransformGetItemToIndex():
            return torch.vmap(predicate)(*(index.reshape(-1) for index in flat)).view(flat[0].shape)

    return allow
