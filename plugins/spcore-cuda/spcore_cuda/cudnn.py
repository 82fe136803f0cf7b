"""cuDNN for large dense tiles. It spends about 0.1 s on each new shape, so it only ever sees a few."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spcore import Kernel, Tile, Work
from spcore_cuda.tensors import heads_first, padded_size, tokens_first

SIZES = (32768, 16384, 8192, 4096)  # each a multiple of the next
LEAST_SCORES = 16 * 4096**2  # over all heads; a smaller call is mostly launch time


class CudnnKernel:
    """One call for each tile, which must be full, or square and causal."""

    name = "cudnn"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for tile in work.tiles:
            inputs = _inputs(q[tile.queries], k[tile.keys], v[tile.keys])
            out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
                *inputs, None, True, 0.0, tile.is_causal, False, scale=work.scale
            )
            yield tile.queries, tokens_first(out, v.shape[-1]), lse.reshape(q.shape[1], -1).T

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor]]:
        seed = q.new_empty((), dtype=torch.int64)  # read only with dropout
        for tile in work.tiles:
            queries, keys = tile.queries, tile.keys
            inputs = _inputs(grad[queries], q[queries], k[keys], v[keys], out[queries])
            statistics = lse[queries].T.clone(memory_format=torch.contiguous_format).view(1, q.shape[1], -1, 1)
            bias = offsets = None
            grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
                *inputs,
                statistics,
                seed,
                seed,
                bias,
                offsets,
                offsets,
                *tile.shape,
                0.0,
                tile.is_causal,
                scale=work.scale,
            )
            dq, dk, dv = (tokens_first(piece, like.shape[-1]) for piece, like in zip(grads, (q, k, v), strict=True))
            yield queries, keys, dq, dk, dv


def _inputs(*tensors: Tensor) -> list[Tensor]:
    return [heads_first(tensor, padded_size(tensor.shape[-1])) for tensor in tensors]


class WithCudnn:
    """cuDNN on the pieces of fixed sizes, and `rest` on all that they leave."""

    def __init__(self, rest: Kernel) -> None:
        self.rest, self.name = rest, f"cudnn+{rest.name}"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[Any]:
        for kernel, share in self._shares(q.shape[1], work):
            yield from kernel.forward(q, k, v, share)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[Any]:
        for kernel, share in self._shares(q.shape[1], work):
            yield from kernel.backward(grad, q, k, v, out, lse, share)

    def _shares(self, heads: int, work: Work) -> Iterator[tuple[Any, Work]]:
        sizes = tuple(size for size in SIZES if heads * size**2 >= LEAST_SCORES)
        key = (self.name, sizes)
        if key not in work.cache:
            work.cache[key] = [(tuple(tiles), {}) for tiles in cut(work.tiles, sizes)]
        for kernel, (tiles, cache) in zip((CudnnKernel(), self.rest), work.cache[key], strict=True):
            if tiles:
                yield kernel, replace(work, tiles=tiles, cache=cache, needs_lse=True)


def cut(tiles: Iterable[Tile], sizes: Sequence[int]) -> tuple[list[Tile], list[Tile]]:
    """Full and square causal pieces whose sides are among `sizes`, and what is left of the tiles."""
    fixed: list[Tile] = []
    rest: list[Tile] = []
    for tile in tiles:
        queries, keys = tile.shape
        causal = (tile.left, tile.right) == (None, 0)
        if not (causal or tile.is_full) or min(queries, keys) < sizes[-1]:
            rest.append(tile)
            continue
        body_stop = tile.q_stop - queries % sizes[-1]
        k_start = tile.k_start + (keys - queries if causal else keys) % sizes[-1]
        for q0, q1 in _spans(tile.q_start, body_stop, sizes):
            diagonal = tile.k_stop - (tile.q_stop - q0) if causal else tile.k_stop
            fixed += [Tile(q0, q1, k0, k1) for k0, k1 in _spans(k_start, diagonal, sizes)]
            if causal:
                fixed.append(Tile(q0, q1, diagonal, diagonal + q1 - q0, None, 0))
        left_edge = tile.clip(tile.q_start, body_stop, tile.k_start, k_start)
        bottom_edge = tile.clip(body_stop, tile.q_stop, tile.k_start, tile.k_stop)
        rest += filter(None, (left_edge, bottom_edge))
    return fixed, rest


def _spans(start: int, stop: int, sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    for size in sizes:
        while stop - start >= size:
            yield start, start + size
            start += size
