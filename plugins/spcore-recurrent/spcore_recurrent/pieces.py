"""transformers' PyTorch recurrences take time quadratic in the length to differentiate, so they get pieces."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
from torch import Tensor

Step = Callable[[list[Tensor], Tensor | None], tuple[Tensor, Tensor]]


def in_pieces(step: Step, inputs: list[Tensor], state: Tensor | None, length: int) -> tuple[Tensor, Tensor]:
    """`step(inputs, state) -> (out, state)`, on `length` tokens at a time. The inputs are `[batch, tokens, ...]`."""
    if inputs[0].shape[1] <= length:
        return step(inputs, state)
    outs = []
    for pieces in zip(*(tensor.split(length, dim=1) for tensor in inputs), strict=True):
        out, state = step(list(pieces), state)
        outs.append(out)
    assert state is not None
    return torch.cat(outs, dim=1), state


def is_loaded(kernel_module: str) -> bool:
    """Whether transformers has imported a fused kernel. A package that is installed may fail to load."""
    return kernel_module in sys.modules
