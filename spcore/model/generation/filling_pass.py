"""A split pass that fills the caller's own, empty `DynamicCache`.

Its owner may read it, save it or hand it to another model, on one rank alone. So it stays an ordinary cache with every
token's keys, and only the work of filling it is split.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from spcore.kit.lazy import Sharded
from spcore.kit.shard import Shard
from spcore.model.guard import custom_attention
from spcore.model.guard.hooks import user_hooks
from spcore.model.split.tower_pass import Cut

if TYPE_CHECKING:
    from spcore.model.entry.entry import Call
    from spcore.model.split.state import Parallel, SplitTower

WHY_WHOLE = (
    "Such a cache holds every token's keys. At most the filling of an empty DynamicCache is split, without gradients "
    "and hooks. Leave the cache out, and pass back the one that the model returns."
)


def can_fill(parallel: Parallel, module: nn.Module, cache: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether a call with this cache is sure to work split. One that is not runs whole, and is never refused."""
    if type(cache) is not DynamicCache or any(map(cache.get_seq_length, range(len(cache.layers)))):
        return False
    if torch.is_grad_enabled() or any(True for _ in user_hooks(module)):
        return False
    if arguments.get("output_attentions") or arguments.get("cu_seq_lens_q") is not None:
        return False
    patched = {inner for target in parallel.patches.targets if not target.is_backend for inner in target.instances}
    for tower in parallel.towers:
        config = getattr(tower.spec.module, "config", None)
        drops_out = module.training and bool(getattr(config, "attention_dropout", 0))
        if tower.spec.fallback or drops_out or getattr(config, "output_attentions", False):
            return False
        # A patched mixer may keep its keys in a way of its own.
        stores = tower.spec.kind == "text"
        if (stores and not patched.isdisjoint(tower.layers.modules())) or custom_attention.replaced_functions(tower):
            return False
    return True


class FillingCut(Cut):
    def __init__(self, call: Call, tower: SplitTower, arguments: dict[str, Any], cache: DynamicCache) -> None:
        super().__init__(call, tower, arguments)
        self._cache = cache

    def _given(self) -> dict[str, Any]:
        """As in transformers, a cached call is never packed."""
        return {name: value for name, value in super()._given().items() if name == "attention_mask"}

    def _split(self, shard: Shard, arguments: dict[str, Any], first: str, holders: list[str]) -> dict[str, Any]:
        split = super()._split(shard, arguments, first, holders)
        return {name: _Gathering(value, self) if value is self._cache else value for name, value in split.items()}


class _Gathering:
    """What a layer takes for the cache: it stores all ranks' entries, and hands the shard's own back."""

    def __init__(self, cache: DynamicCache, cut: Cut) -> None:
        self._cache, self._cut = cache, cut

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._cache.update(self._whole(keys), self._whole(values), *args, **kwargs)
        return keys, values

    def _whole(self, local: Tensor) -> Tensor:
        """`[1, heads, n, size]` -> `[batch, heads, length, size]`."""
        return Sharded.of(local[0].transpose(0, 1), self._cut.layout, self._cut.leading).whole().transpose(1, 2)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)
