"""Masks in which a query sees several ranges of keys, as a branch of a tree sees each branch that it grows from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from spcore.attention.mask import Mask
from spcore.attention.tiles import Tile


@dataclass(frozen=True, eq=False)
class BranchedMask(Mask):
    """The union of masks that have no pair in common. It is for the engine alone, which goes by its `parts`.

    Attributes:
        branches: Those parts. `lo` and `hi` are only the first one's.
    """

    branches: tuple[Mask, ...] = ()

    @classmethod
    def of(cls, parts: Sequence[Mask]) -> BranchedMask:
        return cls(parts[0].lo, parts[0].hi, branches=tuple(parts))

    @property
    def parts(self) -> tuple[Mask, ...]:
        return self.branches

    @cached_property
    def widths(self) -> np.ndarray:
        return np.sum([part.widths for part in self.parts], axis=0)

    @cached_property
    def work(self) -> np.ndarray:
        return np.r_[0, self.widths.cumsum()]

    @cached_property
    def tiles(self) -> tuple[Tile, ...]:
        """Part by part, and so not in query order."""
        return tuple(chain.from_iterable(part.tiles for part in self.parts))
