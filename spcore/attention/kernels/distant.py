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

from spcore.attention.kernels.contract import Kernel, Work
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
        near: The pairs whose bias has to be looked up.
        distant: For the table's first and last column, the pairs that all have that one, without the bias.
    """

    near: Work
    distant: dict[int, Work]


def divide(work: Work, on_cpu: bool) -> Parts:
    """All of it is near unless its bias goes by distance."""
    bias = work.learned_bias
    # Under a soft cap, the gradient of the products is not that of the bias, which `backward` relies on.
    if bias is None or bias.positions is None or work.softcap is not None:
        return Parts(work, {})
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
        if far_tiles:
            distant[column] = replace(work, tiles=far_tiles, cache=cache, needs_lse=True, learned_bias=None)
    near_tiles, cache = work.cache[key][None]
    return Parts(replace(work, tiles=near_tiles, cache=cache, needs_lse=True), distant)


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


def forward(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, parts: Parts) -> Iterator[tuple[Rows, Tensor, Tensor]]:
    """As `Kernel.forward`, for the distant parts."""
    bias = parts.near.learned_bias
    for column, work in parts.distant.items():
        assert bias is not None
        for queries, out, lse in kernel.forward(q, k, v, work):
            yield queries, out, lse + bias.table[:, column]


def backward(
    kernel: Kernel, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, parts: Parts
) -> Iterator[tuple[Rows, Rows, Tensor, Tensor, Tensor]]:
    """As `Kernel.backward`, for the distant parts.

    A fused op does not return the scores' gradient. So the heads get one more channel, which is 0 in the queries and
    1 in the keys. That leaves the scores as they are, and its `dq` is the scaled sum of their gradients.
    """
    bias = parts.near.learned_bias
    if bias is None or not parts.distant:
        return
    head_size, value_size = q.shape[-1], v.shape[-1]
    if bias.gradient is not None:
        grad, q, k, v, out = (F.pad(tensor, (0, _CHANNELS)) for tensor in (grad, q, k, v, out))
        k[..., head_size] = 1
    for column, work in parts.distant.items():
        for queries, keys, dq, dk, dv in kernel.backward(grad, q, k, v, out, lse - bias.table[:, column], work):
            if bias.gradient is not None:
                bias.gradient[:, column] += dq[..., head_size].sum(0, dtype=bias.gradient.dtype) / work.scale
            yield queries, keys, dq[..., :head_size], dk[..., :head_size], dv[..., :value_size]
