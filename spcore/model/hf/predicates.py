"""Reads the predicate that transformers hands to a mask function, and turns it into key ranges.

The predicate is a tree of closures. Its known parts give exact ranges in linear time. If any part is unknown, or is
not a range, the known parts only bound the ranges, and the predicate itself is evaluated tile by tile.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import masking_utils

from spcore.attention.mask import Mask, Pointwise

Predicate = Callable[..., Tensor]
# transformers' functions that make predicates as closures. What a closure holds says which keys it allows.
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
    """Each query's keys `lo .. hi` within its batch row. Both broadcast to `[batch, length]`.

    Ranges that are not `exact` are too wide, so the predicate still has to be asked within them.
    """

    lo: np.ndarray | int
    hi: np.ndarray | int
    exact: bool = True


def mask_from_predicate(predicate: Predicate, batch_size: int, length: int, *, use_vmap: bool = False) -> Mask:
    """The mask over `batch_size * length` tokens."""
    query = np.arange(length)[None]
    ranges = _ranges(predicate, query, length, remapped=False)
    row_starts = np.arange(batch_size)[:, None] * length

    def as_token_numbers(positions: np.ndarray | int) -> np.ndarray:
        return np.broadcast_to(np.clip(positions, 0, length) + row_starts, (batch_size, length)).ravel()

    allow = None if ranges.exact else _pointwise(predicate, length, use_vmap)
    return Mask(as_token_numbers(ranges.lo), as_token_numbers(ranges.hi), allow)


@functools.cache
def _factories_by_code() -> dict[CodeType | None, str]:
    """The code of a factory's closure is among the factory's constants."""
    names: dict[CodeType | None, str] = {}
    for name in _FACTORIES:
        factory = getattr(masking_utils, name, None)  # not every version has each
        if factory is not None:
            names.update({constant: name for constant in factory.__code__.co_consts if inspect.iscode(constant)})
    return names


def _ranges(predicate: Predicate, query: np.ndarray, length: int, remapped: bool) -> _Ranges:
    """`query` is `[1, length]`, each query's index.

    With `remapped`, the predicate is given positions in place of indices: only distances keep their meaning.
    """
    if predicate is masking_utils.causal_mask_function:
        return _Ranges(0, query + 1)
    if predicate is masking_utils.bidirectional_mask_function:
        return _Ranges(0, length)
    unknown = _Ranges(0, length, exact=False)
    factory = _factories_by_code().get(getattr(predicate, "__code__", None))
    if factory is None:
        return unknown
    cells = zip(predicate.__code__.co_freevars, predicate.__closure__ or (), strict=True)
    held = {name: cell.cell_contents for name, cell in cells}

    if factory in ("and_masks", "or_masks"):
        parts = [_ranges(part, query, length, remapped) for part in held["mask_functions"]]
        combine = _intersection if factory == "and_masks" else _union
        return functools.reduce(combine, parts) if parts else unknown
    if factory == "sliding_window_overlay":
        return _Ranges(query - held["sliding_window"] + 1, length)
    if factory == "sliding_window_bidirectional_overlay":
        return _Ranges(query - held["sliding_window"], query + held["sliding_window"] + 1)
    if factory == "remap_positions_for_packed_sequence":
        # It is always under a packing mask, and within a document the positions step by 1.
        return _ranges(held["mask_function"], query, length, remapped=True)
    # Block ids belong to tokens. Looked up by position, as 5.27 does, a document would get the first one's images.
    if remapped and factory != "blockwise_overlay":
        return unknown
    if factory == "chunked_overlay":
        left_padding = held["left_padding"].cpu().numpy()[:, None]
        chunk_start = query - (query - left_padding) % held["chunk_size"]
        return _Ranges(chunk_start, chunk_start + held["chunk_size"])

    # The other two let a token see those with the same id: of its packed document, or of its image.
    ids = next(iter(held.values())).cpu().numpy()
    if ids.shape[1:] != (length,):
        return unknown
    return _same_id(ids, query, negative_sees_nothing=factory == "blockwise_overlay")


def _same_id(ids: np.ndarray, query: np.ndarray, *, negative_sees_nothing: bool) -> _Ranges:
    """Each token's stretch of equal `ids [batch, length]`."""
    batch_size, length = ids.shape
    differs_from_next = np.diff(ids, axis=1) != 0
    row_end = np.ones((batch_size, 1), dtype=bool)
    is_first = np.hstack([row_end, differs_from_next])
    is_last = np.hstack([differs_from_next, row_end])
    sees = ids >= 0 if negative_sees_nothing else np.ones_like(is_first)
    for row, starts in zip(ids, is_first & sees, strict=True):
        if len(np.unique(row[starts])) != starts.sum():  # an id that comes back is not a range
            return _Ranges(0, length, exact=False)
    # Carry each stretch's start to the right, and its stop to the left.
    lo = np.maximum.accumulate(np.where(is_first, query, 0), axis=1)
    hi = np.minimum.accumulate(np.where(is_last, query + 1, length)[:, ::-1], axis=1)[:, ::-1]
    return _Ranges(lo, np.where(sees, hi, lo))


def _intersection(a: _Ranges, b: _Ranges) -> _Ranges:
    return _Ranges(np.maximum(a.lo, b.lo), np.minimum(a.hi, b.hi), a.exact and b.exact)


def _union(a: _Ranges, b: _Ranges) -> _Ranges:
    a_is_empty, b_is_empty = np.less_equal(a.hi, a.lo), np.less_equal(b.hi, b.lo)
    lo = np.where(a_is_empty, b.lo, np.where(b_is_empty, a.lo, np.minimum(a.lo, b.lo)))
    hi = np.where(a_is_empty, b.hi, np.where(b_is_empty, a.hi, np.maximum(a.hi, b.hi)))
    touch = np.maximum(a.lo, b.lo) <= np.minimum(a.hi, b.hi)
    has_no_gap = bool(np.all(a_is_empty | b_is_empty | touch))
    return _Ranges(lo, hi, a.exact and b.exact and has_no_gap)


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
