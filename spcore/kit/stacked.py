"""The lazy tensor whose tokens come second: several split tensors, stacked along a new first dimension."""

from __future__ import annotations

from typing import TypeGuard

from torch import Tensor

from spcore.kit.lazy import Lazy, Sharded


class Stacked(Lazy):
    """A tensor `[streams, *token_shape, ...]`.

    Attributes:
        source: The same values as `[*token_shape, streams, ...]`. The model never sees it, so nothing changes it.
    """

    source: Sharded

    @classmethod
    def of(cls, source: Sharded) -> Stacked:
        dim = len(source.token_shape)
        shape = (source.shape[dim], *source.token_shape, *source.shape[dim + 1 :])
        stacked = cls.make(shape, source.dtype, source, lambda grad: grad.movedim(0, dim))
        stacked.source = source
        return stacked

    def _assemble(self) -> Tensor:
        source = self.source
        whole = source.token_layout.gather(source.local).movedim(1, 0)
        return whole.contiguous().unflatten(1, source.token_shape)


def is_stacked(value: object) -> TypeGuard[Stacked]:
    """Whether it is a `Stacked` that nothing has read."""
    return isinstance(value, Stacked) and value.is_split
