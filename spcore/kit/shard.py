"""What a layer, and the patches that run in it, know about this rank's tokens."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from spcore.attention.config import AttentionConfig
from spcore.attention.engine import Latent
from spcore.attention.kernels.contract import Kernel, compute_dtype, without_autocast
from spcore.attention.kernels.indexer import Indexer, Ranges, Selection, indexer_config
from spcore.attention.kernels.sparse import attend_sparse, sparse_config
from spcore.attention.mask import Mask
from spcore.compat.torch import in_backward
from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError
from spcore.kit.lazy import Lazy, Sharded, is_shard
from spcore.kit.wrap import Forward

if TYPE_CHECKING:
    from spcore.kit.cache import LayerCache
    from spcore.model.split.tower_pass import Cut

_config = lru_cache(maxsize=256)(AttentionConfig)  # validating one is a noticeable part of a decoding step


class Shard:
    """This rank's part in one call of one layer.

    The layer sees the rank's tokens, from all batch rows, as one row: `[1, layout.rows, ...]`, or
    `[layout.rows, ...]` in a tower without a batch dimension.
    """

    def __init__(self, cut: Cut, index: int, given_mask: Mask | None) -> None:
        self.cut, self.index, self.given_mask = cut, index, given_mask
        self.implied_causal: bool | None = None  # see `compat.left_to_the_module`
        self.in_layer = True
        self.mixed = False  # whether anything in the layer has taken notice of the split
        self.records_graph = False  # whether its token mixers ran with gradients on
        self.cache_uses = 0

    @property
    def layout(self) -> Layout:
        return self.cut.layout

    @property
    def forward(self) -> Forward:
        return self.cut.forward

    @property
    def mask(self) -> Mask:
        """The layer's mask. Without one: each document, causal in a text tower, less the padding."""
        return self.given_mask or self.forward.default_mask(causal=self.forward.tower.kind == "text", padding=True)

    @property
    def cache(self) -> LayerCache | None:
        """In a call that builds or extends a cache. `attention` stores its own keys there."""
        self.cache_uses += 1
        recomputing = in_backward()  # the tokens are stored already
        return None if recomputing else self.cut.layer_cache(self.index)

    def split(self, whole: Tensor, dim: int = 0) -> Tensor:
        """This rank's part of a tensor whose `(rows or 1, length)` dimensions start at `dim`. They become `(1, n)`.

        In a tower without a batch dimension, `dim` alone counts the tokens.
        """
        layout, leading = self.layout, self.cut.leading
        if self._is_whole and whole.shape[dim : dim + len(leading)] == leading and not isinstance(whole, Lazy):
            return whole if leading[:-1] in ((), (1,)) else whole.flatten(dim, dim + 1).unsqueeze(dim)
        if is_shard(whole) and whole.tokens is layout and dim == 0:  # type: ignore[attr-defined]
            local = whole.local  # type: ignore[attr-defined]
        elif len(leading) == 1 or whole.shape[dim] == leading[0]:
            local = layout.split(whole.flatten(dim, dim + len(leading) - 1).movedim(dim, 0)).movedim(0, dim)
        else:
            local = whole.squeeze(dim).index_select(dim, layout.tokens(whole.device) % leading[1])
        return local if len(leading) == 1 else local.unsqueeze(dim)

    def split_if_tokens(self, tensor: Tensor) -> Tensor:
        """`split`, if the tensor's shape shows an entry for each token; otherwise the tensor itself."""
        if isinstance(tensor, Sharded):
            return self.split(tensor)
        if id(tensor) not in self.cut.splits:
            self.cut.splits[id(tensor)] = tensor, self._split_by_shape(tensor)
        return self.cut.splits[id(tensor)][1]

    def gather(self, local: Tensor) -> Tensor:
        """The inverse of `split`. Nothing travels unless the result is read, and `split` does not read it."""
        leading = self.cut.leading
        # Hidden states can do without the lazy tensor. With any other, it tells `split_if_tokens` where the tokens are.
        if self._is_whole and local.ndim == 3 and len(leading) == 2 and local.is_floating_point():
            return local if leading[0] == 1 else local.squeeze(0).unflatten(0, leading)
        return Sharded.of(local if len(leading) == 1 else local.squeeze(0), self.layout, leading)

    def kernel(self, config: AttentionConfig, device: torch.device) -> Kernel:
        """The kernel that the backends offer, for a token mixer with an exchange of its own."""
        return self.cut.parallel.engine.kernel(config, device)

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
    ) -> Tensor:
        """Attention over all ranks' tokens: `q [n, H, D]` and `(k [n, G, D], v [n, G, Dv])` -> `[n, H, Dv]`."""
        self.mixed = True
        mask, dtype = mask or self.mask, compute_dtype(q)
        keys = _cast(keys, dtype)
        if isinstance(keys, Latent):
            with torch.no_grad():
                k, v = keys.expand(keys.values[:1], *keys.weights)
        else:
            k, v = keys
        if sinks is not None and sinks.numel() != q.shape[1]:
            raise SpcoreError(f"There are {sinks.numel()} attention sinks for {q.shape[1]} heads. Give one for each.")
        config = _config(
            q.shape[1],
            q.shape[2],
            kv_heads=k.shape[1],
            value_size=v.shape[2],
            scale=None if scale is None else float(scale),
            dtype=dtype,
            softcap=softcap or None,
            sinks=sinks is not None,
            bias=mask.bias is not None,
            implementation=self.cut.implementation,
            **mask.nearest_config,
        )
        return self.cut.attend(self, _as(dtype, q), keys, mask, config, None if sinks is None else sinks.reshape(-1))

    @torch.compiler.disable
    def sparse_attention(
        self, q: Tensor, k: Tensor, v: Tensor | int, indices: Tensor, *, scale: float | None = None
    ) -> tuple[Tensor, Tensor]:
        """`q [n, H, D]` on the rows `indices [n, top_k]` (-1: none) of this rank's `k [m, G, D]` and `v [m, G, Dv]`.

        A number `Dv` for `v` means the first channels of `k`, as with a latent, which kernels then read only once.
        Nothing travels. Returns `out [n, H, Dv]`, and `lse [n, H]`, which takes no gradient.
        """
        dtype = compute_dtype(q)
        q, k, tied = q.to(dtype), k.to(dtype), isinstance(v, int)
        if isinstance(v, int) and not 0 < v <= k.shape[-1]:
            raise SpcoreError(f"The keys have {k.shape[-1]} channels, so the values cannot be their first {v}.")
        v = k[..., :v] if isinstance(v, int) else v.to(dtype)
        config = sparse_config(q, k, v, indices, scale)
        return attend_sparse(self.kernel(config, q.device), config, q, k, v, indices, tied=tied)

    @torch.compiler.disable
    @torch.no_grad()
    def top_keys(
        self, q: Tensor, weights: Tensor, keys: Tensor, ranges: Ranges, top_k: int, *, needs_scores: bool = False
    ) -> Selection | None:
        """A backend's indexer on this rank's `q [n, H, D]`, `weights [n, H]` and `keys [m, D]`; None if there is none.

        Query `i` scores the rows `ranges[0][i] .. ranges[1][i]` as `sum over heads of weights * relu(q . key)`.
        Returns the best rows `[n, top_k]` (-1: none), and their scores, which may be None unless `needs_scores`.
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

    @property
    def _is_whole(self) -> bool:
        """On a single rank, and in a decoding step, the shard is all the batch's rows joined into one."""
        return self.cut.layout.size == 1

    def _split_by_shape(self, tensor: Tensor) -> Tensor:
        shape, leading = tensor.shape, self.cut.leading
        if len(leading) == 1:
            return self.split(tensor) if shape[:1] == leading else tensor
        # Features end a float tensor, as in [3, rows, length, size]; an integer one may end at the tokens.
        likeliest = tensor.ndim - (3 if tensor.is_floating_point() else 2)
        for dim in (likeliest, *range(tensor.ndim - 1)):
            if dim >= 0 and shape[dim] in (1, leading[0]) and shape[dim + 1] == leading[1]:
                return self.split(tensor, dim)
        return self.split(tensor[None])[0] if shape[:1] == leading[1:] else tensor


def _cast(keys: Any, dtype: torch.dtype) -> Any:
    """As autocast does for stock attention, whose rotated queries and keys may be wider than its values."""
    if isinstance(keys, Latent):
        return Latent(keys.values.to(dtype), keys.expand, tuple(weight.to(dtype) for weight in keys.weights))
    return _as(dtype, keys[0]), _as(dtype, keys[1])


def _as(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # a decoding step's time is in such calls
