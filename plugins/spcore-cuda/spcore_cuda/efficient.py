"""torch's memory-efficient op, where FlashAttention cannot run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

import spcore
from spcore import Rows, Tile, TileBatch, Work
from spcore_cuda.calls import Call, pack, pack_in_place, reads_a_cache
from spcore_cuda.draws import Draws
from spcore_cuda.tensors import dense, padded_size

_MAX_TILES = 64  # in one call
_NO_MASK, _CAUSAL_FROM_BOTTOM_RIGHT = 0, 2  # values of `custom_mask_type`


class EfficientKernel:
    """float32, large heads and GPUs before Ampere. What the op cannot do goes to the portable kernel."""

    name = "efficient"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[Rows, Tensor, Tensor]]:
        calls, others = self._plan(work, q.device, in_place=work.dropout is None and reads_a_cache(work.tiles))
        for number, call in enumerate(calls):
            draws = Draws(work.dropout, self.name, number)
            queries, keys = call.batch.queries, call.batch.keys
            mask_type, window = _efficient_mask(call.batch)
            op = partial(
                torch.ops.aten._efficient_attention_forward,
                *_ungrouped(q.shape[1], q[queries], k[keys], v[keys]),
                bias=None,
                **_offsets(call, work),
                max_seqlen_q=call.max_queries,
                max_seqlen_k=call.max_keys,
                dropout_p=draws.probability,
                custom_mask_type=mask_type,
                compute_log_sumexp=True,
                scale=work.scale,
                window_size=window,
            )
            out, lse = draws.forward(q.device, op, state_at=2)
            yield queries, out[0, ..., : v.shape[-1]], lse.transpose(1, 2)[call.places]
        if others.tiles:
            yield from spcore.portable_kernel.forward(q, k, v, others)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[Rows, Rows, Tensor, Tensor, Tensor]]:
        calls, others = self._plan(work, q.device)
        heads = q.shape[1]
        no_state = torch.zeros((), dtype=torch.int64, device="cpu")
        for number, call in enumerate(calls):
            draws = Draws(work.dropout, self.name, number)
            queries, keys = call.batch.queries, call.batch.keys
            mask_type, window = _efficient_mask(call.batch)
            # The op takes the lse as [sequences, heads, padded length].
            statistics = lse.new_full((len(call.batch.tiles), heads, padded_size(call.max_queries, 32)), torch.inf)
            statistics.transpose(1, 2)[call.places] = lse[queries]
            *inputs, merged = _ungrouped(heads, grad[queries], q[queries], k[keys], v[keys], out[queries])
            seed, offset = draws.state(no_state)
            dq, dk, dv, _ = torch.ops.aten._efficient_attention_backward(
                *inputs,
                bias=None,
                out=merged,
                **_offsets(call, work),
                max_seqlen_q=call.max_queries,
                max_seqlen_k=call.max_keys,
                logsumexp=statistics,
                dropout_p=draws.probability,
                philox_seed=seed,
                philox_offset=offset,
                custom_mask_type=mask_type,
                bias_requires_grad=False,
                scale=work.scale,
                window_size=window,
            )
            yield queries, keys, dq[0, ..., : q.shape[-1]], _regrouped(dk, k), _regrouped(dv, v)
        if others.tiles:
            yield from spcore.portable_kernel.backward(grad, q, k, v, out, lse, others)

    def _plan(self, work: Work, device: torch.device, *, in_place: bool = False) -> tuple[list[Call], Work]:
        """The op's calls, and the work that is left for the portable kernel."""
        most_tiles = _MAX_TILES if work.dropout is None else 1  # see `_offsets`
        key = (self.name, device, in_place, most_tiles)
        if key not in work.cache:
            parts = [_divide(tile) for tile in work.tiles]
            fused = sorted((tile for tile, _ in parts if tile is not None), key=_length_class)
            others = tuple(tile for _, tile in parts if tile is not None)
            pack_tiles = pack_in_place if in_place else pack
            calls: list[Call] = []
            for _, alike in groupby(fused, _length_class):
                calls += pack_tiles(alike, device, most_tiles)
            work.cache[key] = (calls, others, {})  # the portable kernel needs a cache of its own for its tiles
        calls, others, cache = work.cache[key]
        return calls, replace(work, tiles=others, cache=cache, needs_lse=True)


def _offsets(call: Call, work: Work) -> dict[str, Tensor | None]:
    """With dropout, each call is one dense tile, as torch's own calls are: the op numbers its draws by the lengths."""
    if work.dropout is not None:
        return {"cu_seqlens_q": None, "cu_seqlens_k": None}
    return {"cu_seqlens_q": call.q_offsets, "cu_seqlens_k": call.k_offsets}


def _divide(tile: Tile) -> tuple[Tile | None, Tile | None]:
    """The part that the op can do, and the rest.

    Its only band is a causal window, which the backward pass counts from the top left, so that must be square.
    """
    if tile.left is None and tile.right in (None, 0):
        return tile, None
    if tile.right != 0:
        return None, tile
    square_start = tile.k_stop - tile.shape[0]
    square = tile.clip(tile.q_start, tile.q_stop, square_start, tile.k_stop)
    before_it = tile.clip(tile.q_start, tile.q_stop, tile.k_start, square_start)
    return square, before_it


def _length_class(tile: Tile) -> int:
    """The backward pass allocates the longest sequence's `dq` for every sequence, so a call holds like lengths."""
    return max(tile.shape[0], 64).bit_length()


def _efficient_mask(batch: TileBatch) -> tuple[int, int | None]:
    """The mask type, and a window that counts the query's own key."""
    mask_type = _NO_MASK if batch.right is None else _CAUSAL_FROM_BOTTOM_RIGHT
    window = None if batch.left is None else batch.left + 1
    return mask_type, window


def _ungrouped(heads: int, *tensors: Tensor) -> list[Tensor]:
    """`[T, H or G, D]` -> `[1, T, H, D]`: the op knows no grouped heads."""
    results = []
    for tensor in tensors:
        repeated = tensor[:, :, None].expand(-1, -1, heads // tensor.shape[1], -1).flatten(1, 2)
        results.append(dense(repeated, padded_size(repeated.shape[-1]))[None])
    return results


def _regrouped(grad: Tensor, like: Tensor) -> Tensor:
    """`[1, T, H, D]` -> `[T, G, D]`: a KV head's gradient is the sum over its copies."""
    return grad[0, ..., : like.shape[-1]].unflatten(1, (like.shape[1], -1)).sum(2, dtype=torch.float32)
