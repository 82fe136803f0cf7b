"""The contract between the engine and a kernel, which computes tiles on one device and knows nothing of ranks."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from spcore.attention.config import AttentionConfig
from spcore.attention.mask import Pointwise
from spcore.attention.tiles import Tile
from spcore.distributed.runs import Rows


@dataclass(frozen=True)
class Work:
    """One call of a kernel. All indices count the rows and heads of the tensors in that call.

    tiles: no (query, key) pair is in two tiles, but tiles may share queries, and keys.
    allow, bias: `f(head, query, key)` on index tensors that broadcast. `allow` hides pairs within the tiles, perhaps
        all of a query's. `bias` is added after the scale and the soft cap. Set only if `config.needs` names them.
    indices: for "sparse", in place of tiles: `[queries, top_k]` key rows, with -1 for an empty slot.
    cache: the kernel's own, for what it derives from `tiles`. Later layers and steps with the same tiles get the same
        dict, but maybe other heads, dtypes, `allow` and `bias`. Use keys that start with the kernel's name.
    needs_lse: if false, no backward pass, sink or other call will use the log-sum-exp. A kernel may then yield any
        finite one for queries that it yields only once.
    tied: for "sparse": `v` is `k[..., :Dv]`, and only the sum of their gradients counts. A kernel may then add `dv`
        into `dk`, and yield zeros for it.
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


class Kernel(Protocol):
    """Yields results piece by piece, cut as it likes; the engine merges and sums them in float32.

    `q` is `[queries, H, D]`, `k` is `[keys, G, D]` and `v` is `[keys, G, Dv]`; head `h` uses KV head `h // (H / G)`.
    These may be fewer heads than the config has. Tensors are never empty, and their last stride is 1. Autograd and
    autocast are off. Rows are a slice, or an int64 tensor (without repeats, for queries). The engine may overwrite
    what a kernel yields.
    """

    name: str

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterable[tuple[Rows, Tensor, Tensor]]:
        """Yield `(query_rows, out [n, H, Dv], lse [n, H])`. A query that sees nothing has out 0 and lse -inf."""

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterable[tuple[Rows, Rows, Tensor, Tensor, Tensor]]:
        """Yield `(query_rows, key_rows, dq, dk, dv)`. `out` and `lse` are merged over all keys, and finite."""


_has_autocast = cache(torch.amp.is_autocast_available)


def autocast_dtype(kind: str) -> torch.dtype | None:
    """What autocast casts to on this type of device. None if it is off, or the device has none."""
    casts = _has_autocast(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if casts else None


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    """The context in which a kernel is called."""
    kind = like.device.type
    return nullcontext() if autocast_dtype(kind) is None else torch.autocast(kind, enabled=False)


def work_for(config: AttentionConfig, tiles: tuple[Tile, ...], **fields: Any) -> Work:
    assert config.scale is not None
    return Work(tiles, config.scale, config.softcap, **fields)


def compute_dtype(hidden: Tensor) -> torch.dtype:
    """The dtype in which a matrix product takes this tensor."""
    cast = autocast_dtype(hidden.device.type)
    return hidden.dtype if cast is None or hidden.dtype == torch.float64 else cast
