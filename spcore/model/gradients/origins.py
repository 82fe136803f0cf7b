"""Where the tensors that a hook works with come from: the shard, the hook itself, or outside the call."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from spcore.compat.torch import tensor_leaves


class Origin(Enum):
    SHARD = auto()  # given to a layer, made by spcore, or a module's input or output that a hook has made a leaf
    GIVEN = auto()  # given to a hook
    PER_TOKEN = auto()  # made by a hook in the form of the tokens that it was given
    MADE = auto()  # anything else that a hook has made
    BROUGHT = auto()  # used by a hook, which has neither been given it nor made it


origins = WeakTensorKeyDictionary()  # tensor -> Origin


def own_leaf(local: Tensor) -> Tensor:
    """`local` as a leaf that takes a gradient, and is not taken for a weight."""
    leaf = local.detach().requires_grad_()
    origins[leaf] = Origin.SHARD
    return leaf


@torch.compiler.disable
def run_hook(touched: list[weakref.ref[Tensor]], hook: Callable[..., Any], /, *args: Any) -> Any:
    """Call a hook, and add to `touched` what takes a gradient there and may never reach the layer's result."""
    given = tensor_leaves(args)
    for tensor in given:
        origins.setdefault(tensor, Origin.GIVEN)
    constants = [tensor for tensor in given if not tensor.requires_grad and not isinstance(tensor, nn.Parameter)]
    with _Watcher(touched, {tensor.shape[:-1] for tensor in given if tensor.ndim > 1}):
        result = hook(*args)
    for tensor in constants:
        if tensor.requires_grad:  # as transformers' `enable_input_require_grads` does with an embedding's output
            origins[tensor] = Origin.SHARD
    return result


class _Watcher(TorchFunctionMode):
    """Sees each operation of a hook. `token_shapes` has its arguments' dimensions before the features."""

    def __init__(self, touched: list[weakref.ref[Tensor]], token_shapes: set[torch.Size]) -> None:
        super().__init__()
        self._touched = touched
        self._token_shapes = token_shapes
        self._builds_graph = torch.is_grad_enabled()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensor_leaves((args, kwargs))
        result = function(*args, **kwargs)
        for tensor in inputs:
            is_brought = origins.setdefault(tensor, Origin.BROUGHT) is Origin.BROUGHT
            # A walk of the graph would pass through a non-leaf from outside. Without a graph, as in a re-entrant
            # checkpoint, it finds nothing at all.
            walk_misses_it = not self._builds_graph or (is_brought and not tensor.is_leaf)
            if tensor.requires_grad and walk_misses_it:
                self._touched.append(weakref.ref(tensor))
        for tensor in tensor_leaves(result):
            origins.setdefault(tensor, self._origin_of_new(tensor, inputs))
            if tensor.grad_fn is not None:
                self._touched.append(weakref.ref(tensor))
        return result

    def _origin_of_new(self, tensor: Tensor, inputs: list[Tensor]) -> Origin:
        # A matrix that is made from nothing could as well be a weight with as many rows as the shard has.
        per_token = tensor.shape[:-1] in self._token_shapes and (tensor.ndim > 2 or bool(inputs))
        return Origin.PER_TOKEN if per_token and not isinstance(tensor, nn.Parameter) else Origin.MADE
