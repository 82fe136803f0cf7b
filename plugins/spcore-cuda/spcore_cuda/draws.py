"""Dropout inside torch's fused ops. The backward op is given the Philox state that the forward op has returned."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spcore import Dropout


class Draws:
    """The dropout of one call of an op, which is the kernel `name`'s `number`-th in both passes."""

    def __init__(self, dropout: Dropout | None, name: str, number: int) -> None:
        self._dropout = dropout
        self._key = (name, number)
        self.probability = 0.0 if dropout is None else dropout.probability

    def forward(self, device: torch.device, op: Callable[[], Any], state_at: int) -> tuple[Tensor, Tensor]:
        """Run the op, and return its output and log-sum-exp. Its results have the state at `state_at` and after it."""
        if self._dropout is None:
            results = op()
        else:
            with self._dropout.seeded(device, *self._key):
                results = op()
            self._dropout.saved[self._key] = results[state_at], results[state_at + 1]
        return results[0], results[1]

    def state(self, unused: Tensor) -> tuple[Tensor, Tensor]:
        """The backward op's two arguments. Without dropout it reads neither, but wants tensors like `unused`."""
        return (unused, unused) if self._dropout is None else self._dropout.saved[self._key]
