"""Refuses second derivatives, which the attention engine does not have.

torch's `once_differentiable` is not enough: `autograd.grad` prunes its error node, and the attention's part with it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from spcore.errors import SpcoreError


class _Refuse(torch.autograd.Function):
    """A copy of `value` that depends on `sources` in the graph, and raises if a backward pass reaches it."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, *sources: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise SpcoreError(
            "spcore computes no second derivatives, and a gradient made with create_graph=True is being "
            "differentiated. Detach it, or make the model's call inside spcore.unsplit(model)."
        )


def depending_on(sources: Iterable[Tensor]) -> Tensor:
    """A scalar that leads to all of `sources` in the graph, for many gradients to share."""
    return _Refuse.apply(torch.zeros((), device="cpu"), *sources)


def first_order(grad: Tensor | None, *sources: Tensor) -> Tensor | None:
    """For a gradient hook. Under `create_graph`, differentiating the result raises.

    `sources` are what the true gradient depends on, so that no choice of `inputs` can prune the refusal.
    """
    if grad is None or not torch.is_grad_enabled():  # in a backward pass, it is enabled only by `create_graph`
        return grad
    return _Refuse.apply(grad, *sources)
