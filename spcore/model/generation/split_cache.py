"""A transformers cache of which each rank holds a share."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import Cache, CacheLayerMixin, DynamicCache, EncoderDecoderCache, PreTrainedConfig, PreTrainedModel

from spcore.attention.cache.store import Store
from spcore.compat import transformers as compat
from spcore.errors import SpcoreError
from spcore.model.patching.overrides import source_of
from spcore.model.split.memories import SplitMemory
from spcore.model.split.state import Parallel


def refuse_unsplit_use() -> NoReturn:
    raise SpcoreError(
        "This cache holds one rank's share, so only a split call of the model that made it can extend it. "
        "For an ordinary cache, run the model inside spcore.unsplit(model) from the first token. Do that too if the "
        "model itself hands its decoder's cache to another tower."
    )


class SplitLayer(CacheLayerMixin):
    """One layer of a `SplitCache`. `keys` and `values` are this rank's entries.

    Attributes:
        window: The layer's sliding window, if it has one.
        length: How many tokens of each batch row have been cached, on all ranks together.
        stores: What is split over the ranks. Attention has two, for its keys and its values.
        state: What every rank holds whole, such as a recurrent state.
        memory: For each cross-attention in the layer, this rank's keys and values, each `[rows, heads, size]`.
    """

    is_sliding = False  # masks always cover every position; the window only decides what is dropped
    is_croppable = False

    def __init__(self, window: int | None) -> None:
        self.window = window
        self.length = 0
        self.stores: dict[Hashable, Store] = {}
        self.state: dict[str, Tensor] = {}
        self.memory: list[tuple[Tensor, Tensor]] = []

    @property
    def keys(self) -> Tensor | None:
        return self._live(0)

    @property
    def values(self) -> Tensor | None:
        return self._live(1)

    @property
    def is_initialized(self) -> bool:
        return self.length > 0 and bool(self.stores or self.state or self.memory)

    def _live(self, index: int) -> Tensor | None:
        stores = list(self.stores.values())
        if not stores and self.memory:
            return self.memory[0][index].transpose(0, 1)[None]
        return stores[index].live if index < len(stores) else None

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse_unsplit_use()

    lazy_initialization = update

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_max_length(self) -> int:
        return -1

    get_max_cache_shape = get_max_length

    def reset(self) -> None:
        self.length = 0
        self.stores = {}
        self.state = {}
        self.memory = []

    def length_after_crop(self, tokens: int) -> int:
        """A crop keeps `tokens` positions, or, if that is negative, removes so many."""
        length = min(tokens, self.length) if tokens > 0 else max(self.length + tokens, 0)
        has_dropped_tokens = any(store.start > 0 for store in self.stores.values())
        if length < self.length and (self.state or has_dropped_tokens):
            raise SpcoreError(
                "A recurrent state or a full window cannot be rolled back. Deep-copy the cache beforehand."
            )
        return length

    def crop(self, tokens: int) -> None:
        self.length = self.length_after_crop(tokens)
        for store in self.stores.values():
            store.stop = self.length

    def reorder_cache(self, rows: Tensor) -> None:
        for store in self.stores.values():
            store.select_rows(rows)
        self.state = {name: tensor[rows.to(tensor.device)] for name, tensor in self.state.items()}


class SplitCache(Cache):
    """The cache that a split model returns, and that `generate` uses. Pass it back on the same rank.

    Each rank holds the keys and values of its share of the positions. It can be deep-copied, cropped and reordered
    like any transformers `Cache`. Only the model makes one.
    """

    max_cache_len = -1  # PEFT reads this from any cache but a `DynamicCache`

    def __init__(self, config: PreTrainedConfig, layers: int, rank: int, ranks: int) -> None:
        windows = [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=config).layers]
        super().__init__(layers=[SplitLayer(windows[i] if i < len(windows) else None) for i in range(layers)])
        self.key_sources = compat.key_sources(config)
        for index, layer in enumerate(self.layers):
            if index in self.key_sources:
                layer.supports_early_init = False  # it may stay empty, so `is_initialized` has to skip it
        self.rank, self.ranks = rank, ranks
        self.rows = 0  # the batch size
        self.intact = True  # false while a call extends it, and so for good if that call fails
        self.uncached: str | None = None  # a token mixer that has stored nothing
        self.memory: SplitMemory | None = None  # how the keys of cross-attention are split
        self.joins_memory = False  # whether they share a softmax with the cached tokens' own

    def __repr__(self) -> str:
        return f"SplitCache(tokens={self.get_seq_length()}, rows={self.rows}, ranks={self.ranks})"

    @property
    def self_attention_cache(self) -> SplitCache:
        """Itself: an encoder-decoder's code takes it for an `EncoderDecoderCache`."""
        return self

    def reset(self) -> None:
        super().reset()
        self.memory = None

    def __iter__(self) -> NoReturn:
        raise SpcoreError("A split cache has no whole keys and values. `cache.layers[i].keys` are this rank's entries.")

    def __getitem__(self, index: object) -> NoReturn:
        raise SpcoreError(
            "A split cache has no items. For the model's own kind of state, call it inside spcore.unsplit(model)."
        )

    def has_previous_state(self, *args: Any, **kwargs: Any) -> bool:
        return self.get_seq_length() > 0

    def crop(self, *args: int, **kwargs: int) -> None:
        (tokens,) = (*args, *kwargs.values())  # transformers' versions name it differently
        layers: list[SplitLayer] = self.layers
        for layer in layers:  # a refusal must leave every layer as it was
            layer.length_after_crop(tokens)
        for layer in layers:
            layer.crop(tokens)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if not self.rows:  # `generate` also makes a cache for a model that never fills one
            return
        index = beam_idx.cpu() if isinstance(beam_idx, Tensor) else beam_idx
        rows = torch.arange(self.rows)[index]  # row numbers, also from a list or a bool mask
        super().reorder_cache(rows)
        self.rows = len(rows)
        if self.memory is not None:  # its keys stay where they are
            self.memory = self.memory._replace(rows=self.memory.rows[rows.numpy()])

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.rows).repeat_interleave(repeats))

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SpcoreError("Assisted decoding cannot continue from a split cache. Call generate without the cache.")


def unwrapped_cache(cache: Any) -> Any:
    """A decoder may put its split cache into an `EncoderDecoderCache`, whose other half stays empty."""
    if isinstance(cache, EncoderDecoderCache) and isinstance(cache.self_attention_cache, SplitCache):
        return cache.self_attention_cache
    return cache


def new_cache(parallel: Parallel, module: nn.Module) -> SplitCache | None:
    """An empty cache for the decoder inside `module`; None unless it has exactly one."""
    inside = set(map(source_of, module.modules()))
    decoders = [tower for tower in parallel.towers if tower.spec.kind == "text" and tower.spec.module in inside]
    if len(decoders) > 1 and isinstance(module, PreTrainedModel) and module.config.is_encoder_decoder:
        in_decoder = set(map(source_of, _decoder_of(module).modules()))
        decoders = [tower for tower in decoders if tower.spec.module in in_decoder]
    if len(decoders) != 1:
        return None
    (decoder,) = decoders
    config = compat.real_config(decoder.spec.module.config)
    return SplitCache(config, len(decoder.layers), parallel.group.rank, parallel.group.size)


def _decoder_of(model: nn.Module) -> nn.Module:
    """`get_decoder` of a multimodal model may give a language model that still has an encoder."""
    decoder = model.get_decoder() if isinstance(model, PreTrainedModel) else model
    return model if decoder is model else _decoder_of(decoder)
