"""Attention to keys given by index: the portable kernel, and autograd around any kernel for it.

Each strip of queries gathers its own keys, and does so again in the backward pass. Work grows as queries x top_k,
and nothing of that size is kept but the indices.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.contract import Kernel, Work, without_autocast, work_for
from spcore.attention.kernels.merge import Softmax, Sum, wide
from spcore.distributed.runs import Rows
from spcore.distributed.selective import hidden_from_checkpoint
from spcore.errors import SpcoreError

# Gathered elements in a strip: on the host they should stay in the cache, elsewhere few launches matter more.
_HOST_ELEMENTS, _DEVICE_ELEMENTS = 1 << 19, 1 << 26


class _Strip:
    """Some queries with their keys. Tensors are `[queries, G, heads of a group or top_k, size]`."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, work: Work, rows: slice) -> None:
        assert work.indices is not None
        self.dtype, self.groups = wide(q.dtype), k.shape[1]
        indices = work.indices[rows]
        self.slots = indices.clamp_min(0).long()
        self.q, self.k = self.grouped(q[rows]) * work.scale, self._gather(k)
        is_prefix = v.data_ptr() == k.data_ptr() and v.stride() == k.stride() and v.shape[2] <= k.shape[2]
        self.v = self.k[..., : v.shape[2]] if is_prefix else self._gather(v)

        scores, self.slope = self.q @ self.k.mT, None
        if work.softcap is not None:
            capped = scores.div_(work.softcap).tanh_()
            scores, self.slope = capped * work.softcap, 1 - capped.square()
        hidden = (indices < 0)[:, None, None]
        if work.bias is not None or work.allow is not None:
            heads = torch.arange(q.shape[1], device=q.device).view(1, self.groups, -1, 1)
            queries = torch.arange(rows.start, rows.stop, device=q.device).view(-1, 1, 1, 1)
            pairs = heads, queries, self.slots[:, None, None]
            if work.bias is not None:
                scores += work.bias(*pairs)
            if work.allow is not None:
                hidden = hidden | ~work.allow(*pairs)
        self.scores = scores.masked_fill_(hidden, -math.inf)

    def grouped(self, by_head: Tensor) -> Tensor:
        return by_head.to(self.dtype).unflatten(1, (self.groups, -1))

    def _gather(self, keys: Tensor) -> Tensor:
        chosen = keys.index_select(0, self.slots.flatten()).unflatten(0, self.slots.shape)
        return chosen.transpose(1, 2).to(self.dtype, memory_format=torch.contiguous_format)

    def scatter(self, total: Tensor, by_slot: Tensor) -> None:
        total.flatten(1).index_add_(0, self.slots.flatten(), by_slot.transpose(1, 2).reshape(self.slots.numel(), -1))


def _strips(q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[slice, _Strip]]:
    assert work.indices is not None
    budget = _HOST_ELEMENTS if q.device.type == "cpu" else _DEVICE_ELEMENTS
    step = max(budget // (work.indices.shape[1] * max(k[0].numel(), v[0].numel(), q.shape[1])), 1)
    for start in range(0, len(q), step):
        rows = slice(start, min(start + step, len(q)))
        yield rows, _Strip(q, k, v, work, rows)


class SparseKernel:
    name = "portable-sparse"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[Rows, Tensor, Tensor]]:
        out = q.new_empty(*q.shape[:2], v.shape[2], dtype=wide(q.dtype))
        lse = out.new_empty(q.shape[:2])
        for rows, strip in _strips(q, k, v, work):
            peak = strip.scores.amax(-1, keepdim=True).nan_to_num_(neginf=0.0)
            weights = strip.scores.sub_(peak).exp_()
            total = weights.sum(-1, keepdim=True)  # at least 1, unless the query sees nothing
            out[rows] = (weights @ strip.v).div_(total.clamp_min(1)).flatten(1, 2)
            lse[rows] = total.log_().add_(peak).flatten(1)
        yield slice(None), out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[Rows, Rows, Tensor, Tensor, Tensor]]:
        dq, dk, dv = (tensor.new_zeros(tensor.shape, dtype=wide(q.dtype)) for tensor in (q, k, v))
        for rows, strip in _strips(q, k, v, work):
            d_out = strip.grouped(grad[rows])
            weights = strip.scores.sub_(strip.grouped(lse[rows])[..., None]).exp_()
            strip.scatter(dv, weights.mT @ d_out)
            along = (d_out * strip.grouped(out[rows])).sum(-1, keepdim=True)
            d_scores = (d_out @ strip.v.mT).sub_(along).mul_(weights)
            if strip.slope is not None:
                d_scores *= strip.slope
            dq[rows] = (d_scores @ strip.k).mul_(work.scale).flatten(1, 2)
            strip.scatter(dk, d_scores.mT @ strip.q)
        yield slice(None), slice(None), dq, dk, dv


sparse_kernel = SparseKernel()


def sparse_config(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, scale: float | None) -> AttentionConfig:
    """What `spcore_kernel` is asked about these tensors."""
    fit = q.ndim == k.ndim == v.ndim == 3 and q.shape[2] == k.shape[2] and k.shape[:2] == v.shape[:2]
    if not fit or indices.ndim != 2 or len(indices) != len(q) or indices.dtype not in (torch.int32, torch.int64):
        raise SpcoreError(
            f"Sparse attention got q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)} and {indices.dtype} indices "
            f"{list(indices.shape)}. Pass [n, H, D], [m, G, D], [m, G, Dv] and int32 or int64 [n, top_k]."
        )
    sizes = {"kv_heads": k.shape[1], "value_size": v.shape[2], "top_k": indices.shape[1]}
    return AttentionConfig(q.shape[1], q.shape[2], **sizes, scale=scale, dtype=q.dtype, masking="none")  # type: ignore[arg-type]


def attend_sparse(
    kernel: Kernel, config: AttentionConfig, q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *, tied: bool = False
) -> tuple[Tensor, Tensor]:
    """`q [n, H, D]` on the rows `indices [n, top_k]` of `k [m, G, D]` and `v [m, G, Dv]`, all on this rank.

    -1 marks an empty slot. Returns `out [n, H, Dv]`, and `lse [n, H]`, which takes no gradient.
    `tied` says that `v` was sliced from the front of `k`.
    """
    q, k, v = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (q, k, v))
    with hidden_from_checkpoint(but_attention=True):
        return _Attend.apply(q, k, v, indices, kernel, work_for(config, (), tied=tied))


class _Attend(torch.autograd.Function):
    """Runs even without keys, so that the exchange which fetched none still gets its backward pass."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, indices: Tensor, kernel: Kernel, work: Work) -> Any:
        softmax = Softmax(q, v.shape[2])
        with without_autocast(q):
            for piece in kernel.forward(q, k, v, replace(work, indices=indices)) if len(q) and len(k) else ():
                softmax.add(*piece)
        out, lse = softmax.result()
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, indices, out, lse)
        ctx.mark_non_differentiable(lse)
        ctx.kernel, ctx.work = kernel, work
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, indices, out, lse = ctx.saved_tensors
        dq, dk, dv = Sum(q), Sum(k), Sum(v)
        if len(q) and len(k):
            work, finite = replace(ctx.work, indices=indices), lse.nan_to_num(neginf=0.0)
            with without_autocast(q):
                for queries, keys, *parts in ctx.kernel.backward(grad.contiguous(), q, k, v, out, finite, work):
                    for total, rows, part in zip((dq, dk, dv), (queries, keys, keys), parts, strict=True):
                        total.add(rows, part)
        return dq.result(), dk.result(), dv.result(), None, None, None
