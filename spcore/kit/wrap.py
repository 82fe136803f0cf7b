"""How a tower's layers get their arguments split: the default, and what a family may override."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from spcore.attention.mask import Mask
from spcore.kit import documents
from spcore.kit.family import Tower
from spcore.kit.lazy import map_tensors

if TYPE_CHECKING:
    from spcore.kit.shard import Shard


@dataclass(eq=False)
class Forward:
    """One pass through a tower.

    arguments: those of the tower's own `forward`, by name. Emptied when the pass ends.
    shape: `(rows, length)` of the whole batch, cached tokens included. A tower without a batch dimension has one row.
    past: how many tokens of each row are in the cache already.
    masks: those that transformers has built for this pass. The layout balances their work; a `Wrap` may add to them
        when it is asked about the first layer.
    memo: a place for a plugin to keep what it works out once a pass.
    """

    tower: Tower
    arguments: dict[str, Any]
    shape: tuple[int, int]
    past: int
    masks: list[Mask]
    _given: Mapping[str, Any]
    memo: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def documents(self) -> np.ndarray:
        """The lengths of the stretches of tokens that never see each other: batch rows and packed documents."""
        return documents.document_lengths(self._given, *self.shape)

    @cached_property
    def real_tokens(self) -> Tensor | None:
        """Bool for each token, false at padding; None if the caller gave no 2-D mask."""
        return documents.real_tokens(self._given, *self.shape)

    def default_mask(self, *, causal: bool, padding: bool = False) -> Mask:
        """Attention within each document; with `padding`, not to the keys that the caller's 2-D mask hides."""
        key = (Forward, causal, padding)
        if key not in self.memo:
            mask = Mask.sequences(self.documents, causal=causal)
            self.memo[key] = mask.with_keys(self.real_tokens) if padding and self.real_tokens is not None else mask
        return self.memo[key]


class Wrap:
    """The answer to `spcore_wrap`: subclass it. `arguments` are a layer's, by name.

    `ignored` names arguments of the attention function that are known to change nothing.
    """

    ignored: frozenset[str] = frozenset()

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        """The layer's mask, from its unsplit arguments; None to take the one that transformers passed.

        Return the same object for layers with the same mask. The core keeps packed documents apart in it.
        """
        return None

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        """This rank's arguments, other than the hidden states and the 4-D mask, which the core sees to.

        By default, every tensor that has an entry for each token is split.
        """
        return {name: map_tensors(value, shard.split_if_tokens) for name, value in arguments.items()}
