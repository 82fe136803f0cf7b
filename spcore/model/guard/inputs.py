"""Made-up arguments for a probe, in the form of a real call's.

Only shapes are taken from the call, so every rank probes with the same values, whatever tokens it holds.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spcore.compat import transformers as compat
from spcore.kit.lazy import map_tensors
from spcore.model.hf.placeholder import carrier

# What integer and bool arguments (positions, ids, masks) hold for each token. Any table has these two rows.
FLAGS = (1, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0, 1, 1)
WHOLE = tuple(range(len(FLAGS)))
# Two shards of unequal length, out of order, that differ in every statistic of the flags. Neither has token 0 first.
SHARDS = ((8, 3, 12, 0, 6, 11, 2, 9), (5, 10, 1, 7, 4))
_HIDDEN_SCALE = 0.02  # small, so that the residual stream does not drown what a layer adds to it


@dataclass(frozen=True)
class Inputs:
    """arguments: a call's, by name. merge: how many rows make one token of the probe.

    from_end: where a shape could count the tokens in several dimensions, take the last rather than the first.
    """

    arguments: Mapping[str, Any]
    positional: int = 1
    merge: int = 1
    from_end: bool = True

    @property
    def hidden(self) -> Tensor:
        return self.arguments.get("hidden_states", next(iter(self.arguments.values())))

    @property
    def form(self) -> tuple[Any, ...]:
        """What, beside the module itself, may decide which code runs."""
        given = (name for name, value in self.arguments.items() if isinstance(value, Tensor | tuple))
        # A tensor with an entry for each batch row fits the shard's single row only while there is just one.
        tensors = (value for value in self.arguments.values() if isinstance(value, Tensor) and self.hidden.ndim == 3)
        return self.hidden.dtype, self.hidden.ndim, self.merge, *given, *(t.shape[:1] == (1,) for t in tensors)

    def make(self, seed: int, tokens: Sequence[int], poisoned: int | None = None) -> dict[str, Any]:
        """The arguments for `tokens` of the seed's whole sequence. The `poisoned` token's hidden state is NaN."""
        generator, hidden = torch.Generator().manual_seed(seed), self.hidden
        rows = hidden.shape[-2]

        def fill(tensor: Tensor) -> Tensor:
            if tensor.shape == (1, 1, 1, 1) and tensor.dtype == torch.bool:
                return carrier(tensor.device)
            if tensor.shape == (2,) and not tensor.is_floating_point() and tensor.tolist() == [0, rows]:
                return tensor.new_tensor([0, len(tokens)])  # the bounds of one sequence
            dim = hidden.ndim - 2 if tensor is hidden else self._token_dim(tensor, rows)
            if dim is None:
                return tensor
            shape = (len(WHOLE), self.merge, *tensor.shape[:dim], *tensor.shape[dim + 1 :])
            if tensor.is_floating_point() or tensor.is_complex():
                values = torch.randn(shape, generator=generator, device="cpu")
            else:
                values = torch.tensor(FLAGS, device="cpu").view(-1, *[1] * (len(shape) - 1)).expand(shape)
            if tensor is hidden:
                values *= _HIDDEN_SCALE
                if poisoned is not None:
                    values[poisoned] = torch.nan
            return values[list(tokens)].flatten(0, 1).movedim(0, dim).to(tensor.device, tensor.dtype).contiguous()

        return {
            name: None if name in compat.CACHE_ARGUMENTS else map_tensors(_detached(value), fill)
            for name, value in self.arguments.items()
        }

    def _token_dim(self, tensor: Tensor, rows: int) -> int | None:
        has_features = tensor.ndim > 2 and (tensor.is_floating_point() or tensor.is_complex())
        dims = [dim for dim, size in enumerate(tensor.shape[: -1 if has_features else None]) if size == rows]
        if self.hidden.ndim == 2:
            return 0 if 0 in dims else None
        if tensor.ndim > 1:
            dims = [dim for dim in dims if dim > 0] or dims  # the first counts batch rows
        return dims[-1 if self.from_end else 0] if dims else None


def _detached(value: Any) -> Any:
    """Layers hand each other tensors in containers that they share."""
    return copy.copy(value) if isinstance(value, MutableMapping | list) else value
