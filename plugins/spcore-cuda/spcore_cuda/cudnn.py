"""cuDNN for large dense tiles, padded to one of a limited number of shapes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from spcore import Kernel, Rows, Work
from spcore_cuda import cudnn_share
from spcore_cuda.cudnn_share import Sizes, padded_shape
from spcore_cuda.draws import Draws
from spcore_cuda.tensors import aligned, heads_first, padded_size, tokens_first

# A query with this log-sum-exp gives every key a weight of zero, and so adds nothing to their gradients.
_WEIGHTLESS = 1e30


class CudnnKernel:
    """One call for each tile, which must be full, or square and causal.

    A tile is padded with the rows that follow it. No real query sees a padded key, since only causal tiles get any,
    and the results of padded queries are dropped.
    """

    name = "cudnn"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for number, tile in enumerate(work.tiles):
            draws = Draws(work.dropout, self.name, number)
            real_queries = tile.shape[0]
            queries, keys = padded_shape(tile)
            inputs = _input(q, tile.q_start, queries), _input(k, tile.k_start, keys), _input(v, tile.k_start, keys)
            # After the inputs: no bias, with the lse, the dropout, the mask, and no debug mask.
            options = None, True, draws.probability, tile.is_causal, False
            op = partial(torch.ops.aten._scaled_dot_product_cudnn_attention, *inputs, *options, scale=work.scale)
            out, lse = draws.forward(q.device, op, state_at=6)
            out = tokens_first(out, v.shape[-1])
            lse = lse.reshape(q.shape[1], -1).T
            yield tile.queries, out[:real_queries], lse[:real_queries]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor]]:
        no_state = q.new_empty((), dtype=torch.int64)
        for number, tile in enumerate(work.tiles):
            draws = Draws(work.dropout, self.name, number)
            real_queries, real_keys = tile.shape
            queries, keys = padded_shape(tile)
            # The op wants these two in one layout.
            d_out, merged = (
                heads_first(_rows(tensor, tile.q_start, queries), padded_size(v.shape[-1])) for tensor in (grad, out)
            )
            statistics = lse.new_full((1, q.shape[1], queries, 1), _WEIGHTLESS)
            statistics[0, :, :real_queries, 0] = lse[tile.queries].T
            bias = offsets = None
            dq, dk, dv = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
                d_out,
                _input(q, tile.q_start, queries),
                _input(k, tile.k_start, keys),
                _input(v, tile.k_start, keys),
                merged,
                statistics,
                *draws.state(no_state),
                bias,
                offsets,
                offsets,
                queries,
                keys,
                draws.probability,
                tile.is_causal,
                scale=work.scale,
            )
            dq, dk, dv = tokens_first(dq, q.shape[-1]), tokens_first(dk, k.shape[-1]), tokens_first(dv, v.shape[-1])
            yield tile.queries, tile.keys, dq[:real_queries], dk[:real_keys], dv[:real_keys]


def _rows(tensor: Tensor, start: int, count: int) -> Tensor:
    """`count` rows from `start` on: a view, or past the tensor's end, a copy that is filled up with zeros."""
    rows = tensor[start : start + count]
    missing = count - rows.shape[0]
    return torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])]) if missing else rows


def _input(tensor: Tensor, start: int, count: int) -> Tensor:
    """Those rows as `[1, H, count, size]`, with strides that depend on nothing else in the batch: each costs a plan."""
    size = padded_size(tensor.shape[-1])
    rows = aligned(_rows(tensor, start, count), size)
    if rows.stride(1) != size:
        return heads_first(rows, size)
    # The columns of an exchange's buffer are read where they lie.
    return rows.as_strided((1, rows.shape[1], count, size), (count * rows.stride(0), size, rows.stride(0), 1))


class WithCudnn:
    """cuDNN where it saves time, and `rest` on all that it leaves."""

    rates = cudnn_share.RATES

    def __init__(self, rest: Kernel) -> None:
        self.rest = rest
        self.name = f"cudnn+{rest.name}"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[Rows, Tensor, Tensor]]:
        for kernel, share in self._shares(q, k, work):
            yield from kernel.forward(q, k, v, share)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[Rows, Rows, Tensor, Tensor, Tensor]]:
        for kernel, share in self._shares(q, k, work):
            yield from kernel.backward(grad, q, k, v, out, lse, share)

    def _shares(self, q: Tensor, k: Tensor, work: Work) -> list[tuple[Kernel, Work]]:
        """Each kernel that has something to do, and its part of the work."""
        key = (self.name, q.shape, k.shape)
        if key not in work.cache:
            sizes = Sizes(q.shape[0], k.shape[0], q.shape[1], k.shape[1], q.shape[2])
            taken, left = cudnn_share.divide(work.tiles, sizes)
            work.cache[key] = (tuple(taken), tuple(left), {})  # `rest` needs a cache of its own for its other tiles
        cudnn_tiles, other_tiles, cache = work.cache[key]
        if not cudnn_tiles:
            return [(self.rest, work)]
        shares: list[tuple[Kernel, Work]] = [(CudnnKernel(), replace(work, tiles=cudnn_tiles))]
        if other_tiles:
            shares.append((self.rest, replace(work, tiles=other_tiles, cache=cache, needs_lse=True)))
        return shares
