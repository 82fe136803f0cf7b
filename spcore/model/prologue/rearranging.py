"""Rules for the operations that only move whole tokens. Each rearranges the numbers of the rows instead.

A rule takes the arguments of its torch function. It returns `NotImplemented` for all that it is not sure of, errors
included, and the function then runs on the whole tensors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcore.distributed.layout import Layout
from spcore.distributed.selection import Selection, with_one_source
from spcore.kit.lazy import Lazy, Sharded, takes_all
from spcore.kit.selected import Selected, Split, features_of, group_of, is_dense, is_split, local_of
from spcore.model.prologue import features as on_features


def reshape(tensor: Tensor, *sizes: Any) -> Any:
    """Regroups either the tokens or the features."""
    if not is_split(tensor) or not is_dense(tensor) or (shape := resolved_shape(tensor, sizes)) is None:
        return NotImplemented
    if shape == tensor.shape:
        return tensor
    features = features_of(tensor)
    token_dims = len(shape) - len(features)
    if token_dims < 1 or shape[token_dims:] != features:
        keeps_tokens = shape[: len(tensor.token_shape)] == tensor.token_shape
        return on_features.reshape(tensor, shape[len(tensor.token_shape) :]) if keeps_tokens else NotImplemented
    selection = tensor.selection()
    regrouped = selection.with_rows(selection.rows.reshape(shape[:token_dims]))
    return Selected.view_of(tensor, regrouped, lambda whole: whole.view(shape))


def resolved_shape(tensor: Tensor, sizes: tuple[Any, ...]) -> tuple[int, ...] | None:
    """That of `tensor.reshape(*sizes)`, or None if the sizes do not fit."""
    if len(sizes) == 1 and isinstance(sizes[0], Sequence):
        sizes = tuple(sizes[0])
    if not all(isinstance(size, int) for size in sizes):
        return None
    try:
        return np.broadcast_to(False, tensor.shape).reshape(sizes).shape  # resolves a -1, and takes no memory
    except ValueError:
        return None


def get_item(tensor: Tensor, index: Any) -> Any:
    if not is_split(tensor) or (on_tokens := _token_index(tensor, index)) is None:
        return on_features.get_item(tensor, index)
    selection = tensor.selection()
    try:
        picked = selection.with_rows(selection.rows[on_tokens])
    except IndexError:
        return NotImplemented
    if picked.rows.ndim == 0 or picked.rows.size == 0:
        return NotImplemented
    if isinstance(on_tokens, np.ndarray):
        return Selected.of(picked)
    return Selected.view_of(tensor, picked, itemgetter(index))


def set_item(tensor: Tensor, index: Any, value: Any) -> Any:
    """`tensor[mask] = value`."""
    if not (isinstance(tensor, Selected) and tensor.can_overwrite and is_split(value) and _can_mix(tensor, value)):
        return NotImplemented
    mask = _token_index(tensor, index)
    if not isinstance(mask, np.ndarray) or mask.dtype != bool or mask.shape != tensor.token_shape:
        return NotImplemented
    if value.token_shape != (mask.sum(),):
        return NotImplemented
    tensor.overwrite(_replaced(tensor, mask, value))
    return None


def masked_scatter(tensor: Tensor, mask: Tensor, source: Tensor) -> Any:
    """Puts a row of `source` in the place of each token that the mask marks."""
    if not is_split(tensor) or len(features_of(tensor)) != 1 or isinstance(mask, Lazy):
        return NotImplemented
    if mask.dtype != torch.bool or mask.shape not in (tensor.shape, (*tensor.token_shape, 1)):
        return NotImplemented
    marks_whole_tokens = mask.shape[-1] == 1 or mask.stride(-1) == 0
    if not marks_whole_tokens or source.shape[-1:] != features_of(tensor):
        return NotImplemented
    marked = mask[..., 0].cpu().numpy()
    if source.ndim < 2 or not 0 < marked.sum() == math.prod(source.shape[:-1]):
        return NotImplemented
    if not is_split(source):  # a projector has run whole, or the caller has computed the features beforehand
        source = Sharded.evenly(source, group_of(tensor))
    return Selected.of(_replaced(tensor, marked, source)) if _can_mix(tensor, source) else NotImplemented


def split(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> Any:
    sizes = split_size_or_sections
    if not is_split(tensor) or dim != 0 or not isinstance(sizes, Sequence):
        return NotImplemented
    if not all(isinstance(size, int) and size > 0 for size in sizes) or sum(sizes) != len(tensor):
        return NotImplemented
    selection = tensor.selection()
    pieces = []
    start = 0
    for size in sizes:
        piece = slice(start, start + size)
        pieces.append(Selected.view_of(tensor, selection.with_rows(selection.rows[piece]), itemgetter(piece)))
        start += size
    return tuple(pieces)


def cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    first = tensors[0]
    if not all(is_split(tensor) and _can_mix(first, tensor) for tensor in tensors):
        return NotImplemented
    if dim != 0 or len({tensor.token_shape[1:] for tensor in tensors}) > 1:
        return NotImplemented
    selections = with_one_source([tensor.selection() for tensor in tensors])
    return Selected.of(selections[0].with_rows(np.concatenate([selection.rows for selection in selections])))


def clone(tensor: Tensor) -> Any:
    """Nothing is copied: a shard is never written to."""
    return Selected.of(tensor.selection()) if is_split(tensor) else NotImplemented


def new_zeros(tensor: Tensor, *sizes: Any) -> Any:
    """`new_zeros(tokens, features)`, for the model to fill with the rows of split tensors."""
    if not is_split(tensor) or len(sizes) != 2 or sizes[1:] != features_of(tensor) or int(sizes[0]) <= 0:
        return NotImplemented
    one_row = Layout.contiguous(group_of(tensor), 1)
    zeros = local_of(tensor).new_zeros(1, sizes[1])
    return Selected.of(Selection(zeros, one_row, np.zeros(int(sizes[0]), dtype=np.int64)))


def _token_index(tensor: Split, index: Any) -> np.ndarray | int | slice | None:
    """The index for NumPy, if it leaves the features alone: one integer, slice or tensor.

    A slice of a later dimension is left out, since its view would not be contiguous.
    """
    items = list(index) if isinstance(index, tuple) else [index]
    while len(items) > 1 and takes_all(items[-1]):
        items.pop()
    if len(items) != 1:
        return None
    (item,) = items
    if type(item) is Tensor:
        is_mask = item.dtype == torch.bool and 0 < item.ndim <= len(tensor.token_shape)
        is_numbers = item.dtype == torch.long and item.ndim > 0
        return item.cpu().numpy() if is_mask or is_numbers else None
    return item if type(item) is int or (isinstance(item, slice) and item.step is None) else None


def _can_mix(first: Split, second: Split) -> bool:
    """Whether their rows fit into one tensor."""
    is_same_kind = (first.dtype, first.device, features_of(first)) == (second.dtype, second.device, features_of(second))
    return is_same_kind and group_of(first) is group_of(second)


def _replaced(tensor: Split, mask: np.ndarray, values: Split) -> Selection:
    kept, new = with_one_source([tensor.selection(), values.selection()])
    rows = kept.rows.copy()
    rows[mask] = new.rows.reshape(-1)
    return kept.with_rows(rows)
