"""What a token mixer with an exchange of its own keeps between the calls of a generation."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from torch import Tensor

from spcore.attention.cache.decoding import Turn
from spcore.attention.cache.store import Store


class LayerCache:
    """`Shard.cache`: one layer's part of a split cache, during one call.

    With tokens cached already (`Forward.past`) and only a few new ones, every rank runs all of those: the shard's
    layout then has one rank. The methods here always work over the model's whole group, and take no gradient.
    """

    def __init__(self, turn: Turn, stores: dict[Hashable, Store], state: dict[str, Tensor]) -> None:
        self._turn = turn
        self._stores = stores
        self._state = state

    @property
    def state(self) -> dict[str, Tensor]:
        """Small tensors, equal on all ranks, with the batch rows first (beam search reorders them)."""
        return self._state

    def numbers(self, tokens: Tensor) -> Tensor:
        """Turn the layout's numbers, which count only new tokens, into the mask's, which count cached ones too."""
        return self._turn.numbers(tokens)  # type: ignore[arg-type,return-value]

    def append(self, name: str, local: Tensor) -> tuple[Tensor, Tensor]:
        """Store the shard's `[n, heads, size]`. Returns this rank's entries and their numbers (-1: no token)."""
        store, finish = self._turn.append(self._stores, name, local)
        finish()
        return store.flat, store.numbers(self._turn.length)

    def ranges(self, name: str, lo: np.ndarray, hi: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of this rank's entries hold the tokens `lo .. hi`, each range within a batch row. All on the host."""
        store, length = self._stores[name], self._turn.length
        row = lo // length
        return store.slot(row, lo - row * length), store.slot(row, hi - row * length)

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, of one shape, as `[ranks, ...]`."""
        return self._turn.channel.all_gather(tensor.detach())
