"""The part of the autograd graph that one call builds on shards.

A tensor that all ranks hold gets its true gradient where it is split, so nothing before that point needs care. A weight
that is used on a shard gets only the rank's part. This finds such weights by walking the graph, and reports any
backward pass that comes near them, wherever its loss came from.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from spcore.compat.torch import RECOMPUTED_FUNCTION, function_of, leaf_node_class, tree_leaves
from spcore.distributed.collectives import Collective, mean_over_ranks
from spcore.distributed.first_order import first_order
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.model.locality import hooks as user_hooks

Node = Any
# Leaves that were made from a shard, such as a hook's `output.detach().requires_grad_()`. Each is its rank's own.
_activations = WeakTensorKeyDictionary()


class CallGraph:
    """on_backward: called before each node that a backward pass must not run unnoticed."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.on_backward: Callable[[Any], None] = lambda grads: None
        self.is_split = False  # whether any result on a shard takes a gradient
        self.exchanges = 0  # nodes found so far whose backward pass may communicate
        self._is_open = True
        self._results: dict[Node, None] = {}
        self._touched: list[weakref.ref[Tensor]] = []  # by hooks
        self._hooks: list[user_hooks.Hook] = []
        self._seen: set[Node] = set()  # where the walk stops
        self._averaged: set[Node] = set()

    def note(self, result: Tensor) -> None:
        """A tensor that was computed on a shard."""
        node = result.grad_fn
        if node is not None and node not in self._results:
            self.is_split = True
            node.register_prehook(self.on_backward)
            if self._is_open:
                self._results[node] = None

    def note_argument(self, local: Tensor) -> None:
        """A shard that is given to a layer, whose code may make it a leaf."""
        if local.grad_fn is None:
            _activations[local] = None

    def with_true_gradient(self, whole: Tensor) -> Tensor:
        """A view of an input of the call, through which it gets the mean of the ranks' gradients."""
        if not whole.requires_grad:
            return whole
        view = whole.view_as(whole)
        view.register_hook(partial(_true_gradient, self.group))
        self._seen.add(view.grad_fn)
        self._averaged.add(view.grad_fn)
        return view

    def is_averaged(self, whole: Tensor) -> bool:
        return whole.grad_fn in self._averaged

    def note_split(self, local: Tensor) -> None:
        """A shard of a whole tensor, which gets its true gradient from there."""
        if local.grad_fn is not None and self._is_open:
            local.register_hook(first_order)
            self.note(local)
            self._seen.add(local.grad_fn)

    def watching(self, hooks: list[user_hooks.Hook]) -> AbstractContextManager[Any]:
        """Around code on a shard that has these hooks. What they compute may never reach that code's result."""
        if self.group.size == 1 or not torch.is_grad_enabled():
            return nullcontext()
        self._hooks += hooks
        return user_hooks.wrapped(hooks, partial(_run_hook, self._touched))

    def outside_weights(self, weights: Collection[Tensor]) -> list[Tensor]:
        """The leaves, other than the model's `weights`, that the shards have used since the last call of this."""
        self._seen.update(weight.grad_fn for weight in weights if weight.grad_fn is not None)
        known = set(map(id, weights))
        touched = [tensor for reference in self._touched if (tensor := reference()) is not None]
        self._touched.clear()
        found = [tensor for tensor in touched if tensor.is_leaf]
        for node, leaves in _walk([*self._results, *(tensor.grad_fn for tensor in touched)], self._seen):
            found += leaves
            if node not in self._results:
                node.register_prehook(self.on_backward)
            if isinstance(node, BackwardCFunction):
                self.exchanges += issubclass(function_of(node), Collective)
                if (function := getattr(node, RECOMPUTED_FUNCTION, None)) is not None:
                    setattr(node, RECOMPUTED_FUNCTION, partial(_recompute, function, known, self._hooks))
        outside = {id(leaf): leaf for leaf in found if id(leaf) not in known and leaf not in _activations}
        known.update(outside)
        return list(outside.values())

    def close(self) -> None:
        """Let go of the graph, which holds this through its hooks."""
        self._is_open = False
        self._results, self._seen, self._averaged = {}, set(), set()


def own_leaf(local: Tensor) -> Tensor:
    """`local` as a leaf that takes a gradient, and is not taken for a weight."""
    leaf = local.detach().requires_grad_()
    _activations[leaf] = None
    return leaf


def reached_from(node: Node) -> Callable[[Tensor], bool]:
    """Tells whether an autograd node passes a gradient to a tensor."""
    nodes: set[Node] = set()
    leaves = {id(leaf) for _, found in _walk([node], nodes) for leaf in found}
    return lambda tensor: id(tensor) in leaves or tensor.grad_fn in nodes


def _walk(waiting: list[Node], seen: set[Node]) -> list[tuple[Node, list[Tensor]]]:
    """Add the nodes below these to `seen`. Returns those that are custom or feed leaves, each with its leaves."""
    found, leaf_node = [], leaf_node_class()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        leaves = []
        for child, _ in node.next_functions:
            if type(child) is leaf_node:
                leaves.append(child.variable)
            else:
                waiting.append(child)
        if leaves or isinstance(node, BackwardCFunction):
            found.append((node, leaves))
    return found


def _true_gradient(group: Group, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else first_order(mean_over_ranks(grad, group))


def _recompute(function: Callable[..., Any], known: set[int], hooks: list[user_hooks.Hook], *inputs: Any) -> Any:
    """A re-entrant checkpoint builds its graph only now, too late for the ranks to agree on a new weight."""
    with user_hooks.wrapped(hooks, partial(_run_hook, [])):
        output = function(*inputs)
    given = set(map(id, inputs))
    for _, leaves in _walk([tensor.grad_fn for tensor in _tensors(output)], set()):
        for leaf in leaves:
            if id(leaf) not in known and id(leaf) not in given and leaf not in _activations:
                raise SpcoreError(
                    f"A layer under a re-entrant checkpoint uses a tensor of shape {list(leaf.shape)} that takes a "
                    "gradient and is not a parameter of the model, so spcore cannot average its gradient. Register "
                    "it on the model, or checkpoint with use_reentrant=False."
                )
    return output


@torch.compiler.disable
def _run_hook(touched: list[weakref.ref[Tensor]], hook: Callable[..., Any], /, *args: Any) -> Any:
    with _HookTensors(touched):
        return hook(*args)


class _HookTensors(TorchFunctionMode):
    """Notes the leaves that a hook makes, and the other tensors with a gradient that it computes."""

    def __init__(self, touched: list[weakref.ref[Tensor]]) -> None:
        super().__init__()
        self._touched = touched
        self._builds_graph = torch.is_grad_enabled()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = _tensors((args, kwargs))
        trained = [tensor for tensor in given if tensor.requires_grad]
        result = function(*args, **kwargs)
        for tensor in (*given, *_tensors(result)):
            if not tensor.requires_grad:
                continue
            was_given = any(tensor is other for other in trained)
            if was_given:
                if not self._builds_graph:  # as in a re-entrant checkpoint, so no graph will lead to it
                    self._touched.append(weakref.ref(tensor))
            elif tensor.grad_fn is not None:
                self._touched.append(weakref.ref(tensor))
            elif not trained:
                _activations[tensor] = None
        return result


def _tensors(value: Any) -> Iterable[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
