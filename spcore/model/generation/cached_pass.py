"""A pass through a decoder that fills or extends a split cache.

The layers are given no cache, so attention receives only the new keys, and stores them itself. A prompt is split as
in training. A decoding step is too short to split: every rank runs it, and only the attention is shared.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from spcore.attention.cache.decoding import Turn
from spcore.attention.config import AttentionConfig
from spcore.attention.engine import Latent
from spcore.attention.mask import Mask
from spcore.compat import transformers as compat
from spcore.distributed.group import Group
from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError, UnsupportedModelError
from spcore.kit.cache import LayerCache
from spcore.kit.lazy import map_tensors
from spcore.kit.shard import Shard
from spcore.kit.wrap import Wrap
from spcore.model.generation.split_cache import SplitCache
from spcore.model.hf.placeholder import Placeholder, carried_mask, carrier
from spcore.model.scope import scope
from spcore.model.split.tower_pass import Cut

if TYPE_CHECKING:
    from spcore.model.entry.entry import Call
    from spcore.model.split.state import SplitTower

_FEW_TOKENS = 8  # new tokens a row, up to which reading the weights costs more than computing with them


class CachedCut(Cut):
    turn: Turn
    builds_cache = True

    def __init__(self, call: Call, tower: SplitTower, arguments: dict[str, Any], cache: SplitCache) -> None:
        super().__init__(call, tower, arguments)
        group = self.parallel.group
        if (cache.rank, cache.ranks, len(cache.layers)) != (group.rank, group.size, len(tower.layers)):
            raise SpcoreError("The cache was made by another model, group or rank. Start from a new one.")
        if cache.uncached is not None:
            raise UnsupportedModelError(
                f"{cache.uncached} mixes tokens, but keeps nothing in `shard.cache`, so it would forget the earlier "
                "ones. Pass use_cache=False, or make its plugin store its state there."
            )
        if not cache.intact:
            raise SpcoreError("A call failed while it was extending this cache. Start from a new one.")
        self.cache, self.past = cache, cache.get_seq_length()
        self._uses: Counter[int] = Counter()
        self._step_masks: dict[Mask, Mask] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running():
            yield
        if self.started:
            self.cache.rows, length = self.forward.shape
            for layer in self.cache.layers:
                layer.length = length
            self.cache.intact = True

    def layer_cache(self, index: int) -> LayerCache:
        layer = self.cache.layers[index]
        return LayerCache(self.turn, layer.stores, layer.state)

    def note_uncached(self, mixer: nn.Module) -> None:
        self.cache.uncached = type(mixer).__name__

    def attend(
        self, shard: Shard, q: Tensor, keys: Any, mask: Mask, config: AttentionConfig, sinks: Tensor | None
    ) -> Tensor:
        carried = (keys.values.flatten(1)[:, None],) if isinstance(keys, Latent) else keys
        if shard.cache is None:
            return super().attend(shard, q, keys, mask, config, sinks)
        layer, use = self.cache.layers[shard.index], self._uses[shard.index]
        self._uses[shard.index] += 1
        keep_from = max(self.forward.shape[1] - layer.window + 1, 0) if layer.window else 0
        appends = [
            self.turn.append(layer.stores, (use, i), t, 0 if self.past else keep_from) for i, t in enumerate(carried)
        ]
        # A prompt attends as in training, while its keys travel to their stores.
        try:
            out = None if self.past else super().attend(shard, q, keys, mask, config, sinks)
        finally:  # a transfer that is dropped would stall the next call's
            for _, finish in appends:
                finish()
        if out is not None:
            return out
        stores = [store for store, _ in appends]
        with torch.no_grad() if torch.is_grad_enabled() else nullcontext():
            if isinstance(keys, Latent):
                k, v = keys.expand(stores[0].flat.reshape(-1, *keys.values.shape[1:]), *keys.weights)
            else:
                k, v = stores[0].flat, stores[1].flat
            out = self.turn.attend(q, k, v, stores[0], mask, config, shard.kernel(config, q.device), sinks)
        if keep_from:
            for store in stores:
                store.forget(keep_from)
        return out

    def _run_layer(self, index: int, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """A decoding step splits nothing. Once a mask has been seen, its layers only get their rows joined."""
        masks = [mask for value in (*args, *kwargs.values()) if (mask := carried_mask(value)) is not None]
        known = self._step_masks.get(masks[0]) if len(masks) == 1 else None
        if known is None:
            output = super()._run_layer(index, layer, *args, **kwargs)
            if len(masks) == 1 and self._is_plain_step(layer):
                self._step_masks[masks[0]] = self._within_documents(masks[0])
            return output
        scope.shard = shard = Shard(self, index, known)
        one_row = self.turn.rows == 1

        def prepared(value: Any) -> Any:
            if value is self.cache:
                return None
            if isinstance(value, Placeholder):
                return self._carrier
            return value if one_row else map_tensors(value, shard.split_if_tokens)

        output = layer(*map(prepared, args), **{name: prepared(value) for name, value in kwargs.items()})
        self._check_mixed(shard)
        shard.in_layer = False
        return output if one_row else map_tensors(output, partial(self._join, shard))

    def _is_plain_step(self, layer: nn.Module) -> bool:
        if not self.past or self.layout.size > 1 or type(self.tower.wrap) is not Wrap or torch.is_grad_enabled():
            return False
        return self.turn.rows == 1 or not compat.captured_outputs(layer)  # those would keep the joined rows

    def _without_cache(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: None if value is self.cache else value for name, value in arguments.items()}

    def _describe(self, hidden: Tensor) -> None:
        super()._describe(hidden)
        self._carrier = carrier(hidden.device)
        if self.past and self.forward.shape[0] != self.cache.rows:
            raise SpcoreError(
                f"The cache has {self.cache.rows} rows and the batch {self.forward.shape[0]}. Make them equal."
            )

    def _given(self) -> dict[str, Any]:
        # As in transformers, a cached call is never packed: the next step could not tell the documents apart.
        given = super()._given()
        if len(given.get("cu_seq_lens_q", ())) > (1, *self.leading)[-2] + 1:
            raise SpcoreError("Packed documents (cu_seq_lens_q) cannot be cached. Pass use_cache=False.")
        return {name: value for name, value in given.items() if name == "attention_mask"}

    def _lay_out(self, first: Mask | None, width: int) -> None:
        group, (rows, length) = self.parallel.group, self.forward.shape
        count = length - self.past
        if self.past:  # the cache, not the layout, balances the attention
            self.layout = Layout.contiguous(Group(None) if count <= _FEW_TOKENS else group, rows * count)
            self.started = True
        else:
            super()._lay_out(first, width)
        self.turn = Turn(group, self.parallel.channel, self.layout, rows, self.past, count)
        self.cache.intact = False

    def _dense(self, value: Any) -> Mask:
        if self.past:
            raise SpcoreError("A 4-D mask cannot be used to continue from a split cache. Pass a 2-D mask.")
        return super()._dense(value)

    def _split(self, shard: Shard, arguments: dict[str, Any], first: str, holders: list[str]) -> dict[str, Any]:
        return super()._split(shard, self._without_cache(arguments), first, holders)

    def _join(self, shard: Shard, tensor: Tensor) -> Tensor:
        if self.past and tensor.grad_fn is not None:
            tensor.register_hook(_refuse_gradient)
        return tensor if self.layout.size == 1 and self.turn.rows == 1 else super()._join(shard, tensor)


def _refuse_gradient(grad: Tensor) -> NoReturn:
    raise SpcoreError("No gradient flows through a split cache. Train on the whole sequence, without a cache.")
