"""Made-up arguments for a probe, in the form of a real call's.

Only shapes are taken from the call, so every rank probes with the same values, whatever tokens it holds.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spcore.compat import transformers as compat
from spcore.kit.family import Tower
from spcore.model.hf.placeholder import has_placeholder_form, plain_placeholder
from spcore.model.patching.arguments import hidden_states_name
from spcore.nested import map_tensors

# What integer and bool arguments (positions, ids, masks) hold for each token. Any table has these two rows.
FLAGS = (1, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0, 1, 1)
# The probe's whole sequence.
WHOLE = tuple(range(len(FLAGS)))
# Two shards of unequal length, out of order, that differ in every statistic of the flags. Neither has token 0 first.
SHARDS = ((8, 3, 12, 0, 6, 11, 2, 9), (5, 10, 1, 7, 4))
# So many tokens of a memory belong to each of the probe's, which attends to them alone.
MEMORY_TOKENS = 3
_HIDDEN_SCALE = 0.02  # small, so that the residual stream does not drown what a layer adds to it


@dataclass(frozen=True)
class Inputs:
    """A real call's arguments, from which the probe's are made.

    Attributes:
        arguments: By name.
        positional: How many of them were passed by position.
        merge: How many of the module's input tokens make one token of the probe.
        from_end: Where a shape could count the tokens in several dimensions, take the last rather than the first.
        token_dim: The dimension of the hidden states that counts the tokens, from the end.
        memory: The name of the argument that the module attends to, if it has one.
    """

    arguments: Mapping[str, Any]
    positional: int = 1
    merge: int = 1
    from_end: bool = True
    token_dim: int = -2
    memory: str = ""

    @classmethod
    def of_layer(cls, tower: Tower, arguments: Mapping[str, Any], positional: int) -> Inputs:
        return cls(arguments, positional, token_dim=-3 if tower.stream_dim == 2 else -2, memory=tower.memory)

    @property
    def hidden(self) -> Tensor:
        return self.arguments[hidden_states_name(self.arguments)]

    @property
    def length(self) -> int:
        return self.hidden.shape[self.token_dim]

    @property
    def form(self) -> Hashable:
        """What, beside the module itself, may decide which code runs."""
        hidden = self.hidden
        given = tuple(name for name, value in self.arguments.items() if isinstance(value, Tensor | tuple))
        # A tensor with an entry for each batch row fits the shard's single row only while there is just one.
        has_one_row: tuple[bool, ...] = ()
        if hidden.ndim >= 3:
            has_one_row = tuple(
                value.shape[:1] == (1,) for value in self.arguments.values() if isinstance(value, Tensor)
            )
        return hidden.dtype, hidden.ndim, self.token_dim, self.merge, given, has_one_row

    def make(self, seed: int, tokens: Sequence[int], poisoned: int | None = None) -> dict[str, Any]:
        """The arguments for `tokens` of the seed's whole sequence. The `poisoned` token's hidden state is NaN."""
        generator = torch.Generator().manual_seed(seed)

        def make_up(real: Tensor) -> Tensor:
            return self._make_tensor(real, generator, tokens, poisoned)

        made: dict[str, Any] = {}
        for name, value in self.arguments.items():
            if name in compat.CACHE_ARGUMENTS:
                made[name] = None
            elif name == self.memory and isinstance(value, Tensor):
                made[name] = _make_memory(value, generator, tokens, poisoned)
            else:
                made[name] = map_tensors(_unshared(value), make_up)
        return made

    def _make_tensor(
        self, real: Tensor, generator: torch.Generator, tokens: Sequence[int], poisoned: int | None
    ) -> Tensor:
        is_hidden, real_length = real is self.hidden, self.length
        if has_placeholder_form(real):
            return plain_placeholder(real.device)
        if real.shape == (2,) and not real.is_floating_point() and real.tolist() == [0, real_length]:
            return real.new_tensor([0, len(tokens)])  # the bounds of one sequence
        dim = real.ndim + self.token_dim if is_hidden else self._token_dim(real, real_length)
        if dim is None:
            return real

        # Values for the whole sequence, tokens first, so that a token has the same ones in each selection.
        shape = (len(WHOLE), self.merge, *real.shape[:dim], *real.shape[dim + 1 :])
        if real.is_floating_point() or real.is_complex():
            values = torch.randn(shape, generator=generator, device="cpu")
        else:
            values = torch.tensor(FLAGS, device="cpu").view(-1, *[1] * (len(shape) - 1)).expand(shape)
        if is_hidden:
            values *= _HIDDEN_SCALE
            if poisoned is not None:
                values[poisoned] = torch.nan
        selected = values[list(tokens)].flatten(0, 1).movedim(0, dim)
        return selected.to(real.device, real.dtype).contiguous()

    def _token_dim(self, tensor: Tensor, length: int) -> int | None:
        """The dimension that counts the real call's `length` tokens, if any does."""
        has_features = tensor.ndim > 2 and (tensor.is_floating_point() or tensor.is_complex())
        sizes = tensor.shape[:-1] if has_features else tensor.shape
        dims = [dim for dim, size in enumerate(sizes) if size == length]
        if not dims:
            return None
        if self.hidden.ndim == 2:  # a tower without a batch dimension
            return 0 if 0 in dims else None
        if dims == [0, 1] and tensor.ndim == 2 and tensor.is_floating_point() and length > 1:
            return 0  # a table `[tokens, size]`, on a rank that happens to have as many tokens
        if len(dims) > 1 and dims[0] == 0:  # that one counts the batch's rows
            dims = dims[1:]
        return dims[-1] if self.from_end else dims[0]


def _make_memory(real: Tensor, generator: torch.Generator, tokens: Sequence[int], poisoned: int | None) -> Tensor:
    """`[1, MEMORY_TOKENS * len(tokens), features]`. So each experiment tries both sequences at once."""
    values = torch.randn((len(WHOLE), MEMORY_TOKENS, real.shape[-1]), generator=generator, device="cpu")
    if poisoned is not None:
        values[poisoned] = torch.nan
    return values[list(tokens)].flatten(0, 1)[None].to(real.device, real.dtype)


def _unshared(value: object) -> object:
    """Layers hand each other tensors in containers that they share, which a probe must not fill."""
    return copy.copy(value) if isinstance(value, MutableMapping | list) else value
