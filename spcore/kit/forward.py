"""What a plugin knows about the whole batch while a tower runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from spcore.attention.mask import Mask
from spcore.kit import documents
from spcore.kit.documents import Marks
from spcore.kit.family import Tower


@dataclass(eq=False)
class Forward:
    """One pass through a tower. The core makes it, and hands it to `Wrap.mask` and, as `Shard.forward`, to patches.

    Attributes:
        tower: The tower that is running.
        arguments: Those of the tower's own `forward`, by name. Emptied when the pass ends.
        shape: `(batch size, length)`, cached tokens included. A tower without a batch dimension has a batch size of 1.
        past: How many tokens of each batch row are in the cache already.
        masks: Those that transformers has built for this pass. The layout balances their work; a `Wrap` may add to
            them when it is asked about the first layer.
        memo: A place for a plugin to keep what it works out once a pass.
    """

    tower: Tower
    arguments: dict[str, Any]
    shape: tuple[int, int]
    past: int
    masks: list[Mask]
    _given: Marks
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
            if padding and self.real_tokens is not None:
                mask = mask.with_keys(self.real_tokens)
            self.memo[key] = mask
        return self.memo[key]
