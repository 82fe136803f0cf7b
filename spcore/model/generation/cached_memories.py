"""A memory under a split cache. Its keys are computed once, and stay on the ranks that have computed them."""

from __future__ import annotations

from collections import Counter

from spcore.compat import conventions
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.kit.attention_inputs import KeysAndValues
from spcore.kit.shard import Shard
from spcore.model.generation.split_cache import SplitCache
from spcore.model.gradients.graph import CallGraph
from spcore.model.split.memories import Memories, SplitMemory
from spcore.model.split.tower import SplitTower


class CachedMemories(Memories):
    """Once the cache has the keys, a layer gets a single row of the memory, whose projections nothing reads."""

    def __init__(self, tower: SplitTower, group: Group, graph: CallGraph, cache: SplitCache) -> None:
        super().__init__(tower, group, graph)
        self._cache = cache
        self._stored = cache.memory
        self._calls: Counter[int] = Counter()  # by layer, since one may attend to the memory several times

    def keys_of(self, index: int, projected: KeysAndValues) -> KeysAndValues:
        """Stores the keys that a layer has projected from a new memory. For a cached one, returns the stored keys."""
        kept = self._cache.layers[index].memory
        number = self._calls[index]
        self._calls[index] += 1
        if self._stored is None:
            kept.append((projected[0].detach(), projected[1].detach()))
            return projected
        if number >= len(kept):
            raise SpcoreError(
                f"Layer {index} of {self._tower.label} was skipped when the cache was filled. "
                "Call model.eval(), and start from a new cache."
            )
        return kept[number]

    def _find(self, shard: Shard, whole: object) -> SplitMemory | None:
        if self._stored is None:
            return super()._find(shard, whole)
        name = self._tower.spec.memory
        if not conventions.is_image_memory(name):
            return None if whole is None else self._stored  # as in the stock model, its values no longer count
        if whole is not None:
            raise SpcoreError(
                f"A split cache cannot take further `{name}`. Pass all the images with the first call, or start from "
                "a new cache."
            )
        return self._stored

    def _split(self, shard: Shard, whole: object) -> SplitMemory:
        if self._cache.memory is not None:
            raise SpcoreError(
                f"The layers of {self._tower.label} attend to several memories, and a split cache holds one. "
                "Pass use_cache=False."
            )
        memory = super()._split(shard, whole)
        self._cache.memory = memory._replace(local=memory.local[:1].detach().clone())
        return memory
