"""Rules for the views that leave the tokens alone, and change only each token's features.

A rule takes the arguments of its torch function. It returns `NotImplemented` for all that it is not sure of, and the
function then runs on the whole tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

from torch import Tensor

from spcore.kit.lazy import takes_all
from spcore.kit.selected import Selected, Split, features_of, is_dense, is_split
from spcore.kit.stacked import is_stacked


def unsqueeze(tensor: Tensor, dim: int) -> Any:
    if not is_split(tensor) or not isinstance(dim, int):
        return NotImplemented
    from_end = dim - tensor.ndim - 1 if dim >= 0 else dim
    if not -len(features_of(tensor)) - 1 <= from_end < 0:
        return NotImplemented
    return _view(tensor, lambda values: values.unsqueeze(from_end))


def expand(tensor: Tensor, *sizes: Any) -> Any:
    if len(sizes) == 1 and isinstance(sizes[0], Sequence):
        sizes = tuple(sizes[0])
    if not is_split(tensor) or len(sizes) != tensor.ndim or not all(isinstance(size, int) for size in sizes):
        return NotImplemented
    token_dims = len(tensor.token_shape)
    if any(size not in (-1, own) for size, own in zip(sizes[:token_dims], tensor.token_shape, strict=True)):
        return NotImplemented
    features = sizes[token_dims:]
    return _view(tensor, lambda values: values.expand(*values.shape[: values.ndim - len(features)], *features))


def reshape(tensor: Split, features: tuple[int, ...]) -> Any:
    """Gives each token's features this shape."""
    old_dims = len(features_of(tensor))
    return _view(tensor, lambda values: values.reshape(*values.shape[: values.ndim - old_dims], *features))


def get_item(tensor: Tensor, index: Any) -> Any:
    """`tensor[:, :, i]` and the like, or one stream of a stacked tensor."""
    if is_stacked(tensor) and type(index) is int:
        selection = tensor.source.selection()
        return Selected.view_of(tensor, replace(selection, local=selection.local[:, index]), itemgetter(index))
    if not is_split(tensor) or not isinstance(index, tuple) or len(index) > tensor.ndim:
        return NotImplemented
    token_dims = len(tensor.token_shape)
    on_tokens, on_features = index[:token_dims], index[token_dims:]
    if not on_features or not all(map(takes_all, on_tokens)):
        return NotImplemented
    if not all(type(item) is int or isinstance(item, slice) for item in on_features):
        return NotImplemented
    untouched = [slice(None)] * (tensor.ndim - len(index))
    return _view(tensor, itemgetter((..., *on_features, *untouched)))


def contiguous(tensor: Tensor) -> Any:
    if not is_split(tensor):
        return NotImplemented
    if is_dense(tensor):
        return tensor
    selection = tensor.selection()
    return Selected.of(replace(selection, local=selection.local.contiguous()))


def _view(tensor: Split, take: Callable[[Tensor], Tensor]) -> Any:
    """`take` counts dimensions from the end, so that it serves the shard and the whole tensor alike."""
    selection = tensor.selection()
    local = take(selection.local)
    if local.numel() == 0:
        return NotImplemented
    view = Selected.view_of(tensor, replace(selection, local=local), take)
    view.has_gaps = view.has_gaps or view.numel() != tensor.numel()
    return view
