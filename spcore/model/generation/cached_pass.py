"""A pass through a decoder that fills or extends a split cache.

The layers are given no cache, so attention receives only the new keys, and stores them itself. A prompt is split as
in training. A decoding step is too short to split: every rank runs it, and only the attention is shared.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from spcore.attention.cache.decoding import Turn, merge_outputs
from spcore.attention.cache.store import Store
from spcore.attention.config import AttentionConfig
from spcore.attention.cross import Source, config_under, results_on_own_keys
from spcore.attention.engine import Latent
from spcore.attention.kernels.dropout import derive_seed
from spcore.attention.mask import Mask
from spcore.compat import transformers as compat
from spcore.distributed.group import Group
from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError, UnsupportedModelError
from spcore.kit.attention_inputs import Keys, KeysAndValues
from spcore.kit.cache import LayerCache
from spcore.kit.documents import Marks, padding_only
from spcore.kit.shard import Shard, running_shard
from spcore.kit.wrap import Wrap
from spcore.model.generation.cached_memories import CachedMemories
from spcore.model.generation.patch_watch import PatchWatch
from spcore.model.generation.split_cache import SplitCache, unwrapped_cache
from spcore.model.guard.inputs import Inputs
from spcore.model.hf.placeholder import Placeholder, mask_behind, plain_placeholder
from spcore.model.patching.patches import patch_interceptor
from spcore.model.split.call import Call
from spcore.model.split.tower import SplitTower
from spcore.model.split.tower_pass import TowerPass
from spcore.nested import map_tensors

_FEW_TOKENS = 8  # new tokens a batch row, up to which reading the weights costs more than computing with them


class _SharedKeys(NamedTuple):
    """The new keys and values of a layer that later ones reuse. The `stores` keep their old entries until the end."""

    new: tuple[Tensor, ...]
    stores: list[Store]
    keep_from: int

    def are(self, tensors: tuple[Tensor, ...]) -> bool:
        return len(tensors) == len(self.new) and all(map(Tensor.is_set_to, tensors, self.new))


class CachedPass(TowerPass):
    """A `TowerPass` whose layout counts only the new tokens, while its masks count the cached ones too."""

    builds_cache = True
    _turn: Turn
    _placeholder: Tensor
    _memories: CachedMemories

    def __init__(self, call: Call, tower: SplitTower, arguments: dict[str, Any], cache: SplitCache) -> None:
        super().__init__(call, tower, arguments)
        _check_can_extend(cache, tower, call.parallel.group)
        self.past = cache.get_seq_length()
        self._cache = cache
        self._memories = CachedMemories(tower, call.parallel.group, call.graph, cache)
        self._attention_calls: Counter[int] = Counter()  # by layer, since one may attend several times
        self._step_masks: dict[Mask, Mask] = {}  # transformers' masks that `run_layer` has seen, and the layers' own
        self._shared: dict[int, _SharedKeys] = {}  # by the layer that has stored them

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with super().running():
                yield
            for shared in self._shared.values():
                for store in shared.stores:
                    store.forget(shared.keep_from)
        finally:
            self._shared.clear()
        if self.started:
            batch_size, length = self.forward.shape
            self._cache.rows = batch_size
            for layer in self._cache.layers:
                layer.length = length
            self._cache.intact = True

    def run_layer(self, index: int, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """In a decoding step, only the first layer with each mask takes the long way."""
        masks = [mask for mask in map(mask_behind, (*args, *kwargs.values())) if mask is not None]
        if len(masks) == 1 and masks[0] in self._step_masks:
            return self._run_decoding_layer(Shard(self, index, self._step_masks[masks[0]]), layer, args, kwargs)
        output = super().run_layer(index, layer, *args, **kwargs)
        if len(masks) == 1 and self._is_plain_decoding_step(layer):
            self._step_masks[masks[0]] = self._masks.within_documents(masks[0])
        return output

    def _is_plain_decoding_step(self, layer: nn.Module) -> bool:
        if not self.past or self.layout.size > 1 or type(self._tower.wrap) is not Wrap or torch.is_grad_enabled():
            return False
        if self._tower.spec.memory:
            return False
        if self._batch_size == 1:
            return True
        # Captured outputs would keep the joined rows, and a shape does not tell streams from tokens.
        return not compat.captured_outputs(layer) and self._tower.spec.stream_dim is None

    def _run_decoding_layer(self, shard: Shard, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Nothing is split. The batch's rows are only joined into one, and parted again."""
        has_one_row = self._batch_size == 1

        def prepared(value: Any) -> Any:
            if value is self._cache:
                return None
            if isinstance(value, Placeholder):
                return self._placeholder
            return value if has_one_row else map_tensors(value, shard.split_if_tokens)

        running_shard.value = shard
        output = layer(*map(prepared, args), **{name: prepared(value) for name, value in kwargs.items()})
        self._check_mixed(shard)
        shard.in_layer = False
        return output if has_one_row else map_tensors(output, partial(self._join, shard))

    def _describe_batch(self, hidden: Tensor) -> None:
        super()._describe_batch(hidden)
        self._placeholder = plain_placeholder(hidden.device)
        if self.past and self._batch_size != self._cache.rows:
            raise SpcoreError(
                f"The cache has {self._cache.rows} rows and the batch {self._batch_size}. Make them equal."
            )

    def _marks(self) -> Marks:
        marks = super()._marks()
        documents = len(marks.get("cu_seq_lens_q", ())) - 1
        if documents > self._batch_size:
            raise SpcoreError("Packed documents (cu_seq_lens_q) cannot be cached. Pass use_cache=False.")
        return padding_only(marks)

    def _choose_layout(self, first_mask: Mask | None, width: int) -> Layout:
        group = self._parallel.group
        new_tokens = self.token_shape[-1]
        if not self.past:
            layout = super()._choose_layout(first_mask, width)
        else:  # the cache, not the layout, balances the attention
            sharing = Group(None) if new_tokens <= _FEW_TOKENS or self._cache.joins_memory else group
            layout = Layout.contiguous(sharing, self._batch_size * new_tokens)
        self._turn = Turn(group, self._parallel.channel, layout, self._batch_size, self.past, new_tokens)
        self._cache.intact = False
        return layout

    def _split_arguments(
        self, shard: Shard, arguments: dict[str, Any], hidden_name: str, masks: list[str]
    ) -> dict[str, Any]:
        without_cache = {
            name: None if unwrapped_cache(value) is self._cache else value for name, value in arguments.items()
        }
        return super()._split_arguments(shard, without_cache, hidden_name, masks)

    def _call_layer(self, shard: Shard, layer: nn.Module, arguments: dict[str, Any], positional: int) -> Any:
        """The prompt's pass also finds out whether a patch stands in for a token mixer, and stores nothing."""
        if self.past:
            return super()._call_layer(shard, layer, arguments, positional)
        watch = PatchWatch(shard)
        with patch_interceptor.set_to(watch):
            output = super()._call_layer(shard, layer, arguments, positional)
        if watch.suspects:
            # A patch may want the shard only for a statistic or a table. Then the stock code is token-local.
            inputs = Inputs.of_layer(self._tower.spec, arguments, positional)
            if self._parallel.guard.may_mix_without(watch.suspects, self._tower.spec, layer, inputs):
                self._cache.uncached = f"The patch of {' or '.join(dict.fromkeys(watch.suspects))}"
        return output

    def _join(self, shard: Shard, local: Tensor) -> Tensor:
        if self.past and local.grad_fn is not None:
            local.register_hook(_refuse_gradient)
        if self.layout.size == 1 and self._batch_size == 1:
            return local
        return super()._join(shard, local)

    def attend(
        self, shard: Shard, q: Tensor, keys: Keys, mask: Mask, config: AttentionConfig, sinks: Tensor | None
    ) -> Tensor:
        if shard.cache is None:  # a checkpoint's recomputation
            return super().attend(shard, q, keys, mask, config, sinks)
        layer = self._cache.layers[shard.index]
        number = self._attention_calls[shard.index]
        self._attention_calls[shard.index] += 1
        keep_from = self._keep_from(layer.window)

        to_store = (keys.values.flatten(1)[:, None],) if isinstance(keys, Latent) else keys
        source = self._shared.get(self._cache.key_sources.get(shard.index, -1)) if number == 0 else None
        if source is not None and (0, 0) not in layer.stores:  # the prompt shows whether they really are the same
            if self.past:
                return self._attend_to_stores(q, keys, source.stores, mask, config, sinks)
            if source.are(to_store):
                return super().attend(shard, q, keys, mask, config, sinks)

        appends = [
            self._turn.append(layer.stores, (number, part), tensor, 0 if self.past else keep_from)
            for part, tensor in enumerate(to_store)
        ]
        stores = [store for store, _ in appends]
        is_shared = number == 0 and shard.index in self._cache.key_sources.values()
        if is_shared:
            self._shared[shard.index] = _SharedKeys(to_store, stores, keep_from)
        try:
            if not self.past:  # a prompt attends as in training, while its keys travel to their stores
                return super().attend(shard, q, keys, mask, config, sinks)
        finally:  # a transfer that is dropped would stall the next call's
            for _, finish in appends:
                finish()

        out = self._attend_to_stores(q, keys, stores, mask, config, sinks)
        if keep_from and not is_shared:
            for store in stores:
                store.forget(keep_from)
        return out

    def _keep_from(self, window: int | None) -> int:
        """The first position that the next call's window can reach. This call's own queries may need earlier ones."""
        _, length = self.forward.shape
        return max(length - window + 1, 0) if window else 0

    def _attend_to_stores(
        self, q: Tensor, keys: Keys, stores: list[Store], mask: Mask, config: AttentionConfig, sinks: Tensor | None
    ) -> Tensor:
        with torch.no_grad() if torch.is_grad_enabled() else nullcontext():  # entering `no_grad` takes time
            if isinstance(keys, Latent):
                k, v = keys.expand(stores[0].flat.reshape(-1, *keys.values.shape[1:]), *keys.weights)
            else:
                k, v = stores[0].flat, stores[1].flat
            return self._turn.attend(q, k, v, stores[0], mask, config, self.kernel(config, q.device), sinks)

    def attend_to_memory(
        self, shard: Shard, q: Tensor, keys: KeysAndValues, own: KeysAndValues | None, config: AttentionConfig
    ) -> Tensor:
        if shard.cache is None:  # a checkpoint's recomputation
            return super().attend_to_memory(shard, q, keys, own, config)
        keys = self._memories.keys_of(shard.index, keys)
        layer = self._cache.layers[shard.index]
        keep_from = self._keep_from(layer.window)
        stores = []
        for part, tensor in enumerate(own or ()):
            store, finish = self._turn.append(layer.stores, ("joint", part), tensor, 0 if self.past else keep_from)
            finish()
            stores.append(store)
            self._cache.joins_memory = True
        if not self.past:
            return super().attend_to_memory(shard, q, keys, own, config)

        with torch.no_grad():
            if self.layout.size > 1:
                return super().attend_to_memory(shard, q, keys, None, config)
            out = self._decode_with_memory(shard, q, keys, stores, config)
        for store in stores if keep_from else ():
            store.forget(keep_from)
        return out

    def _decode_with_memory(
        self, shard: Shard, q: Tensor, keys: KeysAndValues, stores: list[Store], config: AttentionConfig
    ) -> Tensor:
        """Every rank has all the queries, and attends to its share of the memory, and of the `stores` if any."""
        assert shard.memory is not None
        source = Source(*keys, shard.memory.layout, shard.memory.mask)
        seed = derive_seed(self.dropout_seed(config), self._turn.group.rank) if config.dropout else 0
        results = [results_on_own_keys(self._parallel.engine, q, self.layout, source, config, seed)]
        if stores:
            config = config_under(config, shard.mask)
            k, v = stores
            kernel = self.kernel(config, q.device)
            results.append(self._turn.results_on_own_keys(q, k.flat, v.flat, k, shard.mask, config, kernel))
        of_all_ranks = self._turn.channel.all_gather(torch.stack(results))
        return merge_outputs(of_all_ranks.flatten(0, 1)).to(q.dtype)

    def layer_cache(self, index: int) -> LayerCache:
        layer = self._cache.layers[index]
        return LayerCache(self._turn, layer.stores, layer.state)

    def note_uncached(self, mixer: nn.Module) -> None:
        self._cache.uncached = type(mixer).__name__


def _check_can_extend(cache: SplitCache, tower: SplitTower, group: Group) -> None:
    if (cache.rank, cache.ranks, len(cache.layers)) != (group.rank, group.size, len(tower.layers)):
        raise SpcoreError("The cache was made by another model, group or rank. Start from a new one.")
    if cache.uncached is not None:
        raise UnsupportedModelError(
            f"{cache.uncached} mixes tokens, but keeps nothing in `shard.cache`, so it would forget the earlier "
            "ones. Pass use_cache=False, or make its plugin store its state there."
        )
    if not cache.intact:
        raise SpcoreError("A call failed while it was extending this cache. Start from a new one.")


def _refuse_gradient(grad: Tensor) -> NoReturn:
    raise SpcoreError(
        "No gradient flows through a split cache. Train on the whole sequence, without a cache. A model that itself "
        "hands a cache from one tower to another cannot be trained split: call spcore.restore(model)."
    )
