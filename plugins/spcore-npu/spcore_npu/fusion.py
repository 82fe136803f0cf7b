"""Tiles on `npu_fusion_attention` and its gradient op."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spcore import Dropout, Rows, TileBatch, Work

# The op's limits for one call.
MAX_SEQUENCES = 1024
MAX_ROWS = 1_000_000
_LANES = 8  # the statistics repeat each value this often
_CAUSAL_FROM_BOTTOM_RIGHT, _BAND = 3, 4  # values of `sparse_mode`
_FEW_QUERIES = 128  # in a tile of a decoding step, where the heads that share a key are rows
_FREE_CALLS = 8  # so many are always cheaper than gathering the keys
_KEYS_FOR_A_CALL = 4096  # one more call costs about as much as a copy of this many keys


class FusionKernel:
    """Any tiles, in both passes. The rows of a call are gathered unless they are adjacent."""

    name = "npu-fusion"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[Rows, Tensor, Tensor]]:
        size = max(q.shape[-1], v.shape[-1])
        for number, call in enumerate(plan_calls(work, q.device)):
            yield call.attend(q, k, v, work.scale, value_size=size, dropout=work.dropout, number=number)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[Rows, Rows, Tensor, Tensor, Tensor]]:
        import torch_npu

        size = max(q.shape[-1], v.shape[-1])
        for number, call in enumerate(plan_calls(work, q.device)):
            draws = {} if work.dropout is None else work.dropout.saved[FusionKernel.name, number]
            queries, keys = call.batch.queries, call.batch.keys
            inputs = [call.to_layout(tensor, size) for tensor in (q[queries], k[keys], v[keys], grad[queries])]
            merged = call.to_layout(out[queries], size)
            # The op's weights are exp(score - peak) / total, so the log-sum-exp is a peak with a total of 1.
            peak = call.to_statistics(lse[queries])
            dq, dk, dv, *_ = torch_npu.npu_fusion_attention_grad(
                *inputs,
                q.shape[1],
                call.layout,
                softmax_max=peak,
                softmax_sum=torch.ones_like(peak),
                attention_in=merged,
                scale_value=work.scale,
                **call.arguments,
                **draws,
            )
            yield queries, keys, _from_layout(dq, q), _from_layout(dk, k), _from_layout(dv, v)


class InPlaceKernel(FusionKernel):
    """Also reads a cache where it lies, which asks more of the op: sequences without queries, and narrow values."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[Rows, Tensor, Tensor]]:
        calls = _plan_in_place(work, q.device)
        if calls is None:
            yield from super().forward(q, k, v, work)
            return
        for call in calls:
            yield call.attend(q, k, v, work.scale, value_size=v.shape[-1])


@dataclass(frozen=True)
class Call:
    """A batch in the op's terms: dense ("BSND") if its sequences have one shape, else ragged ("TND")."""

    batch: TileBatch
    device: torch.device

    @cached_property
    def layout(self) -> str:
        tiles = self.batch.tiles
        has_gaps = len(self.batch.k_offsets) > len(tiles) + 1
        has_one_shape = len({tile.shape for tile in tiles}) == 1
        return "BSND" if has_one_shape and not has_gaps else "TND"

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        *,
        value_size: int,
        dropout: Dropout | None = None,
        number: int = 0,
    ) -> tuple[Rows, Tensor, Tensor]:
        """The batch's query rows, output and log-sum-exp. Values get `value_size` channels, and keys at least that.

        What the gradient op needs to draw the same `dropout` is saved there, under this call's `number`.
        """
        import torch_npu

        queries, keys = self.batch.queries, self.batch.keys
        heads = q.shape[1]
        size = max(q.shape[-1], value_size)
        inputs = self.to_layout(q[queries], size), self.to_layout(k[keys], size), self.to_layout(v[keys], value_size)
        op = partial(torch_npu.npu_fusion_attention, *inputs, heads, self.layout, scale=scale, **self.arguments)
        if dropout is None:
            out, peak, total, *_ = op()
        else:
            keep_prob = 1 - dropout.probability
            with dropout.seeded(q.device, FusionKernel.name, number):
                out, peak, total, _, seed, offset, numels = op(keep_prob=keep_prob)
            draws = {"keep_prob": keep_prob, "seed": seed, "offset": offset, "numels": numels}
            dropout.saved[FusionKernel.name, number] = draws
        lse = (peak[..., 0] + total[..., 0].log()).flatten()[self.places(heads)]
        return queries, _from_layout(out, v), lse

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The lengths and the mask. The op reads lengths on the CPU, where the tiles already are."""
        batch = self.batch
        arguments: dict[str, Any] = {}
        if self.layout == "TND":
            arguments |= {"actual_seq_qlen": list(batch.q_offsets[1:]), "actual_seq_kvlen": list(batch.k_offsets[1:])}
        if (batch.left, batch.right) == (None, None):
            return arguments
        arguments["atten_mask"] = _compressed_mask(self.device)  # without it, the op silently ignores the mode
        if (batch.left, batch.right) == (None, 0):
            return arguments | {"sparse_mode": _CAUSAL_FROM_BOTTOM_RIGHT}
        unlimited = max(max(tile.shape) for tile in batch.tiles)
        left, right = (unlimited if limit is None else limit for limit in (batch.left, batch.right))
        return arguments | {"sparse_mode": _BAND, "pre_tockens": left, "next_tockens": right}

    def to_layout(self, tensor: Tensor, size: int) -> Tensor:
        """`[T, H, D]` as the op takes it. Zero channels give keys and values one size, and change no score."""
        if tensor.shape[-1] != size:
            tensor = F.pad(tensor, (0, size - tensor.shape[-1]))
        tensor = tensor.contiguous()
        return tensor if self.layout == "TND" else tensor.unflatten(0, (len(self.batch.tiles), -1))

    def places(self, heads: int) -> Tensor:
        """Where each `[query, head]` is in the statistics' memory.

        In both layouts, each sequence is one `[heads, length]` block, although ragged ones claim the shape `[T, H]`.
        """
        start, position, length = self._sequences
        return start * heads + position + length * torch.arange(heads, device=self.device)

    def to_statistics(self, values: Tensor) -> Tensor:
        """`[T, H]` as the op lays out its softmax statistics."""
        queries, heads = values.shape
        memory = values.new_empty(queries * heads)
        memory[self.places(heads)] = values
        shape = (queries, heads) if self.layout == "TND" else (len(self.batch.tiles), heads, -1)
        return memory.view(shape).unsqueeze(-1).repeat(*[1] * len(shape), _LANES)

    @cached_property
    def _sequences(self) -> Tensor:
        """For each query, its sequence's start, its position in it and its length, as `[3, T, 1]`."""
        offsets = np.array(self.batch.q_offsets, dtype=np.int64)
        lengths = np.diff(offsets)
        start = np.repeat(offsets[:-1], lengths)
        position = np.arange(offsets[-1]) - start
        table = np.stack([start, position, np.repeat(lengths, lengths)])
        return torch.from_numpy(table[..., None]).to(self.device, non_blocking=True)


def plan_calls(work: Work, device: torch.device) -> list[Call]:
    """The calls that cover the work's tiles. All layers with this work share them."""
    key = (FusionKernel.name, device)
    if key not in work.cache:
        batches = TileBatch.pack(work.tiles, device, max_tiles=MAX_SEQUENCES, max_rows=MAX_ROWS)
        work.cache[key] = [Call(batch, device) for batch in batches]
    return work.cache[key]


def _plan_in_place(work: Work, device: torch.device) -> list[Call] | None:
    """Calls on slices of the keys, for work with few queries in each tile. None if gathering the keys is cheaper."""
    key = (FusionKernel.name, "in place", device)
    if key not in work.cache:
        work.cache[key] = _calls_in_place(work, device)
    return work.cache[key]


def _calls_in_place(work: Work, device: torch.device) -> list[Call] | None:
    if any(tile.shape[0] > _FEW_QUERIES for tile in work.tiles):
        return None
    batches = TileBatch.pack(work.tiles, device, max_tiles=MAX_SEQUENCES, max_rows=MAX_ROWS, key_gaps=True)
    keys = sum(tile.shape[1] for tile in work.tiles)
    if len(batches) > _FREE_CALLS + keys // _KEYS_FOR_A_CALL:
        return None
    return [Call(batch, device) for batch in batches]


def _from_layout(tensor: Tensor, like: Tensor) -> Tensor:
    """The inverse of `Call.to_layout`: `[T, H, D]`, with as many channels as `like`."""
    return tensor.flatten(0, -3)[..., : like.shape[-1]]


@cache
def _compressed_mask(device: torch.device) -> Tensor:
    """The one mask that stands for causal and banded attention at any length. True hides a key."""
    return torch.ones(2048, 2048, dtype=torch.bool, device="cpu").triu_(1).to(device)
