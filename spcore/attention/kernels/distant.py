"""Takes a learned bias off the pairs that are too far apart for it to change, so that a fused op can compute them.

A bias by distance has one value for all keys far before a query, and one for all keys far after it. On such tiles it
only shifts the log-sum-exp. What is left is a band along the diagonal, whose area is linear in the length.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.contract import Kernel, Work
from spcore.attention.kernels.dropout import Dropout, derive_seed
from spcore.attention.tiles import Tile
from spcore.distributed.runs import Rows

# The side of the smallest tile that is worth a call of its own.
_SIDE_ON_CPU = 64
_SIDE_ON_DEVICE = 1024
_CHANNELS = 8  # that are added to the heads, so that their rows stay aligned
_FIRST, _LAST = 0, -1  # the table's columns for the keys far before a query, and far after it


class Parts(NamedTuple):
    """A `Work` in parts.

    Attributes:
        near: The pairs whose bias has to be looked up. It has no `positions`, and so is not divided again.
        distant: For the table's first and last column, the pairs that all have that one, without the bias.
    """

    near: Work
    distant: dict[int, Work]


def divide(work: Work, on_cpu: bool) -> Parts:
    """All of it is near unless its bias goes by distance."""
    bias = work.learned_bias
    if bias is None or bias.positions is None:
        return Parts(work, {})
    near = replace(work, learned_bias=replace(bias, positions=None))
    if work.softcap is not None:  # the gradient of the products is then not that of the bias
        return Parts(near, {})
    reach = bias.table.shape[1] // 2
    key = ("distant", work.tiles, reach, on_cpu)
    if key not in work.cache:
        tiles: dict[int | None, list[Tile]] = {None: [], _FIRST: [], _LAST: []}
        for tile in work.tiles:
            for column, part in _cut(tile, *bias.positions, reach, _SIDE_ON_CPU if on_cpu else _SIDE_ON_DEVICE):
                tiles[column].append(part)
        work.cache[key] = {column: (tuple(parts), {}) for column, parts in tiles.items()}

    distant = {}
    for column in (_FIRST, _LAST):
        far_tiles, cache = work.cache[key][column]
        if not far_tiles:
            continue
        dropout = None if work.dropout is None else _own_dropout(work.dropout, column)
        distant[column] = replace(
            work, tiles=far_tiles, cache=cache, needs_lse=True, dropout=dropout, learned_bias=None
        )
    near_tiles, cache = work.cache[key][None]
    return Parts(replace(near, tiles=near_tiles, cache=cache, needs_lse=True), distant)


def _own_dropout(dropout: Dropout, column: int) -> Dropout:
    """Each part is a call of its own, in which a fused op draws anew, and saves its state under the same keys."""
    saved = dropout.saved.setdefault(("distant", column), {})
    return replace(dropout, seed=derive_seed(dropout.seed, column), saved=saved)


def _cut(tile: Tile, queries: np.ndarray, keys: np.ndarray, reach: int, side: int) -> Iterator[tuple[int | None, Tile]]:
    """The tile in parts, each with the column that all its pairs have, or None. The arrays hold the rows' positions."""
    own_queries, own_keys = queries[tile.queries], keys[tile.keys]
    before = _leading(own_keys <= own_queries.min() - reach)
    after = _leading(own_keys[before:][::-1] >= own_queries.max() + reach)
    near_start = tile.k_start + (before if before >= side else 0)
    near_stop = tile.k_stop - (after if after >= side else 0)
    for column, start, stop in ((_FIRST, tile.k_start, near_start), (_LAST, near_stop, tile.k_stop)):
        distant = tile.clip(tile.q_start, tile.q_stop, start, stop)
        if distant is not None:
            yield column, distant

    near = tile.clip(tile.q_start, tile.q_stop, near_start, near_stop)
    if near is None:
        return
    query_count, key_count = near.shape
    if query_count <= 2 * side or key_count < reach + side:
        yield None, near
        return
    for half in near.blocks((query_count + 1) // 2, key_count):
        yield from _cut(half, queries, keys, reach, side)


def _leading(flags: np.ndarray) -> int:
    """How many are true before the first that is false."""
    return len(flags) if flags.all() else int(flags.argmin())


def unbiased_configs(config: AttentionConfig) -> tuple[AttentionConfig, AttentionConfig]:
    """What the distant tiles of such a layer are to a kernel: with its own heads, and with wider ones."""
    own = replace(config, learned_bias="none")
    return own, replace(own, head_size=own.head_size + _CHANNELS, value_size=own.value_size + _CHANNELS, rotary_size=0)


class DistantKernel:
    """A `Kernel` for a bias by distance.

    A fused op does not return the scores' gradient. So the heads get one more channel, which is 0 in the queries and
    1 in the keys. That leaves the scores as they are, and its `dq` is the scaled sum of their gradients.

    Args:
        own: Computes the distant tiles. It need not know of a learned bias.
        wider: The same, for the wider heads.
        near: Computes the band, with the bias.
    """

    def __init__(self, own: Kernel, wider: Kernel, near: Kernel) -> None:
        self.name = f"{own.name} and {near.name}"
        self.rates = getattr(own, "rates", None)
        self._own = own
        self._wider = wider
        self._near = near

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[Rows, Tensor, Tensor]]:
        """As `Kernel.forward`."""
        bias, (near, distant) = work.learned_bias, divide(work, q.is_cpu)
        yield from self._near.forward(q, k, v, near)
        if bias is None or not distant:
            return
        kernel, value_size = self._own, v.shape[-1]
        if work.dropout is not None:  # a fused op draws the same again only for the same shapes
            kernel = self._wider
            q, k, v = _widened(q, k, v)
        for column, part in distant.items():
            for queries, out, lse in kernel.forward(q, k, v, part):
                yield queries, out[..., :value_size], lse + bias.table[:, column]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[Rows, Rows, Tensor, Tensor, Tensor]]:
        """As `Kernel.backward`."""
        bias, (near, distant) = work.learned_bias, divide(work, q.is_cpu)
        yield from self._near.backward(grad, q, k, v, out, lse, near)
        if bias is None or not distant:
            return
        kernel, head_size, value_size = self._own, q.shape[-1], v.shape[-1]
        if bias.gradient is not None or work.dropout is not None:
            kernel = self._wider
            grad, q, k, v, out = _widened(grad, q, k, v, out)
            k[..., head_size] = 1
        for column, part in distant.items():
            for queries, keys, dq, dk, dv in kernel.backward(grad, q, k, v, out, lse - bias.table[:, column], part):
                if bias.gradient is not None:
                    bias.gradient[:, column] += dq[..., head_size].sum(0, dtype=bias.gradient.dtype) / work.scale
                yield queries, keys, dq[..., :head_size], dk[..., :head_size], dv[..., :value_size]


def _widened(*tensors: Tensor) -> list[Tensor]:
    return [F.pad(tensor, (0, _CHANNELS)) for tensor in tensors]
