"""A split pass that fills the caller's own, empty `DynamicCache`.

Its owner may read it, save it or hand it to another model, on one rank alone. So it stays an ordinary cache with every
token's keys, and only the work of filling it is split.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from spcore.attention.mask import Mask
from spcore.distributed.layout import Layout
from spcore.kit.documents import Marks, padding_only
from spcore.kit.lazy import Sharded
from spcore.kit.shard import Shard
from spcore.model.guard import custom_attention
from spcore.model.patching.hooks import user_hooks
from spcore.model.split.call import Call
from spcore.model.split.state import Parallel
from spcore.model.split.tower import SplitTower
from spcore.model.split.tower_pass import TowerPass

WHY_WHOLE = (
    "Such a cache holds every token's keys. At most the filling of an empty DynamicCache is split, without gradients, "
    "hooks and a family's patches. Leave the cache out, and pass back the one that the model returns."
)


def can_fill(parallel: Parallel, module: nn.Module, cache: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether a call with this cache is sure to work split. One that is not runs whole, and is never refused."""
    if type(cache) is not DynamicCache or _has_tokens(cache):
        return False
    if torch.is_grad_enabled() or list(user_hooks(module)):
        return False
    if arguments.get("output_attentions") or arguments.get("cu_seq_lens_q") is not None:
        return False
    targets = [target for target in parallel.patches.targets if not target.is_backend]
    if any(not target.instances for target in targets):  # a patched function, which any layer may call
        return False
    patched = {inner for target in targets for inner in target.instances}
    return all(_tower_can_fill(tower, patched) for tower in parallel.towers)


def _has_tokens(cache: DynamicCache) -> bool:
    """A layer that stores no keys, such as one that reuses another's, may have no length."""
    return any(layer.get_seq_length() for layer in cache.layers if hasattr(layer, "get_seq_length"))


def _tower_can_fill(tower: SplitTower, patched: set[nn.Module]) -> bool:
    config = getattr(tower.spec.module, "config", None)
    if tower.spec.fallback or tower.spec.memory or getattr(config, "output_attentions", False):
        return False
    # A patched mixer may keep its keys in a way of its own.
    if tower.spec.kind == "text" and not patched.isdisjoint(tower.layers.modules()):
        return False
    return custom_attention.replaced_functions(tower.spec) is None


class FillingPass(TowerPass):
    def __init__(self, call: Call, tower: SplitTower, arguments: dict[str, Any], cache: DynamicCache) -> None:
        super().__init__(call, tower, arguments)
        self._cache = cache

    def _marks(self) -> Marks:
        return padding_only(super()._marks())

    def _choose_layout(self, first_mask: Mask | None, width: int) -> Layout:
        layout = super()._choose_layout(first_mask, width)
        if self._parallel.options.share_prefixes and self._batch_size > 1:
            self._tower.record.note_unshared("It fills the caller's own cache. Leave that cache out.")
        return layout

    def _split_arguments(
        self, shard: Shard, arguments: dict[str, Any], hidden_name: str, masks: list[str]
    ) -> dict[str, Any]:
        split = super()._split_arguments(shard, arguments, hidden_name, masks)
        return {name: _GatheringCache(value, self) if value is self._cache else value for name, value in split.items()}


class _GatheringCache:
    """What a layer takes for the cache: it stores all ranks' entries, and hands the shard's own back."""

    def __init__(self, cache: DynamicCache, tower_pass: TowerPass) -> None:
        self._cache = cache
        self._pass = tower_pass

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._cache.update(self._whole(keys), self._whole(values), *args, **kwargs)
        return keys, values

    def _whole(self, local: Tensor) -> Tensor:
        """`[1, heads, n, size]` -> `[batch, heads, length, size]`."""
        tokens_first = local[0].transpose(0, 1)
        return Sharded.of(tokens_first, self._pass.layout, self._pass.token_shape).whole().transpose(1, 2)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)
