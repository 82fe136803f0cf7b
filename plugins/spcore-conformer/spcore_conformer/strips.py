"""Attention with a term in its scores that depends on the query's content, which no fused kernel computes.

Queries stay on their rank, which fetches the keys of their clips. The scores exist for one strip of queries at a
time. The backward pass fetches the keys again, so between the passes a rank holds only its own share of them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spcore import Runs, Shard
from spcore_conformer.masks import is_visible
from spcore_conformer.stretches import numbers, stretches_of, union

_CPU_SCORES, _ACCELERATOR_SCORES = 1 << 21, 1 << 26  # in a strip
_FEWEST_QUERIES = 64  # with fewer, adding up the keys' gradients would cost more than computing them

Term = Callable[[Tensor, Tensor, int], Tensor]
"""`term(by_query [heads, m, size], by_key [length, size], first)` gives `[heads, m, length]`, which is added to the
scaled scores. The queries are the tokens `first .. first + m` of their clip."""


def attend(
    shard: Shard,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    term: Term,
    by_query: Tensor,
    by_key: Tensor | None = None,
    *,
    scale: float,
    dropout: float,
) -> Tensor:
    """Attention within each clip, under the layer's mask. Every rank must call it.

    Args:
        shard: This rank's.
        q: `[n, heads, head size]`.
        k: `[n, KV heads, head size]`.
        v: Like `k`.
        term: What is added to the scores.
        by_query: `[n, heads, any size]`, for `term`.
        by_key: `[n, any size]`, for `term`.
        scale: Of `q . k`.
        dropout: The probability with which a weight is dropped.

    Returns:
        `[n, heads, head size]`, in the dtype of `v`.
    """
    travelling = [tensor.flatten(1).to(v.dtype) for tensor in (k, v, by_key) if tensor is not None]
    wanted, strips = _plan(shard, heads=q.shape[1], device=q.device)
    seed = int(torch.randint(1 << 62, (), device="cpu")) if dropout else 0
    job = _Job(shard, wanted, strips, k.shape[1], term, scale, dropout, seed)
    return _Attention.apply(job, q.to(v.dtype), by_query.to(v.dtype), torch.cat(travelling, dim=1))


class _Strip(NamedTuple):
    """Some of the shard's rows, the rows of their clip among the fetched tokens, and where both start."""

    queries: slice
    keys: slice
    clip_start: int
    first: int  # the first query's place in its clip


def _plan(shard: Shard, heads: int, device: torch.device) -> tuple[list[Runs], list[_Strip]]:
    """The tokens that each rank fetches, and this rank's strips."""
    layout, memo = shard.layout, shard.forward.memo
    key = (_Strip, heads, device.type)
    if key in memo:
        return memo[key]
    _, length = shard.forward.shape
    by_rank = [stretches_of(layout, rank, length) for rank in range(layout.size)]
    wanted = [union((each.clip_start, each.clip_start + length) for each in stretches) for stretches in by_rank]
    fetched = numbers(wanted[layout.rank])
    scores = _CPU_SCORES if device.type == "cpu" else _ACCELERATOR_SCORES
    size = max(scores // (heads * length), _FEWEST_QUERIES)

    strips = []
    row = 0
    for clip_start, start, stop in by_rank[layout.rank]:
        key_row = int(np.searchsorted(fetched, clip_start))
        keys = slice(key_row, key_row + length)
        for first in range(start, stop, size):
            count = min(size, stop - first)
            strips.append(_Strip(slice(row, row + count), keys, clip_start, first - clip_start))
            row += count
    memo[key] = wanted, strips
    return wanted, strips


@dataclass(frozen=True)
class _Job:
    """All that both passes need, but for the tensors."""

    shard: Shard
    wanted: list[Runs]
    strips: list[_Strip]
    kv_heads: int
    term: Term
    scale: float
    dropout: float
    seed: int

    def draws(self, device: torch.device) -> torch.Generator | None:
        """Both passes take the strips in the same order, and so drop the same weights."""
        return torch.Generator(device).manual_seed(self.seed) if self.dropout else None

    def compute(
        self, strip: _Strip, q: Tensor, by_query: Tensor, clip: Tensor, draws: torch.Generator | None
    ) -> Tensor:
        """`clip` has the keys, the values and `by_key` side by side. Returns `[m, heads, head size]`."""
        count, heads, size = q.shape
        width = self.kv_heads * size
        k, v, by_key = clip.split([width, width, clip.shape[1] - 2 * width], dim=1)
        k, v = (tensor.unflatten(1, (-1, size)).transpose(0, 1) for tensor in (k, v))
        grouped = (self.kv_heads, -1)  # the query heads of one KV head are more rows of its product

        wide = torch.promote_types(q.dtype, torch.float32)
        products = (q.transpose(0, 1).reshape(*grouped, size) @ k.mT).view(heads, count, -1)
        keys = strip.clip_start + torch.arange(len(clip), device=q.device)
        visible = is_visible(self.shard, keys[strip.first : strip.first + count, None], keys)
        # As in the stock models, a query that sees nothing weighs all keys alike.
        added = self.term(by_query.transpose(0, 1), by_key, strip.first).to(wide)
        added = torch.where(visible, added, torch.finfo(wide).min)
        weights = added.add(products, alpha=self.scale).softmax(-1).to(v.dtype)
        if draws is not None:
            is_kept = torch.rand(weights.shape, generator=draws, device=q.device) >= self.dropout
            weights = weights * is_kept * (1 / (1 - self.dropout) if self.dropout < 1 else 0.0)
        return (weights.reshape(*grouped, len(clip)) @ v).view(heads, count, size).transpose(0, 1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: _Job, q: Tensor, by_query: Tensor, travelling: Tensor) -> Tensor:
        ctx.job = job
        ctx.save_for_backward(q, by_query, travelling)
        fetched = job.shard.layout.fetch(travelling, job.wanted)
        draws = job.draws(q.device)
        with job.shard.hidden_from_checkpoint(), torch.autocast(q.device.type, enabled=False):
            out = q.new_empty(q.shape)
            for strip in job.strips:
                rows = strip.queries
                out[rows] = job.compute(strip, q[rows], by_query[rows], fetched[strip.keys], draws)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        job: _Job = ctx.job
        q, by_query, travelling = ctx.saved_tensors
        travelling = travelling.detach().requires_grad_()
        with torch.enable_grad():
            fetched = job.shard.layout.fetch(travelling, job.wanted)
        d_q, d_by_query = torch.empty_like(q), torch.empty_like(by_query)
        d_fetched = torch.zeros_like(fetched, dtype=torch.promote_types(fetched.dtype, torch.float32))
        draws = job.draws(q.device)
        for strip in job.strips:
            rows = strip.queries
            inputs = [tensor.detach().requires_grad_() for tensor in (q[rows], by_query[rows], fetched[strip.keys])]
            with torch.enable_grad(), torch.autocast(q.device.type, enabled=False):
                out = job.compute(strip, inputs[0], inputs[1], inputs[2], draws)
            d_q[rows], d_by_query[rows], d_clip = torch.autograd.grad(out, inputs, grad[rows])
            d_fetched[strip.keys] += d_clip
        (d_travelling,) = torch.autograd.grad(fetched, travelling, d_fetched.to(fetched.dtype))
        return None, d_q, d_by_query, d_travelling
