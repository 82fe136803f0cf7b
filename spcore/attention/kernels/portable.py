"""The kernel of last resort: torch's fused CPU op where it applies, and plain torch on small tiles elsewhere."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from spcore.attention.kernels import plain
from spcore.attention.kernels.contract import Work
from spcore.attention.kernels.distant import DistantKernel
from spcore.attention.kernels.merge import wide
from spcore.attention.kernels.rates import Rates
from spcore.attention.kernels.sparse import sparse_kernel
from spcore.attention.tiles import Tile
from spcore.distributed.runs import Rows

# One call of an op: a tile, how often it repeats along the diagonal, and the bias and mask to add to its scores.
# The fused op takes the repeats as its batch dimension.
Call = tuple[Tile, int, Tensor | None]

_EDGE = 192  # queries in a tile on a band's edge: fewer are inefficient, and more compute more hidden pairs
_SMALL_HEAD = 64
_JOINED_ROWS = 2048  # more would save no time, and their results would outgrow the CPU's cache
_SHORTEST_SIDE = 16  # of a tile that is cut to bound the scores
# How many scores one call may cover, over all heads. The fused op holds only their mask, and so may take more.
_PLAIN_SCORES_ON_CPU = 1 << 19
_PLAIN_SCORES_ON_DEVICE = 1 << 26
_FUSED_SCORES = 1 << 22


class PortableKernel:
    """A `Kernel` for any tiles or indices, with any member of `AttentionConfig.needs` but "indexer", on any device."""

    name = "portable"
    rates = Rates(3e13)  # of float32 products on an accelerator

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[Rows, Tensor, Tensor]]:
        """As `Kernel.forward`."""
        if work.indices is not None:
            yield from sparse_kernel.forward(q, k, v, work)
            return
        if work.learned_bias is not None and work.learned_bias.positions is not None:
            yield from DistantKernel(self, self, self).forward(q, k, v, work)
            return
        fused = _can_fuse(q, work)
        for tile, repeats, added in _calls(q, work, fused):
            queries, keys = _rows(tile, repeats)
            tensors = (_part(q, queries), _part(k, keys), _part(v, keys))
            if not fused:
                yield queries, *plain.forward(*tensors, added, _kept(tile, q, work), work)
                continue
            query, key, value = _batched(tensors, repeats, added)
            out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
                query, key, value, is_causal=tile.is_causal, attn_mask=added, scale=work.scale
            )
            out = _unbatched(out, v.shape[-1])
            lse = _unbatched(lse)
            if added is not None and work.allow is not None:
                # For a query that sees nothing, the op's lse is 0 and not minus infinity.
                sees_nothing = added[0].amax(-1).isneginf().T
                out = out.masked_fill(sees_nothing.unsqueeze(-1), 0.0)
                lse = lse.masked_fill(sees_nothing, -math.inf)
            yield queries, out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[Rows, Rows, Tensor, Tensor, Tensor]]:
        """As `Kernel.backward`."""
        if work.indices is not None:
            yield from sparse_kernel.backward(grad, q, k, v, out, lse, work)
            return
        if work.learned_bias is not None and work.learned_bias.positions is not None:
            yield from DistantKernel(self, self, self).backward(grad, q, k, v, out, lse, work)
            return
        head_size, value_size = q.shape[-1], v.shape[-1]
        fused = _can_fuse(q, work)
        calls = _calls(q, work, fused)
        if fused and head_size < _SMALL_HEAD:
            calls = _with_few_keys(calls)
        for tile, repeats, added in calls:
            queries, keys = _rows(tile, repeats)
            tensors = (_part(grad, queries), _part(q, queries), _part(k, keys), _part(v, keys), _part(out, queries))
            if not fused:
                yield queries, keys, *plain.backward(*tensors, lse[queries], added, _kept(tile, q, work), work, tile)
                continue
            batched_lse = _part(lse, queries).unflatten(0, (repeats, -1)).transpose(1, 2)
            dropout = 0.0
            dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *_batched(tensors, repeats, added),
                batched_lse,
                dropout,
                tile.is_causal,
                attn_mask=added,
                scale=work.scale,
            )
            yield queries, keys, _unbatched(dq, head_size), _unbatched(dk, head_size), _unbatched(dv, value_size)


portable_kernel = PortableKernel()
"""The kernel that is used when no backend offers one. A backend may hand it the calls that it cannot make itself."""


# The tensors of a call


def _can_fuse(q: Tensor, work: Work) -> bool:
    """The op takes no soft cap and no dropout, and returns no gradient of what is added to the scores."""
    trains_bias = work.learned_bias is not None and work.learned_bias.gradient is not None
    return q.is_cpu and work.softcap is None and work.dropout is None and not trains_bias


def _is_bare(work: Work) -> bool:
    return work.allow is None and work.bias is None and work.learned_bias is None


def _rows(tile: Tile, repeats: int) -> tuple[slice, slice]:
    """The queries and the keys of a tile with its repeats."""
    queries, keys = tile.shape
    return slice(tile.q_start, tile.q_start + repeats * queries), slice(tile.k_start, tile.k_start + repeats * keys)


def _part(tensor: Tensor, rows: slice) -> Tensor:
    """`tensor[rows]`, sparing the op where that is all of it."""
    return tensor if rows.stop - rows.start == tensor.shape[0] else tensor[rows]


def _batched(tensors: Sequence[Tensor], repeats: int, added: Tensor | None) -> list[Tensor]:
    """`[repeats * tokens, heads, size]` -> `[repeats, heads, tokens, size]`.

    The fused op takes one head size for all its tensors, and one dtype for them and the mask.
    """
    size = max([tensor.shape[-1] for tensor in tensors])
    batched = []
    for tensor in tensors:
        rows, heads, own_size = tensor.shape
        if own_size != size:
            tensor = F.pad(tensor, (0, size - own_size))
        if added is not None:
            tensor = tensor.to(added.dtype)
        # An unflatten and a transpose in one op, which counts in a decoding step.
        tokens = rows // repeats
        token_stride, head_stride, channel_stride = tensor.stride()
        strides = (tokens * token_stride, head_stride, token_stride, channel_stride)
        batched.append(tensor.as_strided((repeats, heads, tokens, size), strides))
    return batched


def _unbatched(tensor: Tensor, size: int | None = None) -> Tensor:
    """The inverse of `_batched`. `size` is the head size before any padding."""
    flat = tensor.transpose(1, 2).flatten(0, 1)
    if size is None or size == flat.shape[-1]:
        return flat
    return flat[..., :size]


# Cutting the tiles into calls


def _calls(q: Tensor, work: Work, fused: bool) -> Iterator[Call]:
    if fused and _is_bare(work):
        return _large_calls(q, work)
    return _bounded_calls(q, work, fused)


def _large_calls(q: Tensor, work: Work) -> Iterator[Call]:
    """For the fused op on bare tiles, which needs memory for a mask only along a band's edges."""
    key = ("portable", work.tiles)
    if key not in work.cache:
        pieces: list[Tile] = []
        for tile in work.tiles:
            pieces.extend(_fused_cut(tile))
        work.cache[key] = _repeats(pieces)
    for tile, repeats in work.cache[key]:
        if tile.is_full or tile.is_causal:
            yield tile, repeats, None
        else:
            at_origin = tile.shift(-tile.q_start, -tile.k_start)  # so that equal bands share a cached mask
            yield tile, repeats, _band_mask(at_origin, q.dtype)


def _bounded_calls(q: Tensor, work: Work, fused: bool) -> Iterator[Call]:
    """Tiles so small that their scores, or what is added to them, can be held in memory."""
    on_cpu = q.device.type == "cpu"
    if fused:
        most_scores = _FUSED_SCORES
    elif on_cpu:
        most_scores = _PLAIN_SCORES_ON_CPU
    else:
        most_scores = _PLAIN_SCORES_ON_DEVICE
    most_pairs = most_scores // q.shape[1]
    most_queries = max(math.isqrt(most_pairs) // 2, _SHORTEST_SIDE)
    # Skipping a hidden tile needs its values on the host, which would stall any other device.
    skips_hidden = on_cpu and work.allow is not None
    for tile in work.tiles:
        queries = min(most_queries, tile.shape[0])
        for block in tile.blocks(queries, max(most_pairs // queries, _SHORTEST_SIDE)):
            added = _bias_and_mask(block, q, work)
            if added is None:
                yield block, 1, None
            elif not (skips_hidden and added.isneginf().all()):
                yield block, 1, added[None] if fused else added


def _with_few_keys(calls: Iterator[Call]) -> Iterator[Call]:
    """Few keys at a time keep the backward pass's scores in the cache. With small heads, those are most of its data."""
    for tile, repeats, added in calls:
        queries = tile.shape[0]
        if repeats == 1 and added is None and tile.is_full and queries > _EDGE:
            for strip in tile.blocks(queries, _EDGE):
                yield strip, 1, None
        else:
            yield tile, repeats, added


def _fused_cut(tile: Tile) -> Iterator[Tile]:
    """Full rectangles, as large as can be, and small tiles along the band's edges.

    The fused op computes up to 512 hidden keys for each query of a causal tile, and a mask slows all of a call.
    """
    q_start, q_stop, k_start, k_stop, left, right = tile
    queries = q_stop - q_start
    # All the queries see the keys `common_start .. common_stop`, and what lies on either side is square.
    common_start = k_start if left is None else k_stop - left
    common_stop = k_stop if right is None else k_stop - queries + right
    has_wide_middle = common_stop - common_start >= _EDGE // 2
    if tile.is_full or (queries <= _EDGE and not has_wide_middle):
        yield tile
        return
    if has_wide_middle:
        key_cuts = (k_start, common_start, common_stop, k_stop)
        parts = [tile.clip(q_start, q_stop, start, stop) for start, stop in pairwise(key_cuts)]
    else:  # halve the queries, at a multiple of `_EDGE`
        middle = q_start + math.ceil(queries / (2 * _EDGE)) * _EDGE
        parts = [tile.clip(q_start, middle, k_start, k_stop), tile.clip(middle, q_stop, k_start, k_stop)]
    for part in parts:
        if part is not None:
            yield from _fused_cut(part)


def _repeats(tiles: list[Tile]) -> list[tuple[Tile, int]]:
    """Join equal tiles that follow each other along the diagonal, such as batch rows, image windows or a band's edge.

    Returns the first tile of each call, and how often it repeats.
    """
    first_tiles: list[Tile] = []
    repeats: list[int] = []
    continued_by: dict[Tile, int] = {}  # from the tile that would continue a call, to that call
    for tile in tiles:
        call = continued_by.pop(tile, None)
        if call is None:
            call = len(first_tiles)
            first_tiles.append(tile)
            repeats.append(0)
        repeats[call] += 1
        has_room = (repeats[call] + 1) * max(tile.shape) <= _JOINED_ROWS
        if has_room:
            continued_by[tile.shift(*tile.shape)] = call
    return list(zip(first_tiles, repeats, strict=True))


# What is added to the scores


@lru_cache(maxsize=8)
def _band_mask(tile: Tile, dtype: torch.dtype) -> Tensor:
    """`[1, 1, queries, keys]` on the CPU: 0 inside the band, and minus infinity outside."""
    device = torch.device("cpu")
    return torch.zeros(1, 1, *tile.shape, dtype=dtype, device=device).masked_fill_(~tile.visible(device), -math.inf)


def _bias_and_mask(tile: Tile, q: Tensor, work: Work) -> Tensor | None:
    """`[heads or 1, queries or 1, keys]`, or None if there is nothing to add."""
    if tile.is_full and _is_bare(work):
        return None
    head, query, key = _indices(tile, q)
    if work.learned_bias is None:
        added = q.new_zeros(1, 1, tile.shape[1], dtype=wide(q.dtype))
    else:
        added = work.learned_bias.values(tile).to(wide(q.dtype))
    if work.bias is not None:
        added = added + work.bias(head, query, key).to(added.dtype)
    if work.allow is not None:
        added = torch.where(work.allow(head, query, key), added, -math.inf)
    if not tile.is_full:
        added = torch.where(tile.visible(q.device), added, -math.inf)
    return added.contiguous()


def _kept(tile: Tile, q: Tensor, work: Work) -> Tensor | None:
    """`[heads, queries, keys]`, 1 at the weights that dropout keeps and 0 at the others. None without dropout."""
    if work.dropout is None:
        return None
    # A CPU converts bytes several times as fast as bools.
    return work.dropout.keeps(*_indices(tile, q)).view(torch.uint8).to(wide(q.dtype))


def _indices(tile: Tile, q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The tile's heads, queries and keys, which broadcast to `[heads, queries, keys]`."""
    head = torch.arange(q.shape[1], device=q.device).view(-1, 1, 1)
    query = torch.arange(tile.q_start, tile.q_stop, device=q.device).view(1, -1, 1)
    key = torch.arange(tile.k_start, tile.k_stop, device=q.device).view(1, 1, -1)
    return head, query, key
