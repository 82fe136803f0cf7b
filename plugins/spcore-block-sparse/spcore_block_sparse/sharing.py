"""Keys and values that travel once, in one layer, and that later layers read too."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from spcore_block_sparse.holding import Held


class SharedKeys:
    """What a source layer has fetched or cached.

    A re-entrant checkpoint gives its layer a graph of its own, so no gradient can pass between it and another layer
    except through the hidden states. There a reader leaves its gradient here, and the source layer adds it to its own.

    Attributes:
        held: Which tokens these are.
        keys_and_values: `[m, G, 2 D]`.
        means: `[m, D]`, from which pools are chosen. None if no layer needs them.
    """

    def __init__(self, held: Held, keys_and_values: Tensor, means: Tensor | None) -> None:
        self.held = held
        self.keys_and_values = keys_and_values
        self.means = means
        self._source_is_reentrant = not torch.is_grad_enabled()
        self._reentrant_readers: set[int] = set()
        self._left_gradients: list[Tensor] = []  # at most one: their sum

    def add_readers_gradients_to(self, keys_and_values: Tensor) -> None:
        """For the source layer's own tensor, in its first pass and in any recomputation."""
        if keys_and_values.requires_grad:
            keys_and_values.register_hook(partial(_with_left_gradients, self._left_gradients))

    def read(self, layer: int, q: Tensor) -> tuple[Tensor, Tensor]:
        """The queries, and the keys and values, for a later layer to attend with."""
        if not torch.is_grad_enabled():  # if the layer is run again with gradients, this was a checkpoint's first pass
            self._reentrant_readers.add(layer)
            return q, self.keys_and_values
        if self._source_is_reentrant or layer in self._reentrant_readers:
            return _LeaveGradient.apply(q, self.keys_and_values.detach(), self._left_gradients)
        return q, self.keys_and_values


def _with_left_gradients(left: list[Tensor], grad: Tensor) -> Tensor:
    return grad + left.pop() if left else grad


class _LeaveGradient(torch.autograd.Function):
    """The queries pass through too, so that the backward pass runs this before it reaches an earlier layer."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, keys_and_values: Tensor, left: list[Tensor]) -> tuple[Tensor, Tensor]:
        ctx.left = left
        return q.view_as(q), keys_and_values.view_as(keys_and_values)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad: Tensor) -> tuple[Tensor, None, None]:
        ctx.left.append(_with_left_gradients(ctx.left, grad))
        return grad_q, None, None
