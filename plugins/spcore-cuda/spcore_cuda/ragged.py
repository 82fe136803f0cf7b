"""Many tiles in one variable-length call: FlashAttention, or the memory-efficient op where that cannot run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

import spcore
from spcore import Tile, TileBatch, Work
from spcore_cuda.tensors import aligned, dense, padded_size, upload

# A variable-length call gives a few queries one thread block a head, however many keys they have. A dense call splits
# the keys over the GPU. Decoding has more than one query, since the engine turns a KV head's query heads into rows.
_FEW_QUERIES, _LONG_CACHE = 64, 2048


@dataclass(frozen=True)
class Call:
    """A batch, with its offsets on the device and its longest sequences."""

    batch: TileBatch
    q_offsets: Tensor
    k_offsets: Tensor
    max_queries: int
    max_keys: int

    @classmethod
    def of(cls, batch: TileBatch, device: torch.device) -> Call:
        longest = map(max, zip(*(tile.shape for tile in batch.tiles), strict=True))
        return cls(batch, upload(batch.q_offsets, device), upload(batch.k_offsets, device), *longest)

    @cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """Each query's sequence, and its position in it."""
        rows = torch.arange(self.batch.q_offsets[-1], dtype=torch.int32, device=self.q_offsets.device)
        sequence = torch.searchsorted(self.q_offsets, rows, right=True) - 1
        return sequence, (rows - self.q_offsets[sequence]).long()


class FlashKernel:
    """Any tiles, in float16 or bfloat16, with head sizes up to 256."""

    name = "flash"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[Any, Tensor, Tensor]]:
        size = padded_size(max(q.shape[-1], v.shape[-1]))
        for call in self._calls(work, q.device):
            queries, keys = call.batch.queries, call.batch.keys
            inputs = [aligned(tensor, size) for tensor in (q[queries], k[keys], v[keys])]
            if len(call.batch.tiles) == 1 and call.batch.tiles[0].is_full:
                out, lse, *_ = torch.ops.aten._flash_attention_forward(
                    *(tensor[None] for tensor in inputs),
                    None,
                    None,
                    call.max_queries,
                    call.max_keys,
                    0.0,
                    False,
                    False,
                    scale=work.scale,
                )
                out, lse = out[0], lse[0]
            else:
                ragged, window = _flash_arguments(call)
                out, lse, *_ = torch.ops.aten._flash_attention_forward(
                    *inputs, *ragged, False, scale=work.scale, **window
                )
            yield queries, out[..., : v.shape[-1]], lse.T

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[Any, Any, Tensor, Tensor, Tensor]]:
        size = padded_size(max(q.shape[-1], v.shape[-1]))
        seed = q.new_empty(2, dtype=torch.uint64)  # used only with dropout
        for call in self._calls(work, q.device):
            queries, keys = call.batch.queries, call.batch.keys
            inputs = [aligned(tensor, size) for tensor in (grad[queries], q[queries], k[keys], v[keys], out[queries])]
            ragged, window = _flash_arguments(call)
            dq, dk, dv = torch.ops.aten._flash_attention_backward(
                *inputs, lse[queries].T.contiguous(), *ragged, seed, seed, scale=work.scale, **window
            )
            yield queries, keys, dq[..., : q.shape[-1]], dk[..., : q.shape[-1]], dv[..., : v.shape[-1]]

    def _calls(self, work: Work, device: torch.device) -> list[Call]:
        if (self.name, device) not in work.cache:
            # The backward pass allocates 128 spare rows for each sequence.
            batches = TileBatch.pack((tile for tile in work.tiles if not _decodes(tile)), device, max_tiles=512)
            batches += TileBatch.pack(filter(_decodes, work.tiles), device, max_tiles=1)
            work.cache[self.name, device] = [Call.of(batch, device) for batch in batches]
        return work.cache[self.name, device]


def _decodes(tile: Tile) -> bool:
    return tile.is_full and tile.shape[0] <= _FEW_QUERIES and tile.shape[1] >= _LONG_CACHE


def _flash_arguments(call: Call) -> tuple[tuple[Any, ...], dict[str, int]]:
    """The two maxima are only bounds, and are raised to avoid two traps.

    With a maximum of one query, the op reorders its statistics. And it takes the maximum of keys for "no limit" on
    the right, which would cut into a tile that has more queries than keys.
    """
    left, right = (-1 if limit is None else limit for limit in (call.batch.left, call.batch.right))
    maxima = max(call.max_queries, 2), max(call.max_keys, call.max_queries)
    causal = (left, right) == (-1, 0)
    return (call.q_offsets, call.k_offsets, *maxima, 0.0, causal), {
        "window_size_left": left,
        "window_size_right": right,
    }


class EfficientKernel:
    """float32, large heads and GPUs before Ampere. What the op cannot do goes to the portable kernel."""

    name = "efficient"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[Any, Tensor, Tensor]]:
        calls, others = self._plan(work, q.device)
        for call in calls:
            queries, keys = call.batch.queries, call.batch.keys
            mask_type, window = _efficient_mask(call.batch)
            out, lse, *_ = torch.ops.aten._efficient_attention_forward(
                *_ungrouped(q.shape[1], q[queries], k[keys], v[keys]),
                bias=None,
                cu_seqlens_q=call.q_offsets,
                cu_seqlens_k=call.k_offsets,
                max_seqlen_q=call.max_queries,
                max_seqlen_k=call.max_keys,
                dropout_p=0.0,
                custom_mask_type=mask_type,
                compute_log_sumexp=True,
                scale=work.scale,
                window_size=window,
            )
            yield queries, out[0, ..., : v.shape[-1]], lse.transpose(1, 2)[call.places]
        if others.tiles:
            yield from spcore.portable_kernel.forward(q, k, v, others)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[Any, Any, Tensor, Tensor, Tensor]]:
        calls, others = self._plan(work, q.device)
        heads, seed = q.shape[1], torch.zeros((), dtype=torch.int64, device="cpu")
        for call in calls:
            queries, keys = call.batch.queries, call.batch.keys
            mask_type, window = _efficient_mask(call.batch)
            statistics = lse.new_full((len(call.batch.tiles), heads, padded_size(call.max_queries, 32)), torch.inf)
            statistics.transpose(1, 2)[call.places] = lse[queries]
            *inputs, merged = _ungrouped(heads, grad[queries], q[queries], k[keys], v[keys], out[queries])
            dq, dk, dv, _ = torch.ops.aten._efficient_attention_backward(
                *inputs,
                bias=None,
                out=merged,
                cu_seqlens_q=call.q_offsets,
                cu_seqlens_k=call.k_offsets,
                max_seqlen_q=call.max_queries,
                max_seqlen_k=call.max_keys,
                logsumexp=statistics,
                dropout_p=0.0,
                philox_seed=seed,
                philox_offset=seed,
                custom_mask_type=mask_type,
                bias_requires_grad=False,
                scale=work.scale,
                window_size=window,
            )
            yield queries, keys, dq[0, ..., : q.shape[-1]], _regrouped(dk, k), _regrouped(dv, v)
        if others.tiles:
            yield from spcore.portable_kernel.backward(grad, q, k, v, out, lse, others)

    def _plan(self, work: Work, device: torch.device) -> tuple[list[Call], Work]:
        if (self.name, device) not in work.cache:
            parts = [_efficient_cut(tile) for tile in work.tiles]
            fused = sorted((tile for tile, _ in parts if tile), key=_length_class)
            others = tuple(tile for _, tile in parts if tile)
            classes = (alike for _, alike in groupby(fused, _length_class))
            batches = [batch for alike in classes for batch in TileBatch.pack(alike, device, max_tiles=64)]
            work.cache[self.name, device] = [Call.of(batch, device) for batch in batches], others, {}
        calls, others, cache = work.cache[self.name, device]
        return calls, replace(work, tiles=others, cache=cache, needs_lse=True)


def _efficient_cut(tile: Tile) -> tuple[Tile | None, Tile | None]:
    """The part that the op can do, and the rest.

    Its only band is a causal window, which the backward pass counts from the top left, so that must be square.
    """
    if tile.left is None and tile.right in (None, 0):
        return tile, None
    if tile.right != 0:
        return None, tile
    q0, q1, k0, k1 = tile[:4]
    corner = k1 - (q1 - q0)
    return tile.clip(q0, q1, corner, k1), tile.clip(q0, q1, k0, corner)


def _length_class(tile: Tile) -> int:
    """The backward pass allocates the longest sequence's `dq` for every sequence, so a call holds like lengths."""
    return max(tile.shape[0], 64).bit_length()


def _efficient_mask(batch: TileBatch) -> tuple[int, int | None]:
    """The mask type (none, or causal from the bottom right), and a window that counts the query's own key."""
    return 0 if batch.right is None else 2, None if batch.left is None else batch.left + 1


def _ungrouped(heads: int, *tensors: Tensor) -> list[Tensor]:
    """`[T, H or G, D]` -> `[1, T, H, D]`: the op knows no grouped heads."""
    repeated = (t[:, :, None].expand(-1, -1, heads // t.shape[1], -1).flatten(1, 2) for t in tensors)
    return [dense(tensor, padded_size(tensor.shape[-1]))[None] for tensor in repeated]


def _regrouped(grad: Tensor, like: Tensor) -> Tensor:
    return grad[0, ..., : like.shape[-1]].unflatten(1, (like.shape[1], -1)).sum(2, dtype=torch.float32)
