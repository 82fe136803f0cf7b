"""One call of an attention layer that has a window and compressed entries, on a shard."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Attention

from spcore import Shard, UnsupportedModelError
from spcore_deepseek_v4 import softmax
from spcore_deepseek_v4.fetching import Fetching
from spcore_deepseek_v4.pooling import Pooling
from spcore_deepseek_v4.tokens import RealTokens
from spcore_deepseek_v4.visiting import Visiting
from spcore_deepseek_v4.window import Window

Plan = TypeVar("Plan")


class CompressedAttention:
    """The steps that mix tokens. The stock modules reach them in order: `pool`, the indexer's two, and `attend`."""

    def __init__(self, shard: Shard, module: DeepseekV4Attention, device: torch.device) -> None:
        self._shard = shard
        self._name = type(module).__name__
        compressor = module.compressor
        assert compressor is not None
        real: RealTokens = shard.forward.memo[RealTokens]
        groups = (compressor.compress_rate, compressor.overlap_groups)
        width = module.config.sliding_window
        self._window = self._shared((Window, shard.mask, device), lambda: Window(shard, width, device))
        self._pooling = self._shared((Pooling, groups, device), lambda: Pooling(shard, real, *groups, device))

        # A prompt fills the cache, but attends as without one, so that it can be trained on.
        cache = shard.cache
        self._visiting = None if cache is None else Visiting(shard, cache, real, self._pooling)
        self._fetching = None
        if not shard.forward.past:
            self._fetching = self._shared((Fetching, groups), lambda: Fetching(shard, real, self._pooling))

        self._indices: Tensor | None = None
        self._steps_left = {"compressor", "attention"}
        if compressor.indexer is not None:
            self._steps_left |= {"indexer", "selection"}

    def pool(
        self, name: str, compress_kv: Callable[..., Any], kv: Tensor, gate: Tensor, position_bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        """See `Pooling.pool`. `name` is "compressor" or "indexer"."""
        self._steps_left.discard(name)
        return self._pooling.pool(self._shard, name, compress_kv, kv, gate, position_bias)

    def select(self, q: Tensor, weights: Tensor, keys: Tensor, k: int) -> None:
        """Choose each query's entries, by the indexer's `q [n, H, D]`, `weights [n, H]` and pooled `keys [m, D]`."""
        self._steps_left.discard("selection")
        if self._visiting is not None:
            self._visiting.append("indexer keys", keys)
        if self._fetching is not None:
            self._indices = self._fetching.select(self._shard, q, weights, keys, k)
        elif self._visiting is not None:
            self._indices = self._visiting.select("indexer keys", q, weights, k)

    def attend(self, q: Tensor, keys: Tensor, entries: Tensor, sinks: Tensor, scale: float, dropout: float) -> Tensor:
        """`[n, H, D]`, from the shard's `q [n, H, D]` and `keys [n, D]`, and this rank's `entries [m, D]`."""
        self._steps_left.discard("attention")
        self.check_done()
        shard = self._shard
        window = self._window.fetch(shard, keys)
        if self._visiting is not None:
            self._visiting.append("entries", entries)
        if self._fetching is not None:
            fetched = self._fetching.fetch(entries, self._indices)
            out, _ = softmax.attend(shard, q, [window, fetched], sinks, scale, dropout)
            return out

        assert self._visiting is not None
        with torch.no_grad():
            out, lse = softmax.attend(shard, q, [window], sinks, scale, dropout)
            merged, _ = softmax.merge(out, lse, *self._visiting.attend("entries", q, self._indices, scale, dropout))
        return merged.to(out.dtype)

    def check_done(self) -> None:
        if self._steps_left:
            steps = " and ".join(sorted(self._steps_left))
            raise UnsupportedModelError(
                f"{self._name} did not call transformers' own functions for its {steps}, so it would see one shard "
                "alone. Undo the change to that module, or write a plugin for it."
            )

    def _shared(self, key: Hashable, make: Callable[[], Plan]) -> Plan:
        """What all layers of the pass work out alike."""
        memo = self._shard.forward.memo
        if key not in memo:
            with self._shard.hidden_from_checkpoint():  # its recomputation will not repeat this
                memo[key] = make()
        return memo[key]
