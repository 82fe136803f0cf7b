"""The pass that fills an empty split cache from prompts with shared prefixes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from spcore.attention.cache.decoding import Turn
from spcore.attention.cache.shared_store import SharedPrompts, SharedStore
from spcore.attention.cache.store import Store
from spcore.attention.mask import Mask
from spcore.distributed.layout import Layout
from spcore.model.generation.cached_pass import CachedPass
from spcore.model.sharing.shared_pass import SharedPass


@dataclass(frozen=True, kw_only=True)
class _SharedTurn(Turn):
    """Its layout is that of the `nodes [batch, length]`."""

    nodes: np.ndarray
    _prompts: dict[int, SharedPrompts] = field(default_factory=dict)  # by the first position that a layer keeps

    def append(
        self, stores: dict[Hashable, Store], name: Hashable, local: Tensor, keep_from: int = 0
    ) -> tuple[Store, Callable[[], None]]:
        if keep_from not in self._prompts:
            self._prompts[keep_from] = SharedPrompts.of(self.nodes, self.layout, keep_from)
        stores[name] = SharedStore(self._prompts[keep_from], local)
        return stores[name], lambda: None


class SharedPromptPass(CachedPass, SharedPass):
    """Later steps are plain `CachedPass`es: the stores know what they share."""

    def _choose_layout(self, first_mask: Mask | None, width: int) -> Layout:
        layout = super()._choose_layout(first_mask, width)
        if self.sharing is not None:
            turn, nodes = self._turn, self.sharing.tree.nodes.reshape(self.forward.shape)
            self._turn = _SharedTurn(turn.group, turn.channel, layout, turn.rows, turn.past, turn.count, nodes=nodes)
        return layout
