"""The contract between the engine and a kernel, which computes tiles on one device and knows nothing of ranks."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from spcore.attention.bias import LearnedBias
from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.dropout import Dropout
from spcore.attention.mask import Pointwise
from spcore.attention.tiles import Tile
from spcore.distributed.runs import Rows


@dataclass(frozen=True)
class Work:
    """What one call of a kernel is to compute. All indices count the rows and heads of the tensors in that call.

    `softcap`, `allow`, `bias`, `indices`, `dropout` and `learned_bias` are set only if `AttentionConfig.needs` names
    them.

    Attributes:
        tiles: The visible (query, key) pairs. No pair is in two tiles, but tiles may share queries, and keys.
        scale: The factor on the product of a query and a key.
        softcap: Scaled scores become `softcap * tanh(score / softcap)`.
        allow: `allow(head, query, key)`, on index tensors that broadcast, is false for pairs to hide within the tiles.
            It may hide all of a query's.
        bias: `bias(head, query, key)`, called likewise, is added to the scores after the scale and the soft cap.
        indices: For "sparse", in place of tiles: each query's key rows as `[queries, top_k]`, with -1 for an empty
            slot.
        cache: The kernel's own, for what it derives from `tiles`. Later layers and steps with the same tiles get the
            same dict, but maybe other heads, dtypes, `allow` and `bias`. Use keys that start with the kernel's name.
        needs_lse: If false, no backward pass, sink or other call will use the log-sum-exp. A kernel may then yield any
            finite one for queries that it yields only once.
        tied: For "sparse": `v` is `k[..., :value_size]`, and only the sum of their gradients counts. A kernel may then
            add `dv` into `dk`, and yield zeros for it.
        dropout: Which attention weights to drop.
        learned_bias: Is added to the scores as `bias` is, and may take a gradient.
    """

    tiles: tuple[Tile, ...]
    scale: float
    softcap: float | None = None
    allow: Pointwise | None = None
    bias: Pointwise | None = None
    indices: Tensor | None = None
    cache: dict[Any, Any] = field(default_factory=dict)
    needs_lse: bool = True
    tied: bool = False
    dropout: Dropout | None = None
    learned_bias: LearnedBias | None = None


class Kernel(Protocol):
    """Attention on one device: what a backend returns from `spcore_kernel`. Any object with these members will do.

    A kernel yields its results piece by piece, cut as it likes. The engine merges and sums the pieces in float32, and
    may overwrite them. A piece's rows are a slice, or an int64 tensor. Within a piece, no query row may repeat.

    The tensors that a kernel gets are never empty, and their last stride is 1. They may have fewer heads than the
    config. Query head `h` uses KV head `h // (heads / kv_heads)`. Autograd and autocast are off.

    A kernel may also have an attribute `rates`, which holds its `Rates`.

    Attributes:
        name: For logs and `explain`.
    """

    name: str

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterable[tuple[Rows, Tensor, Tensor]]:
        """Compute the attention that `work` describes.

        Args:
            q: `[queries, heads, head_size]`.
            k: `[keys, kv_heads, head_size]`.
            v: `[keys, kv_heads, value_size]`.
            work: The visible pairs, the scale and any variant.

        Yields:
            `(query_rows, out, lse)`: the output `[n, heads, value_size]` of those rows over the piece's keys, and the
                log-sum-exp `[n, heads]` of their scores. A query that sees nothing has `out` 0 and `lse` -inf.
        """

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterable[tuple[Rows, Rows, Tensor, Tensor, Tensor]]:
        """Compute the gradients that come from the pairs in `work`.

        Args:
            grad: The gradient of `out`.
            q: As in `forward`.
            k: As in `forward`.
            v: As in `forward`.
            out: `[queries, heads, value_size]`, merged over all keys, those of other calls and ranks included.
            lse: `[queries, heads]`, merged likewise. It is finite, even for a query that sees nothing.
            work: As in `forward`, though without dropout its tiles may be cut differently.

        Yields:
            `(query_rows, key_rows, dq, dk, dv)`, shaped like `q[query_rows]`, `k[key_rows]` and `v[key_rows]`.
        """


def work_for(config: AttentionConfig, tiles: tuple[Tile, ...], **fields: Any) -> Work:
    """A `Work` with the config's scale and soft cap."""
    assert config.scale is not None
    return Work(tiles, config.scale, config.softcap, **fields)


def unit_stride(tensor: Tensor) -> Tensor:
    """Kernels are promised a last stride of 1."""
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


_has_autocast = cache(torch.amp.is_autocast_available)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """What autocast casts to on this type of device. None if it is off, or the device has none."""
    if _has_autocast(device_type) and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def compute_dtype(hidden: Tensor) -> torch.dtype:
    """The dtype in which a matrix product takes this tensor."""
    cast = autocast_dtype(hidden.device.type)
    if cast is None or hidden.dtype == torch.float64:  # autocast leaves float64 alone
        return hidden.dtype
    return cast


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    """The context in which a kernel is called."""
    device_type = like.device.type
    if autocast_dtype(device_type) is None:
        return nullcontext()
    return torch.autocast(device_type, enabled=False)
