"""Rules for the operations that compute on each token by itself, and so can run on the shard.

A rule takes its torch function, and that function's arguments. It returns `NotImplemented` for all that it is not sure
of, and the function then runs on the whole tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spcore.kit.lazy import Lazy, Sharded, enter_shard, graph_recorder
from spcore.kit.selected import Split, as_sharded, features_of, group_of, is_split, local_of
from spcore.kit.shard import running_shard
from spcore.kit.stacked import Stacked, is_stacked
from spcore.model.prologue.pixels import Pixels
from spcore.model.split.call import current_call

Function = Callable[..., Any]


def cast(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """To another dtype, on the same device."""
    if not (is_split(tensor) or (isinstance(tensor, Pixels) and tensor.is_split)):
        return NotImplemented
    if any(isinstance(value, Lazy) for value in (*args, *kwargs.values())):
        return NotImplemented
    sample = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    result = function(sample, *args, **kwargs)
    if result is sample:
        return tensor
    if not isinstance(result, Tensor) or result.device != tensor.device:
        return NotImplemented
    if isinstance(tensor, Pixels):
        return tensor.cast(result.dtype)
    sharded = as_sharded(tensor)
    return sharded.with_local(function(sharded.local, *args, **kwargs))


def arithmetic(function: Function, left: Any, right: Any) -> Any:
    return _elementwise(function, (left, right))


def where(function: Function, condition: Tensor, if_true: Any, if_false: Any, /) -> Any:
    return _elementwise(function, (condition, if_true, if_false))


def _elementwise(function: Function, operands: tuple[Any, ...]) -> Any:
    """It runs where the tokens of the first split operand are."""
    leader = next((operand for operand in operands if is_split(operand)), None)
    if leader is None or not all(_can_join(operand, leader) for operand in operands):
        return NotImplemented
    sharded = as_sharded(leader)
    local = [sharded.local if operand is leader else _beside(operand, sharded) for operand in operands]
    return sharded.with_local(function(*local))


def _can_join(operand: object, leader: Split) -> bool:
    if not isinstance(operand, Tensor):
        return isinstance(operand, int | float)
    if is_split(operand):
        is_alike = operand.ndim == leader.ndim and group_of(operand) is group_of(leader)
        return is_alike and operand.token_shape == leader.token_shape
    if isinstance(operand, Lazy):
        return False
    if _is_for_all_tokens(operand, leader):
        # It gets only this rank's part of its gradient, and only a weight's is averaged afterwards.
        return not operand.requires_grad or isinstance(operand, nn.Parameter)
    return operand.ndim == leader.ndim and operand.shape[: len(leader.token_shape)] == leader.token_shape


def _is_for_all_tokens(operand: Tensor, leader: Split) -> bool:
    return operand.ndim <= len(features_of(leader))


def _beside(operand: Any, sharded: Sharded) -> Any:
    """The part of an operand that goes with `sharded.local`."""
    if is_split(operand):
        return operand.on(sharded.token_layout, sharded.token_shape)
    if not isinstance(operand, Tensor) or _is_for_all_tokens(operand, sharded):
        return operand
    return enter_shard(operand.flatten(0, len(sharded.token_shape) - 1), sharded.token_layout)


def pointwise(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A function of each value and of some constants, such as `clamp`."""
    if not is_split(tensor) or not all(isinstance(value, int | float | None) for value in (*args, *kwargs.values())):
        return NotImplemented
    sharded = as_sharded(tensor)
    return sharded.with_local(function(sharded.local, *args, **kwargs))


def repeat(function: Function, tensor: Tensor, *counts: Any) -> Any:
    """Of the features alone, as when one embedding starts several residual streams."""
    if len(counts) == 1 and isinstance(counts[0], Sequence):
        counts = tuple(counts[0])
    if not is_split(tensor) or len(counts) != tensor.ndim:
        return NotImplemented
    token_dims = len(tensor.token_shape)
    if not all(isinstance(count, int) and count > 0 for count in counts) or set(counts[:token_dims]) != {1}:
        return NotImplemented
    sharded = as_sharded(tensor)
    return sharded.with_local(function(sharded.local, 1, *counts[token_dims:]))


def scale_in_place(function: Function, tensor: Tensor, factor: Any) -> Any:
    """`tensor *= factor`, before the first layer. After it, lazy logits may depend on the tensor as it was."""
    if not (is_split(tensor) and isinstance(tensor, Sharded)) or tensor.has_views or running_shard.value is not None:
        return NotImplemented
    if (isinstance(factor, Tensor) and factor.ndim > 0) or not _can_join(factor, tensor):
        return NotImplemented
    tensor.overwrite(function(tensor.local.clone(), factor))
    return tensor


def stack(function: Function, tensors: Sequence[Any], dim: int = 0) -> Any:
    leader = next((tensor for tensor in tensors if is_split(tensor)), None)
    if leader is None or dim != 0:
        return NotImplemented
    if not all(_can_join(tensor, leader) and tensor.shape == leader.shape for tensor in tensors):
        return NotImplemented
    sharded = as_sharded(leader)
    streams = function([sharded.local if tensor is leader else _beside(tensor, sharded) for tensor in tensors])
    return Stacked.of(sharded.with_local(streams.movedim(0, 1)))


def mean(function: Function, tensor: Tensor, dim: object = None, keepdim: bool = False) -> Any:
    """Over one dimension of the features, or over the streams of a stacked tensor."""
    if is_stacked(tensor) and dim == 0 and not keepdim:
        return tensor.source.with_local(function(tensor.source.local, dim=1))
    return along_features(function, tensor, dim, keepdim=keepdim)


def dropout(function: Function, tensor: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    call = current_call()
    if not is_split(tensor) or call is None or inplace:
        return NotImplemented
    if p == 0 or not training:
        return tensor
    sharded = as_sharded(tensor)
    with call.randomness.own():
        return sharded.with_local(function(sharded.local, p, training))


def total(function: Function, tensor: Tensor, dim: object = None) -> Any:
    """`sum` over one dimension: of the features, or the only one of the tokens."""
    if not is_split(tensor) or not isinstance(dim, int):
        return NotImplemented
    if dim != 0 or len(tensor.token_shape) > 1:
        return along_features(function, tensor, dim)
    sharded = as_sharded(tensor)
    layout = sharded.token_layout
    real = sharded.local[: layout.counts[layout.rank]]  # less the dummy token of a rank that has none
    result = layout.sum(real.sum(0))
    if graph_recorder.value is not None:
        graph_recorder.value.note(result)
    return result


def along_features(function: Function, tensor: Tensor, dim: object = None, **options: Any) -> Any:
    """Such as `softmax`."""
    if not is_split(tensor) or (local_dim := _feature_dim(tensor, dim)) is None:
        return NotImplemented
    sharded = as_sharded(tensor)
    return sharded.with_local(function(sharded.local, dim=local_dim, **options))


def top_k(function: Function, tensor: Tensor, k: int, dim: int = -1) -> Any:
    if not is_split(tensor) or (local_dim := _feature_dim(tensor, dim)) is None:
        return NotImplemented
    sharded = as_sharded(tensor)
    results = function(sharded.local, k, dim=local_dim)
    return type(results)([sharded.with_local(result) for result in results])


def _feature_dim(tensor: Split, dim: object) -> int | None:
    """Counted from the end, where it is the same for the shard. None if it is not a dimension of the features."""
    if not isinstance(dim, int):
        return None
    from_end = dim - tensor.ndim if dim >= 0 else dim
    return from_end if -len(features_of(tensor)) <= from_end < 0 else None


def register_hook(function: Function, tensor: Tensor, hook: Function) -> Any:
    """FSDP2 hooks a module's outputs only to learn when the backward pass comes to them."""
    is_for_timing = (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp.")
    return function(local_of(tensor), hook) if is_split(tensor) and is_for_timing else NotImplemented
