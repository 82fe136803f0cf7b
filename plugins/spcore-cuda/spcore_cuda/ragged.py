"""FlashAttention: many tiles in one variable-length call. This is version 2, which ships with torch."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from spcore import Rates, Rows, Tile, Work
from spcore_cuda.calls import Call, pack, pack_in_place, reads_a_cache
from spcore_cuda.cudnn_share import RATES
from spcore_cuda.draws import Draws
from spcore_cuda.tensors import aligned, padded_size

_MAX_TILES = 512  # the backward pass allocates 128 spare rows for each sequence
# A variable-length call gives a few queries one thread block a head, however many keys they have. A dense call splits
# the keys over the GPU.
_LONG_CACHE = 2048


class FlashKernel:
    """Any tiles, in float16 or bfloat16, with head sizes up to 256. A later version overrides the two calls."""

    name = "flash"
    rates = Rates(RATES.flops)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[Rows, Tensor, Tensor]]:
        value_size = v.shape[-1]
        size = padded_size(max(q.shape[-1], value_size))
        for number, call in enumerate(self._forward_calls(work, q.device)):
            queries, keys = call.batch.queries, call.batch.keys
            inputs = aligned(q[queries], size), aligned(k[keys], size), aligned(v[keys], size)
            out, lse = self.attend(*inputs, call, work.scale, Draws(work.dropout, self.name, number))
            if size != value_size:
                out = out[..., :value_size]
            yield queries, out, lse.T

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[Rows, Rows, Tensor, Tensor, Tensor]]:
        size = padded_size(max(q.shape[-1], v.shape[-1]))
        for number, call in enumerate(self._calls(work, q.device)):
            queries, keys = call.batch.queries, call.batch.keys
            inputs = [aligned(tensor, size) for tensor in (grad[queries], q[queries], k[keys], v[keys], out[queries])]
            draws = Draws(work.dropout, self.name, number)
            dq, dk, dv = self.differentiate(inputs, lse[queries].T.contiguous(), call, work.scale, draws)
            yield queries, keys, dq[..., : q.shape[-1]], dk[..., : q.shape[-1]], dv[..., : v.shape[-1]]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float, draws: Draws) -> tuple[Tensor, Tensor]:
        """One call: `out [T, H, D]` and `lse [H, T]`."""
        # After the lengths, the op takes the dropout, whether it is causal, and whether to return a debug mask.
        flash = torch.ops.aten._flash_attention_forward
        if call.is_one_full_tile and not draws.probability:  # the backward pass is ragged, and must draw alike
            lengths = None, None, call.max_queries, call.max_keys
            out, lse, *_ = flash(q[None], k[None], v[None], *lengths, 0.0, False, False, scale=scale)
            return out[0], lse[0]
        ragged = call.q_offsets, call.k_offsets, *call.bounds
        options = draws.probability, call.is_causal, False
        op = partial(flash, q, k, v, *ragged, *options, scale=scale, **call.window(unlimited=-1))
        return draws.forward(q.device, op, state_at=2)

    def differentiate(
        self, inputs: list[Tensor], lse: Tensor, call: Call, scale: float, draws: Draws
    ) -> tuple[Tensor, ...]:
        """One call: from `grad, q, k, v, out` to the gradients of `q`, `k` and `v`."""
        state = draws.state(lse.new_empty(2, dtype=torch.uint64))
        ragged = call.q_offsets, call.k_offsets, *call.bounds
        return torch.ops.aten._flash_attention_backward(
            *inputs, lse, *ragged, draws.probability, call.is_causal, *state, scale=scale, **call.window(unlimited=-1)
        )

    def _calls(self, work: Work, device: torch.device) -> list[Call]:
        key = (self.name, device)
        if key not in work.cache:
            work.cache[key] = pack(work.tiles, device, _MAX_TILES)
        return work.cache[key]

    def _forward_calls(self, work: Work, device: torch.device) -> list[Call]:
        if work.dropout is not None:  # the backward pass draws the same only in the same calls
            return self._calls(work, device)
        key = (self.name, device, "forward")
        if key not in work.cache:
            if reads_a_cache(work.tiles):
                short = [tile for tile in work.tiles if not _is_long(tile)]
                long = [tile for tile in work.tiles if _is_long(tile)]
                calls = pack_in_place(short, device, _MAX_TILES) + pack(long, device, max_tiles=1)
            else:
                calls = self._calls(work, device)
            work.cache[key] = calls
        return work.cache[key]


def _is_long(tile: Tile) -> bool:
    return tile.shape[1] >= _LONG_CACHE
