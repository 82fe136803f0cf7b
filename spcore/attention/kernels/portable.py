"""The kernel of last resort: torch's fused host op where it applies, plain torch block by block elsewhere."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from spcore.attention.kernels import plain
from spcore.attention.kernels.contract import Work
from spcore.attention.kernels.merge import wide
from spcore.attention.kernels.rates import Rates
from spcore.attention.kernels.sparse import sparse_kernel
from spcore.attention.tiles import Tile
from spcore.distributed.runs import Rows

Piece = tuple[Tile, int, Tensor | None]

_EDGE = 192  # queries in a block on a band's edge: fewer are inefficient, and more compute more hidden pairs
_SMALL_HEAD = 64
_JOINED_ROWS = 2048  # more would save no time, and their results would outgrow the processor's cache
_BLOCK_SCORES = {True: 1 << 19, False: 1 << 26}  # scores held at once in plain torch, on the host and off it


class PortableKernel:
    """Computes any tiles or indices, with any of "softcap", "bias" and "allow", on any device."""

    name = "portable"
    rates = Rates(3e13)  # of float32 products on an accelerator

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[Rows, Tensor, Tensor]]:
        if work.indices is not None:
            yield from sparse_kernel.forward(q, k, v, work)
            return
        fused = _is_fused(q, work)
        for tile, repeats, added in _pieces(q, work, fused):
            queries, keys = _rows(tile, repeats)
            tensors = (_part(q, queries), _part(k, keys), _part(v, keys))
            if not fused:
                yield queries, *plain.forward(*tensors, added, work)
                continue
            query, key, value = _batched(tensors, repeats, added)
            out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
                query, key, value, is_causal=tile.is_causal, attn_mask=added, scale=work.scale
            )
            out, lse = _flat(out, v.shape[-1]), _flat(lse)
            if added is not None and work.allow is not None:  # the op gives 0, not minus infinity, for an empty row
                empty = added[0].amax(-1).isneginf().T
                out, lse = out.masked_fill(empty.unsqueeze(-1), 0.0), lse.masked_fill(empty, -math.inf)
            yield queries, out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[Rows, Rows, Tensor, Tensor, Tensor]]:
        if work.indices is not None:
            yield from sparse_kernel.backward(grad, q, k, v, out, lse, work)
            return
        fused = _is_fused(q, work)
        pieces = _pieces(q, work, fused)
        for tile, repeats, added in _narrowed(pieces) if fused and q.shape[-1] < _SMALL_HEAD else pieces:
            queries, keys = _rows(tile, repeats)
            tensors = (_part(grad, queries), _part(q, queries), _part(k, keys), _part(v, keys), _part(out, queries))
            if not fused:
                yield queries, keys, *plain.backward(*tensors, lse[queries], added, work)
                continue
            dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *_batched(tensors, repeats, added),
                _part(lse, queries).unflatten(0, (repeats, -1)).transpose(1, 2),
                0.0,
                tile.is_causal,
                attn_mask=added,
                scale=work.scale,
            )
            size = q.shape[-1]
            yield queries, keys, _flat(dq, size), _flat(dk, size), _flat(dv, v.shape[-1])


def _is_fused(q: Tensor, work: Work) -> bool:
    return q.is_cpu and work.softcap is None


def _rows(tile: Tile, repeats: int) -> tuple[slice, slice]:
    queries, keys = tile.shape
    return slice(tile.q_start, tile.q_start + repeats * queries), slice(tile.k_start, tile.k_start + repeats * keys)


def _part(tensor: Tensor, rows: slice) -> Tensor:
    return tensor if rows.stop - rows.start == tensor.shape[0] else tensor[rows]


def _batched(tensors: tuple[Tensor, ...], repeats: int, added: Tensor | None) -> list[Tensor]:
    """`[repeats * T, H, D]` -> `[repeats, H, T, D]`, with the one head size and one dtype that the fused op takes."""
    size, batched = max([tensor.shape[-1] for tensor in tensors]), []
    for tensor in tensors:
        rows, heads, own = tensor.shape
        if own != size:
            tensor = F.pad(tensor, (0, size - own))
        if added is not None:
            tensor = tensor.to(added.dtype)
        length, (row, head, channel) = rows // repeats, tensor.stride()
        batched.append(tensor.as_strided((repeats, heads, length, size), (length * row, head, row, channel)))
    return batched


def _flat(tensor: Tensor, size: int | None = None) -> Tensor:
    """The inverse of `_batched`."""
    flat = tensor.transpose(1, 2).flatten(0, 1)
    return flat if size in (None, flat.shape[-1]) else flat[..., :size]


def _pieces(q: Tensor, work: Work, fused: bool) -> Iterator[Piece]:
    """Yield a tile, how often it repeats along the diagonal, and what to add to its scores."""
    if fused and work.allow is None and work.bias is None:
        key = ("portable", work.tiles)
        if key not in work.cache:
            work.cache[key] = _repeats([piece for tile in work.tiles for piece in _fused_cut(tile)])
        for tile, repeats in work.cache[key]:
            unmasked = tile.is_full or tile.is_causal
            yield tile, repeats, None if unmasked else _band(tile.shift(-tile.q_start, -tile.k_start), q.dtype)
        return
    scores = (_BLOCK_SCORES[q.device.type == "cpu"] * (8 if fused else 1)) // q.shape[1]
    for tile in work.tiles:
        queries = min(max(math.isqrt(scores) // 2, 16), tile.shape[0])
        for block in tile.blocks(queries, max(scores // queries, 16)):
            added = _added(block, q, work)
            # Skipping a hidden block needs its values on the host, which would stall any other device.
            if added is None or work.allow is None or q.device.type != "cpu" or not added.isneginf().all():
                yield block, 1, added[None] if fused and added is not None else added


def _narrowed(pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Few keys at a time keep the backward pass's scores in the cache. With small heads, those are most of its data."""
    for tile, repeats, added in pieces:
        if repeats == 1 and added is None and tile.is_full and tile.shape[0] > _EDGE:
            yield from ((strip, 1, None) for strip in tile.blocks(tile.shape[0], _EDGE))
        else:
            yield tile, repeats, added


def _fused_cut(tile: Tile) -> Iterator[Tile]:
    """Full rectangles, as large as can be, and small blocks along the band's edges.

    The fused op computes up to 512 hidden keys for each query of a causal tile, and a mask slows all of a call.
    """
    q0, q1, k0, k1, left, right = tile
    queries = q1 - q0
    # All the queries see these keys, and what lies on either side is square.
    first = k0 if left is None else k1 - left
    last = k1 if right is None else k1 - queries + right
    if tile.is_full or (queries <= _EDGE and last - first < _EDGE // 2):
        yield tile
        return
    if last - first >= _EDGE // 2:
        parts = [tile.clip(q0, q1, start, stop) for start, stop in pairwise((k0, first, last, k1))]
    else:
        middle = q0 + math.ceil(queries / (2 * _EDGE)) * _EDGE
        parts = [tile.clip(q0, middle, k0, k1), tile.clip(middle, q1, k0, k1)]
    for part in filter(None, parts):
        yield from _fused_cut(part)


def _repeats(tiles: list[Tile]) -> list[tuple[Tile, int]]:
    """Join equal tiles that follow each other, such as batch rows, image windows or a band's edge, into one call."""
    joined: list[tuple[Tile, int]] = []
    expected: dict[Tile, int] = {}  # the tile that would continue each call
    for tile in tiles:
        index = expected.pop(tile, len(joined))
        if index == len(joined):
            joined.append((tile, 0))
        first, repeats = joined[index]
        joined[index] = first, repeats + 1
        if (repeats + 2) * max(tile.shape) <= _JOINED_ROWS:
            expected[tile.shift(*tile.shape)] = index
    return joined


@lru_cache(maxsize=8)
def _band(tile: Tile, dtype: torch.dtype) -> Tensor:
    device = torch.device("cpu")
    return torch.zeros(1, 1, *tile.shape, dtype=dtype, device=device).masked_fill_(~tile.visible(device), -math.inf)


def _added(block: Tile, q: Tensor, work: Work) -> Tensor | None:
    """The bias and the mask of a block, as `[H or 1, queries or 1, keys]`."""
    if block.is_full and work.allow is None and work.bias is None:
        return None
    index = (
        torch.arange(q.shape[1], device=q.device).view(-1, 1, 1),
        torch.arange(block.q_start, block.q_stop, device=q.device).view(1, -1, 1),
        torch.arange(block.k_start, block.k_stop, device=q.device).view(1, 1, -1),
    )
    added = q.new_zeros(1, 1, block.shape[1], dtype=wide(q.dtype))
    if work.bias is not None:
        added = added + work.bias(*index).to(added.dtype)
    if work.allow is not None:
        added = torch.where(work.allow(*index), added, -math.inf)
    if not block.is_full:
        added = torch.where(block.visible(q.device), added, -math.inf)
    return added.contiguous()


portable_kernel = PortableKernel()
