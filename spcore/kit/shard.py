"""What a layer, and the patches that run in it, know about this rank's tokens."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import cast

import torch
from torch import Tensor

from spcore.attention.bias import kind_for_heads
from spcore.attention.config import AttentionConfig
from spcore.attention.engine import Latent
from spcore.attention.kernels.contract import Kernel, compute_dtype, without_autocast
from spcore.attention.kernels.dropout import Dropout, answering_rank, derive_seed, local_dropout
from spcore.attention.kernels.indexer import Indexer, Ranges, Selection, indexer_config
from spcore.attention.kernels.sparse import attend_sparse, sparse_config
from spcore.attention.mask import Mask
from spcore.attention.memory import Memory
from spcore.compat.torch import in_backward
from spcore.distributed.layout import Layout
from spcore.distributed.selective import hidden_from_checkpoint
from spcore.errors import SpcoreError
from spcore.kit.attention_inputs import cast_keys, cast_pair, cast_to, config_of, sinks_by_head
from spcore.kit.cache import LayerCache
from spcore.kit.forward import Forward
from spcore.kit.lazy import Lazy, Sharded, assemble, is_shard
from spcore.kit.running_pass import RunningPass
from spcore.thread_value import ThreadValue


class Shard:
    """This rank's part in one call of one layer. A patch or a hook gets it from `current_shard`.

    The layer sees the rank's `n = layout.rows` tokens, from all batch rows, as one row: `[1, n, ...]`, or `[n, ...]`
    in a tower without a batch dimension.
    """

    def __init__(self, tower_pass: RunningPass[Shard], index: int, given_mask: Mask | None) -> None:
        # These are the core's own bookkeeping. The properties and the methods are what is public.
        self.tower_pass = tower_pass
        self.index = index  # of the layer
        self.given_mask = given_mask  # from transformers, the caller or the plugin's `Wrap`
        self.implied_causal: bool | None = None  # see `compat.transformers.left_to_the_module`
        self.has_segments = False  # whether `given_mask` stands for the layer's `cu_seqlens`
        self.memory: Memory | None = None  # what the layer's cross-attention reads
        self.in_layer = True  # false once the layer has returned
        self.mixed = False  # whether anything in the layer has taken notice of the split
        self.records_graph = False  # whether its token mixers ran with gradients on
        self.in_mixer = False  # whether one of the tower's listed token mixers is running
        self.cache_uses = 0
        self.cache_uses_outside_mixers = 0

    @property
    def layout(self) -> Layout:
        """Which rank holds which tokens, and the exchanges between them."""
        return self.tower_pass.layout

    @property
    def forward(self) -> Forward:
        """The pass through the tower: the whole batch's shape, documents and padding."""
        return self.tower_pass.forward

    @property
    def mask(self) -> Mask:
        """The layer's mask. Without one: each document, causal in a text tower, less the padding."""
        if self.given_mask is not None:
            return self.given_mask
        return self.forward.default_mask(causal=self.forward.tower.kind == "text", padding=True)

    @property
    def cache(self) -> LayerCache | None:
        """The layer's cache in a call that builds or extends one, else None. `attention` stores its own keys there."""
        self.cache_uses += 1
        if not self.in_mixer:
            self.cache_uses_outside_mixers += 1
        if in_backward():  # a checkpoint computes the layer again, and its tokens are stored already
            return None
        return self.tower_pass.layer_cache(self.index)

    def split(self, whole: Tensor, dim: int = 0) -> Tensor:
        """This rank's part of a tensor whose `(batch size or 1, length)` dimensions start at `dim`.

        They become `(1, n)`. In a tower without a batch dimension, `dim` alone counts the tokens.
        """
        layout, token_shape = self.layout, self.tower_pass.token_shape
        has_batch = len(token_shape) == 2
        # On a single rank, and in a decoding step, the shard is all the batch's rows joined into one.
        is_only_joined = layout.size == 1 and not isinstance(whole, Lazy)
        if is_only_joined and whole.shape[dim : dim + len(token_shape)] == token_shape:
            if has_batch and token_shape[0] > 1:
                return whole.flatten(dim, dim + 1).unsqueeze(dim)
            return whole

        local = None
        if is_shard(whole) and whole.token_layout is layout and dim == 0:
            local = whole.local
        elif isinstance(whole, Lazy) and dim == 0:
            local = whole.on(layout, token_shape)
        if local is None:
            local = self._take_from_whole(whole, dim)
        return local.unsqueeze(dim) if has_batch else local

    def _take_from_whole(self, whole: Tensor, dim: int) -> Tensor:
        layout, token_shape = self.layout, self.tower_pass.token_shape
        if len(token_shape) == 1 or whole.shape[dim] == token_shape[0]:
            tokens_first = whole.flatten(dim, dim + len(token_shape) - 1).movedim(dim, 0)
            return layout.split(tokens_first).movedim(0, dim)
        # One row serves the whole batch, as a rotary table does.
        positions = layout.tokens(whole.device) % token_shape[1]
        return whole.squeeze(dim).index_select(dim, positions)

    def split_if_tokens(self, tensor: Tensor) -> Tensor:
        """`split`, if the tensor's shape shows an entry for each token; otherwise the tensor itself."""
        if isinstance(tensor, Sharded) and tensor.token_layout is self.layout:
            return self.split(tensor)
        splits = self.tower_pass.splits
        if id(tensor) not in splits:
            splits[id(tensor)] = (tensor, self._split_by_shape(tensor))
        _, local = splits[id(tensor)]
        return local

    def _split_by_shape(self, tensor: Tensor) -> Tensor:
        shape, token_shape = tensor.shape, self.tower_pass.token_shape
        if len(token_shape) == 1:
            return self.split(tensor) if shape[:1] == token_shape else assemble(tensor)
        dim = token_dim(tensor, token_shape)
        if dim is not None:
            return self.split(tensor, dim)
        if shape[:1] == token_shape[1:]:
            return self.split(tensor[None])[0]
        return assemble(tensor)

    def gather(self, local: Tensor) -> Tensor:
        """The inverse of `split`. Nothing travels unless the result is read, and `split` does not read it."""
        layout, token_shape = self.layout, self.tower_pass.token_shape
        if len(token_shape) == 1:
            return Sharded.of(local, layout, token_shape)
        # On one rank, hidden states can do without the lazy tensor. With any other tensor, it tells
        # `split_if_tokens` where the tokens are.
        if layout.size == 1 and local.ndim == 3 and local.is_floating_point():
            return local if token_shape[0] == 1 else local.squeeze(0).unflatten(0, token_shape)
        return Sharded.of(local.squeeze(0), layout, token_shape)

    def kernel(self, config: AttentionConfig, device: torch.device) -> Kernel:
        """The kernel that the backends offer, for a token mixer with an exchange of its own."""
        return self.tower_pass.kernel(config, device)

    def dropout(self, config: AttentionConfig) -> Dropout | None:
        """New draws, as `Work.dropout` for one call of a `kernel` and its backward pass. None if the config has none.

        Call it outside `hidden_from_checkpoint`. A checkpoint's recomputation gets the same draws again.
        """
        if not config.dropout:
            return None
        seed = derive_seed(self.tower_pass.dropout_seed(config), self.layout.rank, answering_rank.value)
        return local_dropout(config.dropout, seed)

    def hidden_from_checkpoint(self) -> AbstractContextManager[None]:
        """The context in which to run a `kernel`'s forward pass, and to merge its pieces.

        A selective checkpoint hands the results that it has kept to the recomputation. Kernels overwrite theirs, so the
        gradients would be wrong. In this context it can keep only the results of fused attention ops, as copies.
        """
        return hidden_from_checkpoint(but_attention=True)

    @torch.compiler.disable
    def attention(
        self,
        q: Tensor,
        keys: tuple[Tensor, Tensor] | Latent,
        *,
        mask: Mask | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """Attention of this rank's queries over all ranks' tokens. Every rank must call it.

        Args:
            q: `[n, H, D]`.
            keys: `(k [n, G, D], v [n, G, Dv])`, or a `Latent` that expands to them.
            mask: By default, the layer's.
            scale: Of the scores. By default, `D ** -0.5`.
            softcap: The scores become `softcap * tanh(scores / softcap)`.
            sinks: `[H]`, a score for each head that takes part in the softmax and has no value.
            dropout: The probability with which an attention weight is dropped. Pass 0 in evaluation.

        Returns:
            `[n, H, Dv]`.
        """
        self.mixed = True
        if mask is None:
            mask = self.mask
        dtype = compute_dtype(q)
        q, keys = cast_to(q, dtype), cast_keys(keys, dtype)
        heads = q.shape[1]
        sinks = sinks_by_head(sinks, heads)
        config = config_of(
            q,
            keys,
            scale,
            softcap,
            sinks=sinks is not None,
            bias=mask.bias is not None,
            learned_bias=kind_for_heads(mask.learned_bias, heads),
            implementation=self.tower_pass.implementation,
            dropout=dropout,
            **mask.nearest_config,
        )
        return self.tower_pass.attend(self, q, keys, mask, config, sinks)

    @torch.compiler.disable
    def cross_attention(
        self,
        q: Tensor,
        keys: tuple[Tensor, Tensor],
        *,
        own_keys: tuple[Tensor, Tensor] | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """Attention of this rank's queries over all of the layer's `Tower.memory`. Every rank must call it.

        A cache keeps the keys of the first call, and later ones get a memory of a row or two, which does not count.

        Args:
            q: `[n, H, D]`.
            keys: `(k [m, G, D], v [m, G, Dv])`, from the `m` rows of the memory that the layer was given.
            own_keys: `(k [n, G, D], v [n, G, Dv])`, if the layer's own tokens join the same softmax, under its mask.
            scale: Of the scores. By default, `D ** -0.5`.
            softcap: The scores become `softcap * tanh(scores / softcap)`.
            dropout: The probability with which an attention weight is dropped. Pass 0 in evaluation.

        Returns:
            `[n, H, Dv]`.
        """
        self.mixed = True
        if self.memory is None or len(keys[0]) != self.memory.rows:
            raise SpcoreError(
                "These keys are not those of the layer's memory. Name that argument in `Tower.memory`, and give a key "
                "for each of its rows."
            )
        dtype = compute_dtype(q)
        q, keys = cast_to(q, dtype), cast_pair(keys, dtype)
        own = None if own_keys is None else cast_pair(own_keys, dtype)
        config = config_of(q, keys, scale, softcap, implementation=self.tower_pass.implementation, dropout=dropout)
        return self.tower_pass.attend_to_memory(self, q, keys, own, config)

    @torch.compiler.disable
    def sparse_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | int,
        indices: Tensor,
        *,
        scale: float | None = None,
        sinks: Tensor | None = None,
        dropout: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        """Attention of each query to the keys that it names, all of which this rank holds. Nothing travels.

        Args:
            q: `[n, H, D]`.
            k: `[m, G, D]`.
            v: `[m, G, Dv]`. A number `Dv` means the first channels of `k`, as with a latent, which kernels then read
                only once.
            indices: `[n, top_k]`, rows of `k` and `v`; -1 is none.
            scale: Of the scores. By default, `D ** -0.5`.
            sinks: `[H]`, a score for each head that takes part in the softmax and has no value.
            dropout: The probability with which an attention weight is dropped. Each call makes new draws.

        Returns:
            `out [n, H, Dv]`, and `lse [n, H]`, which counts the sinks and takes no gradient.
        """
        dtype = compute_dtype(q)
        q, k = q.to(dtype), k.to(dtype)
        if isinstance(v, int):
            if not 0 < v <= k.shape[-1]:
                raise SpcoreError(f"The keys have {k.shape[-1]} channels, so the values cannot be their first {v}.")
            values = k[..., :v]
        else:
            values = v.to(dtype)
        config = sparse_config(q, k, values, indices, scale, dropout)
        sinks = sinks_by_head(sinks, config.heads)
        kernel = self.kernel(config, q.device)
        draws = self.dropout(config)
        return attend_sparse(kernel, config, q, k, values, indices, tied=isinstance(v, int), sinks=sinks, dropout=draws)

    @torch.compiler.disable
    @torch.no_grad()
    def top_keys(
        self, q: Tensor, weights: Tensor, keys: Tensor, ranges: Ranges, top_k: int, *, needs_scores: bool = False
    ) -> Selection | None:
        """Run a backend's indexer, which scores a key as the sum over heads of `weights * relu(q . key)`.

        Args:
            q: `[n, H, D]`.
            weights: `[n, H]`.
            keys: `[m, D]`, which this rank holds.
            ranges: Query `i` scores the rows `ranges[0][i] .. ranges[1][i]` of `keys`.
            top_k: How many to choose for each query.
            needs_scores: Without it, the scores may be None.

        Returns:
            The best rows `[n, top_k]` (-1: none) and their scores. None if no backend has an indexer, or if there are
                no queries or no keys.
        """
        dtype = compute_dtype(q)
        q, weights, keys = q.to(dtype), weights.float(), keys.to(dtype)
        config = indexer_config(q, weights, keys, ranges, top_k)
        if not len(q) or not len(keys):
            return None
        indexer = cast(Indexer, self.kernel(config, q.device))
        q, weights, keys = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (q, weights, keys))
        with without_autocast(q):
            return indexer.top_keys(q, weights, keys, ranges, top_k, needs_scores)


def token_dim(tensor: Tensor, token_shape: tuple[int, ...]) -> int | None:
    """Where a tensor's `(batch size or 1, length)` dimensions start, if it has them."""
    shape = tensor.shape
    batch_size, length = token_shape
    # Features end a float tensor, as in [3, batch, length, size]; an integer one may end at the tokens.
    likeliest = tensor.ndim - (3 if tensor.is_floating_point() or tensor.dtype.is_complex else 2)
    for dim in (likeliest, *range(tensor.ndim - 1)):
        if dim >= 0 and shape[dim] in (1, batch_size) and shape[dim + 1] == length:
            return dim
    return None


running_shard: ThreadValue[Shard | None] = ThreadValue(None)


def current_shard() -> Shard:
    """For a patch or a hook: this rank's share of the layer that is running, or of the last one if between layers."""
    shard = running_shard.value
    if shard is None:
        raise SpcoreError(
            "No split layer is running. Call spcore.current_shard() from a patch or a hook of code that runs "
            "in or after a tower's first layer."
        )
    shard.mixed = True
    return shard
