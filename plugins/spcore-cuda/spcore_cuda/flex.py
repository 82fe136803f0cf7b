"""Compiled FlexAttention, for the soft caps, biases and arbitrary masks that the other ops lack."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

import spcore
from spcore import Rows, Tile, Work
from spcore_cuda.tensors import heads_first, padded_size, tokens_first, upload

log = logging.getLogger("spcore.cuda")

BLOCK = 128
_ALL = slice(None)
_VARIANTS = 64  # compilations allowed: each kind of mask, bias and head count is one, with and without gradients


class FlexKernel:
    """Any tiles, with any function of the scores.

    Args:
        may_fall_back: A model's own bias or mask function may not compile. Hand over to the portable kernel if so.
    """

    name = "flex"

    def __init__(self, may_fall_back: bool = False) -> None:
        self._may_fall_back = may_fall_back
        self._failed = False

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterable[tuple[Rows, Tensor, Tensor]]:
        return self._either(_forward, spcore.portable_kernel.forward, q, k, v, work)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterable[tuple[Rows, Rows, Tensor, Tensor, Tensor]]:
        return self._either(_backward, spcore.portable_kernel.backward, grad, q, k, v, out, lse, work)

    def _either(self, fused: Callable[..., Any], portable: Callable[..., Any], *arguments: Any) -> Iterable[Any]:
        # Decoding has few queries and new lengths at every step: compiling for it would cost more than it saves.
        queries = len(arguments[0])
        if not self._failed and queries >= BLOCK:
            try:
                return fused(*arguments)
            except Exception as error:
                if not self._may_fall_back or isinstance(error, torch.OutOfMemoryError):
                    raise
                self._failed = True
                log.warning("FlexAttention failed, so the slower portable kernel takes its place: %s", error)
        return portable(*arguments)


def _forward(q: Tensor, k: Tensor, v: Tensor, work: Work) -> list[tuple[slice, Tensor, Tensor]]:
    inputs = _inputs(q, k, v)
    pieces = []
    for mask in _masks(q, k, work):
        out, lse = _attend(inputs, mask, work)
        pieces.append((_ALL, tokens_first(out, v.shape[-1]), lse[0].T))
    return pieces


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
) -> list[tuple[slice, slice, Tensor, Tensor, Tensor]]:
    """The public op takes no merged statistics. So run it again, and differentiate its share of the merge:

    merged = sum(weight * part), where weight = exp(part_lse - lse).
    """
    inputs = [tensor.requires_grad_() for tensor in _inputs(q, k, v)]
    grad, out = _inputs(grad, out)
    pieces = []
    for mask in _masks(q, k, work):
        with torch.enable_grad():
            part, part_lse = _attend(inputs, mask, work)
        weight = (part_lse - lse.T).exp()
        d_lse = weight * ((part.float() - out) * grad).sum(-1)
        d_part = (grad * weight[..., None]).to(grad.dtype)
        dq, dk, dv = torch.autograd.grad((part, part_lse), inputs, (d_part, d_lse))
        dq, dk, dv = tokens_first(dq, q.shape[-1]), tokens_first(dk, k.shape[-1]), tokens_first(dv, v.shape[-1])
        pieces.append((_ALL, _ALL, dq, dk, dv))
    return pieces


def _inputs(*tensors: Tensor) -> list[Tensor]:
    return [heads_first(tensor, padded_size(tensor.shape[-1], 16)).detach() for tensor in tensors]


def _attend(inputs: Sequence[Tensor], mask: BlockMask, work: Work) -> tuple[Tensor, Tensor]:
    softcap, bias, allow = work.softcap, work.bias, work.allow

    # `allow` belongs here, not in the block mask, which is shared by layers and skips its function on full blocks.
    def score_mod(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        if bias is not None:
            score = score + bias(head, query, key).float()
        return score if allow is None else torch.where(allow(head, query, key), score, -float("inf"))

    # The scale and the cap are constants of the generated kernel; a second value must not make them symbolic.
    with torch._dynamo.config.patch(recompile_limit=_VARIANTS, specialize_float=True):
        return compiled()(*inputs, score_mod, mask, work.scale)


def call_flex(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Callable[..., Tensor], mask: BlockMask, scale: float
) -> tuple[Tensor, Tensor]:
    out, aux = flex_attention(q, k, v, score_mod, mask, scale, enable_gqa=True, return_aux=AuxRequest(lse=True))
    assert aux.lse is not None
    return out, aux.lse


@cache
def compiled() -> Callable[..., tuple[Tensor, Tensor]]:
    # Uncompiled, the op builds the whole score matrix; `fullgraph` turns any such fallback into an error.
    return torch.compile(call_flex, fullgraph=True)


def _masks(q: Tensor, k: Tensor, work: Work) -> list[BlockMask]:
    key = (FlexKernel.name, len(q), len(k), q.device)
    if key not in work.cache:
        with torch.inference_mode(False):
            ranges = key_ranges(work.tiles, len(q))
            work.cache[key] = [block_mask(upload(lo, q.device), upload(hi, q.device), len(k)) for lo, hi in ranges]
    return work.cache[key]


def key_ranges(tiles: Iterable[Tile], queries: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The tiles as one half-open range of keys for each query. Ranges of a query that do not touch take more calls."""
    calls: list[tuple[np.ndarray, np.ndarray]] = []
    for tile in sorted(tiles, key=lambda tile: tile.k_start):
        diagonal = np.arange(tile.k_stop - tile.shape[0], tile.k_stop)
        first = tile.k_start if tile.left is None else np.maximum(diagonal - tile.left, tile.k_start)
        stop = tile.k_stop if tile.right is None else np.minimum(diagonal + tile.right + 1, tile.k_stop)
        rows = tile.queries
        # A call fits if each of these queries has no range in it yet (`hi` is 0), or one that ends where this starts.
        fitting = [(lo, hi) for lo, hi in calls if ((hi[rows] == 0) | (hi[rows] == first)).all()]
        if fitting:
            lo, hi = fitting[0]
        else:
            lo, hi = np.zeros(queries, dtype=np.int32), np.zeros(queries, dtype=np.int32)
            calls.append((lo, hi))
        lo[rows] = np.where(hi[rows] == 0, first, lo[rows])
        hi[rows] = stop
    return calls


def block_mask(lo: Tensor, hi: Tensor, keys: int) -> BlockMask:
    """The mask for one range of keys a query, from the ranges' ends alone, without looking at any (query, key) pair."""
    # Each row of `lows` and `highs` is a block of queries, and `starts` has the first key of each block of keys.
    lows, highs = (F.pad(ends, (0, -len(lo) % BLOCK)).view(-1, BLOCK) for ends in (lo, hi))
    starts = torch.arange(0, keys, BLOCK, device=lo.device)
    lowest = lows.masked_fill(highs == 0, keys).amin(1, keepdim=True)  # of the queries that have a range
    touched = (lowest < starts + BLOCK) & (starts < highs.amax(1, keepdim=True))
    full = (lows.amax(1, keepdim=True) <= starts) & (starts + BLOCK <= highs.amin(1, keepdim=True))

    def in_range(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (lo[query] <= key) & (key < hi[query])

    return BlockMask.from_kv_blocks(
        *_listed(touched & ~full), *_listed(full), BLOCK_SIZE=BLOCK, mask_mod=in_range, seq_lengths=(len(lo), keys)
    )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of blocks, how many are set, and their columns first."""
    flags = blocks.to(torch.int8)[None, None]
    return flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int()
