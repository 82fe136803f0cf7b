"""The part of the autograd graph that one call builds on shards.

A tensor that all ranks hold gets its true gradient where it is split, so nothing before that point needs care. A weight
that is used on a shard gets only the rank's part. This finds such weights by walking the graph, and reports any
backward pass that comes near them, wherever its loss came from.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from spcore.compat.torch import RECOMPUTED_FUNCTION, function_of, leaf_node_class, tensor_leaves
from spcore.distributed.collectives import Collective, mean_over_ranks
from spcore.distributed.first_order import first_order
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.model.gradients.origins import Origin, origins, run_hook
from spcore.model.patching.hooks import Hook, intercepted

Node = Any  # of the autograd graph. Its classes are made at run time, and share no typed base.


@dataclass
class Reach:
    """Apart from the `CallGraph`, whose hooks would form a cycle with it if they held it."""

    is_split: bool = False  # whether any result on a shard takes a gradient
    is_reentrant: bool = False  # whether a re-entrant checkpoint is in the graph


class CallGraph:
    """One call's graph. The call notes where it enters and leaves the shards; at its end, the graph is walked between.

    Attributes:
        on_backward: Is called before each node that a backward pass must not run unnoticed.
        token_shapes: Of the shards that modules have been given: the dimensions before the features.
        exchanges: How many of the nodes found so far may communicate in the backward pass.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.on_backward: Callable[[Any], None] = lambda grads: None
        self.reach = Reach()
        self.token_shapes: set[torch.Size] = set()
        self.exchanges = 0
        self._is_open = True
        self._results: dict[Node, None] = {}  # where walks start: an ordered set
        self._touched: list[weakref.ref[Tensor]] = []  # by hooks
        self._hooks: list[Hook] = []
        self._seen: set[Node] = set()  # where the walk stops
        self._averaged: set[Node] = set()  # the views from `with_true_gradient`

    def note(self, result: Tensor) -> None:
        """A tensor that was computed on a shard."""
        node = result.grad_fn
        if node is not None and node not in self._results:
            self.reach.is_split = True
            node.register_prehook(self.on_backward)
            if self._is_open:
                self._results[node] = None

    def note_argument(self, local: Tensor) -> None:
        """A shard that is given to a layer, whose code may make it a leaf."""
        self.token_shapes.add(local.shape[:-1])
        self.note_leaf(local)

    def note_leaf(self, local: Tensor) -> None:
        """A shard that is no weight, even if it takes a gradient as a leaf."""
        if local.grad_fn is None:
            origins[local] = Origin.SHARD

    def note_own_leaves(self, results: list[Tensor], samples: int) -> None:
        """A tower has computed these from this rank's samples, of which its code may have made leaves."""
        for _, leaves in _walk([result.grad_fn for result in results], set(self._seen)):
            self.token_shapes.update(leaf.shape[:-1] for leaf in leaves if leaf.ndim > 1 and len(leaf) == samples)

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
        """Whether it is such a view."""
        return whole.grad_fn in self._averaged

    def note_split(self, local: Tensor) -> None:
        """A shard of a whole tensor, which gets its true gradient from there."""
        if local.grad_fn is not None and self._is_open:
            local.register_hook(first_order)
            self.note(local)
            self._seen.add(local.grad_fn)

    def watching(self, hooks: list[Hook]) -> AbstractContextManager[Any]:
        """Around code on a shard that has these hooks. What they compute may never reach that code's result."""
        if self.group.size == 1 or not torch.is_grad_enabled():
            return nullcontext()
        self._hooks += hooks
        return intercepted(hooks, partial(run_hook, self._touched))

    def outside_tensors(self, weights: Collection[Tensor], *, averages: bool) -> list[Tensor]:
        """What the shards have used that takes a gradient, and is neither among `weights` nor computed here."""
        self._seen.update(weight.grad_fn for weight in weights if weight.grad_fn is not None)
        known = set(map(id, weights))
        touched = [tensor for reference in self._touched if (tensor := reference()) is not None]
        found = [tensor for tensor in touched if tensor.is_leaf or _is_brought(tensor)]
        starts = [*self._results, *(tensor.grad_fn for tensor in touched)]
        for node, leaves in _walk(starts, self._seen):
            found += leaves
            if node not in self._results:
                node.register_prehook(self.on_backward)
            if not isinstance(node, BackwardCFunction):
                continue
            if issubclass(function_of(node), Collective):
                self.exchanges += 1
            recomputed = getattr(node, RECOMPUTED_FUNCTION, None)  # only a re-entrant checkpoint has one
            self.reach.is_reentrant |= recomputed is not None
            if averages and recomputed is not None:
                setattr(node, RECOMPUTED_FUNCTION, partial(_recompute, recomputed, known, self._hooks))
        outside = {
            id(tensor): tensor
            for tensor in found
            if id(tensor) not in known and origins.get(tensor) is not Origin.SHARD
        }
        known.update(outside)  # the recomputations hold this set, and may use these too
        return list(outside.values())

    def close(self) -> None:
        """Let go of the graph, which holds this through its hooks."""
        self._is_open = False
        self._results = {}
        self._seen = set()
        self._averaged = set()


def _is_brought(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and origins.get(tensor) is Origin.BROUGHT


def reached_from(node: Node) -> Callable[[Tensor], bool]:
    """Tells whether an autograd node passes a gradient to a tensor."""
    nodes: set[Node] = set()
    leaves = {id(leaf) for _, found in _walk([node], nodes) for leaf in found}
    return lambda tensor: id(tensor) in leaves or tensor.grad_fn in nodes


def _walk(waiting: list[Node], seen: set[Node]) -> list[tuple[Node, list[Tensor]]]:
    """Add the nodes below these to `seen`. Returns those that are custom or feed leaves, each with its leaves."""
    found = []
    leaf_node = leaf_node_class()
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


def _recompute(function: Callable[..., Any], known: set[int], hooks: list[Hook], *inputs: Any) -> Any:
    """A re-entrant checkpoint builds its graph only now, too late for the ranks to agree on a new weight."""
    with intercepted(hooks, partial(run_hook, [])):
        output = function(*inputs)
    allowed = known.union(map(id, inputs))
    token_shapes = {tensor.shape[:-1] for tensor in tensor_leaves(inputs) if tensor.ndim > 2}
    for _, leaves in _walk([tensor.grad_fn for tensor in tensor_leaves(output)], set()):
        for leaf in leaves:
            origin = origins.get(leaf, Origin.BROUGHT)
            is_made_here = origin is not Origin.BROUGHT or leaf.shape[:-1] in token_shapes
            if id(leaf) not in allowed and (isinstance(leaf, nn.Parameter) or not is_made_here):
                raise SpcoreError(
                    f"A layer under a re-entrant checkpoint uses a tensor of shape {list(leaf.shape)} that takes a "
                    "gradient and is not a parameter of the model, so spcore cannot average its gradient. Register "
                    "it on the model, or checkpoint with use_reentrant=False."
                )
    return output
