"""Rules for `[patches, features]`, as a ragged tower has it: its patch embedding, its merger and its projector.

Each operation here treats the rows by themselves, so whatever transformers builds from them runs on the shard, with no
proof. A rule returns `NotImplemented` for all that it is not sure of, and the function then runs on the whole tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from spcore.distributed import runs
from spcore.distributed.layout import Layout
from spcore.distributed.selection import Selection
from spcore.kit.lazy import Sharded
from spcore.kit.selected import Selected, Split, as_sharded, is_dense, is_split
from spcore.model.prologue import rearranging
from spcore.model.prologue.pixels import Pixels
from spcore.model.split.call import current_call

Function = Callable[..., Any]

_MOST_MERGED = 16  # patches that make one token. More are a whole image, which is better left split.


def linear(function: Function, tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not _are_parameters(weight, bias) or tensor.ndim < 2:
        return NotImplemented
    return _on_rows(tensor, lambda rows: function(rows, weight, bias))


def convolution(function: Function, tensor: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any) -> Any:
    """Each row is one sample of the convolution's batch."""
    if not _are_parameters(weight, bias) or tensor.ndim != weight.ndim:
        return NotImplemented
    return _on_rows(tensor, lambda rows: function(rows, weight, bias, *options))


def layer_norm(
    function: Function,
    tensor: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    if not _are_parameters(weight, bias) or len(normalized_shape) >= tensor.ndim:
        return NotImplemented
    return _on_rows(tensor, lambda rows: function(rows, normalized_shape, weight, bias, eps))


def activation(function: Function, tensor: Tensor, *args: Any, inplace: bool = False, **options: Any) -> Any:
    """A function of each value and of some constants."""
    if inplace or not all(isinstance(value, int | float | str) for value in (*args, *options.values())):
        return NotImplemented
    if not is_split(tensor):  # pixels are cheaper to compute on everywhere than to gather
        return NotImplemented
    return _on_rows(tensor, lambda rows: function(rows, *args, **options))


def reshape(tensor: Tensor, *sizes: Any) -> Any:
    """Also gives each patch's pixels a shape, or joins a few consecutive patches into one row."""
    result = rearranging.reshape(tensor, *sizes)
    if result is not NotImplemented or (shape := rearranging.resolved_shape(tensor, sizes)) is None:
        return result
    if isinstance(tensor, Pixels):
        keeps_patches = tensor.is_split and len(shape) > 1 and shape[0] == len(tensor)
        return tensor.reshaped(shape) if keeps_patches and tensor.given.is_contiguous() else NotImplemented
    if not _is_table(tensor) or not is_dense(tensor) or len(shape) < 2:
        return NotImplemented
    merged, remainder = divmod(math.prod(tensor.token_shape), shape[0])
    if remainder or merged > _MOST_MERGED:
        return NotImplemented
    return _view_of_groups(tensor, shape, lambda rows: rows)


def flatten(tensor: Tensor, start_dim: int = 0, end_dim: int = -1) -> Any:
    if (start_dim, end_dim) != (1, -1) or tensor.ndim < 2 or not _is_table(tensor):
        return NotImplemented
    return reshape(tensor, len(tensor), -1)


def permute(tensor: Tensor, *dims: Any) -> Any:
    """Of what one row holds, as when a convolution is to merge 2 x 2 patches."""
    if len(dims) == 1 and isinstance(dims[0], Sequence):
        dims = tuple(dims[0])
    if not _has_rows(tensor) or dims[:1] != (0,) or sorted(dims) != list(range(tensor.ndim)):
        return NotImplemented
    view = _view_of_groups(tensor, tuple(tensor.shape), lambda rows: rows.permute(dims))
    view.has_gaps = True
    return view


def _are_parameters(*weights: Tensor | None) -> bool:
    """A weight gets only this rank's part of its gradient, and only a parameter's is averaged afterwards."""
    return all(weight is None or type(weight) is nn.Parameter for weight in weights)


def _is_table(tensor: Tensor) -> TypeGuard[Split]:
    """Whether one dimension counts its tokens, or that of the tensor of which it is a view. A decoder's has two."""
    base: object = tensor
    while is_split(base):
        if len(base.token_shape) == 1:
            return not _is_under_checkpoint()
        base = base.viewed if isinstance(base, Selected) else None
    return False


def _has_rows(tensor: Tensor) -> TypeGuard[Split]:
    """Whether it is such a table, with few tokens for each index of its first dimension."""
    return _is_table(tensor) and math.prod(tensor.token_shape[1:]) <= _MOST_MERGED


def _is_under_checkpoint() -> bool:
    """A recomputation must save the same tensors again, though its lazy input may have been gathered by then."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):  # raises if there are some
            return False
    except RuntimeError:
        return True


def _on_rows(tensor: Tensor, compute: Callable[[Tensor], Tensor]) -> Any:
    call = current_call()
    if call is None or not call.splits_prologue or call.is_on_shard:
        return NotImplemented
    if isinstance(tensor, Pixels) and tensor.is_split and len(tensor) and not _is_under_checkpoint():
        layout = Layout.contiguous(call.parallel.group, len(tensor))
        local = tensor.share(layout)
    elif _has_rows(tensor):
        local, layout = _in_groups(tensor, tuple(tensor.shape))
    else:
        return NotImplemented
    return Sharded.of(compute(local), layout, (len(tensor),))


def _view_of_groups(tensor: Split, shape: tuple[int, ...], take: Callable[[Tensor], Tensor]) -> Selected:
    """`take(tensor.reshape(shape))`, with one token for each row. `take` serves the shard and the whole alike."""
    local, layout = _in_groups(tensor, shape)
    selection = Selection.of_all(take(local), layout, shape[:1])
    return Selected.view_of(tensor, selection, lambda whole: take(whole.reshape(shape)))


def _in_groups(tensor: Split, shape: tuple[int, ...]) -> tuple[Tensor, Layout]:
    """This rank's rows of `tensor.reshape(shape)`, and their layout.

    Each row is a group of consecutive tokens. They travel only if a group lies on two ranks.
    """
    groups = shape[0]
    sharded = as_sharded(tensor)
    layout, local = sharded.token_layout, sharded.local
    size = layout.total // groups
    if any(edge % size for own in layout.runs for run in own for edge in run):
        bounds = runs.even_bounds(groups, layout.size)
        aligned = Layout(layout.group, [runs.span(start * size, stop * size) for start, stop in bounds])
        layout, local = aligned, layout.moved_to(aligned, local)
    if layout.counts[layout.rank] == 0:  # the dummy token makes a dummy group
        local = local.repeat_interleave(size, 0)
    return local.reshape(-1, *shape[1:]), layout.merged(size) if size > 1 else layout
