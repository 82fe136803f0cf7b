"""Attention to keys given by index: the portable kernel, and autograd around any kernel for it.

Each strip of queries gathers its own keys, and does so again in the backward pass. Work grows as queries x top_k,
and nothing of that size is kept but the indices. On a CPU, queries that name much the same keys gather them together.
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
from spcore.attention.kernels.dropout import Dropout
from spcore.attention.kernels.merge import Softmax, Sum, fold_sinks, sinks_gradient, wide
from spcore.attention.kernels.shared_keys import BLOCK_QUERIES, SharedKeys, may_share_keys
from spcore.distributed.runs import Rows
from spcore.distributed.selective import hidden_from_checkpoint
from spcore.errors import SpcoreError

# Gathered elements in a strip: on a CPU they should stay in the cache, and elsewhere few launches matter more.
_CPU_ELEMENTS = 1 << 19
_DEVICE_ELEMENTS = 1 << 26


class _Strip:
    """Some queries with their keys and scores, in at least float32. `group` is the query heads of one KV head.

    Attributes:
        key_rows: `[queries, top_k]`. An empty slot reads row 0, and its score is minus infinity.
        q: `[queries, kv_heads, group, head_size]`, scaled.
        k: `[queries, kv_heads, top_k, head_size]`.
        v: `[queries, kv_heads, top_k, value_size]`.
        scores: `[queries, kv_heads, group, top_k]`.
        softcap_derivative: of each score, if there is a soft cap.
        factors: what dropout multiplies each weight by, if there is any.
    """

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, work: Work, rows: slice) -> None:
        assert work.indices is not None
        self._dtype = wide(q.dtype)
        self._kv_heads = k.shape[1]
        indices = work.indices[rows]
        self.key_rows = indices.clamp_min(0).long()
        self.q = self.grouped(q[rows]) * work.scale
        self.k = self._gather(k)
        v_is_front_of_k = v.data_ptr() == k.data_ptr() and v.stride() == k.stride() and v.shape[2] <= k.shape[2]
        self.v = self.k[..., : v.shape[2]] if v_is_front_of_k else self._gather(v)

        scores = self.q @ self.k.mT
        self.softcap_derivative = None
        if work.softcap is not None:
            tanh = scores.div_(work.softcap).tanh_()
            scores = tanh * work.softcap
            self.softcap_derivative = 1 - tanh.square()
        hidden = (indices < 0)[:, None, None]
        self.factors = None
        if work.bias is not None or work.allow is not None or work.dropout is not None:
            head = torch.arange(q.shape[1], device=q.device).view(1, self._kv_heads, -1, 1)
            query = torch.arange(rows.start, rows.stop, device=q.device).view(-1, 1, 1, 1)
            key = self.key_rows[:, None, None]
            if work.bias is not None:
                scores += work.bias(head, query, key)
            if work.allow is not None:
                hidden = hidden | ~work.allow(head, query, key)
            if work.dropout is not None:
                self.factors = work.dropout.keeps(head, query, key).to(self._dtype) * work.dropout.factor
        self.scores = scores.masked_fill_(hidden, -math.inf)

    def dropped(self, by_slot: Tensor) -> Tensor:
        """A tensor shaped like the scores, after dropout."""
        return by_slot if self.factors is None else by_slot * self.factors

    def grouped(self, by_head: Tensor) -> Tensor:
        """`[queries, heads, ...]` -> `[queries, kv_heads, group, ...]`."""
        return by_head.to(self._dtype).unflatten(1, (self._kv_heads, -1))

    def scatter_add(self, total: Tensor, by_slot: Tensor) -> None:
        """Add `[queries, kv_heads, top_k, size]` to each slot's row of `total [keys, kv_heads, size]`."""
        slots = self.key_rows.flatten()
        total.flatten(1).index_add_(0, slots, by_slot.transpose(1, 2).reshape(len(slots), -1))

    def _gather(self, keys: Tensor) -> Tensor:
        chosen = keys.index_select(0, self.key_rows.flatten()).unflatten(0, self.key_rows.shape)
        return chosen.transpose(1, 2).to(self._dtype, memory_format=torch.contiguous_format)


def _parts(q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[slice, _Strip | SharedKeys]]:
    assert work.indices is not None
    if not may_share_keys(q, v, work):
        yield from _strips(q, k, v, work, slice(0, len(q)))
        return
    for start in range(0, len(q), BLOCK_QUERIES):
        block = slice(start, min(start + BLOCK_QUERIES, len(q)))
        shared = SharedKeys.find(q, k, work.indices[block])
        if shared is None:
            yield from _strips(q, k, v, work, block)
        else:
            yield block, shared


def _strips(q: Tensor, k: Tensor, v: Tensor, work: Work, block: slice) -> Iterator[tuple[slice, _Strip]]:
    assert work.indices is not None
    most_elements = _CPU_ELEMENTS if q.device.type == "cpu" else _DEVICE_ELEMENTS
    top_k = work.indices.shape[1]
    elements_a_slot = max(k[0].numel(), v[0].numel(), q.shape[1])  # the largest of its key, its value and its scores
    queries_at_once = max(most_elements // (top_k * elements_a_slot), 1)
    for start in range(block.start, block.stop, queries_at_once):
        rows = slice(start, min(start + queries_at_once, block.stop))
        yield rows, _Strip(q, k, v, work, rows)


class SparseKernel:
    """A `Kernel` for `Work.indices`, in plain torch."""

    name = "portable-sparse"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[Rows, Tensor, Tensor]]:
        out = q.new_empty(*q.shape[:2], v.shape[2], dtype=wide(q.dtype))
        lse = out.new_empty(q.shape[:2])
        for rows, part in _parts(q, k, v, work):
            if isinstance(part, SharedKeys):
                out[rows], lse[rows] = part.forward(q[rows], k, v, work.scale)
                continue
            row_max = part.scores.amax(-1, keepdim=True).nan_to_num_(neginf=0.0)
            weights = part.scores.sub_(row_max).exp_()
            row_sum = weights.sum(-1, keepdim=True)  # at least 1, unless the query sees nothing
            out[rows] = (part.dropped(weights) @ part.v).div_(row_sum.clamp_min(1)).flatten(1, 2)
            lse[rows] = row_sum.log_().add_(row_max).flatten(1)
        yield slice(None), out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[Rows, Rows, Tensor, Tensor, Tensor]]:
        dq, dk, dv = (tensor.new_zeros(tensor.shape, dtype=wide(q.dtype)) for tensor in (q, k, v))
        for rows, part in _parts(q, k, v, work):
            if isinstance(part, SharedKeys):
                dq[rows], dk_shared, dv_shared = part.backward(
                    grad[rows], q[rows], k, v, out[rows], lse[rows], work.scale
                )
                dk.index_add_(0, part.rows, dk_shared)
                dv.index_add_(0, part.rows, dv_shared)
                continue
            d_out = part.grouped(grad[rows])
            weights = part.scores.sub_(part.grouped(lse[rows])[..., None]).exp_()
            part.scatter_add(dv, part.dropped(weights).mT @ d_out)
            grad_dot_out = (d_out * part.grouped(out[rows])).sum(-1, keepdim=True)
            d_scores = part.dropped(d_out @ part.v.mT).sub_(grad_dot_out).mul_(weights)
            if part.softcap_derivative is not None:
                d_scores *= part.softcap_derivative
            dq[rows] = (d_scores @ part.k).mul_(work.scale).flatten(1, 2)
            part.scatter_add(dk, d_scores.mT @ part.q)
        yield slice(None), slice(None), dq, dk, dv


sparse_kernel = SparseKernel()


def sparse_config(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, scale: float | None, dropout: float = 0.0
) -> AttentionConfig:
    """What `spcore_kernel` is asked about these tensors."""
    shapes_fit = q.ndim == k.ndim == v.ndim == 3 and q.shape[2] == k.shape[2] and k.shape[:2] == v.shape[:2]
    if not shapes_fit or indices.ndim != 2 or len(indices) != len(q) or indices.dtype not in (torch.int32, torch.int64):
        raise SpcoreError(
            f"Sparse attention got q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)} and {indices.dtype} indices "
            f"{list(indices.shape)}. Pass [n, H, D], [m, G, D], [m, G, Dv] and int32 or int64 [n, top_k]."
        )
    return AttentionConfig(
        heads=q.shape[1],
        head_size=q.shape[2],
        kv_heads=k.shape[1],
        value_size=v.shape[2],
        scale=scale,
        dtype=q.dtype,
        masking="none",
        top_k=indices.shape[1],
        dropout=dropout,
    )


def attend_sparse(
    kernel: Kernel,
    config: AttentionConfig,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    *,
    tied: bool = False,
    sinks: Tensor | None = None,
    dropout: Dropout | None = None,
) -> tuple[Tensor, Tensor]:
    """Differentiable attention to keys given by index, all on this rank.

    Args:
        kernel: one that knows "sparse".
        config: from `sparse_config`.
        q: `[queries, heads, head_size]`.
        k: `[keys, kv_heads, head_size]`.
        v: `[keys, kv_heads, value_size]`.
        indices: each query's rows of `k` and `v`, as `[queries, top_k]`. -1 marks an empty slot.
        tied: whether `v` was sliced from the front of `k`.
        sinks: `[heads]`, a score for each head that takes part in the softmax and has no value.
        dropout: if the config has any.

    Returns:
        `out [queries, heads, value_size]`, and `lse [queries, heads]`, which takes no gradient.
    """
    q, k, v = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (q, k, v))
    with hidden_from_checkpoint(but_attention=True):
        return _Attend.apply(q, k, v, sinks, indices, kernel, work_for(config, (), tied=tied, dropout=dropout))


class _Attend(torch.autograd.Function):
    """Runs even without keys, so that the exchange which fetched none still gets its backward pass."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, indices: Tensor, kernel: Kernel, work: Work
    ) -> tuple[Tensor, Tensor]:
        softmax = Softmax(q, v.shape[2])
        if len(q) and len(k):
            with without_autocast(q):
                for piece in kernel.forward(q, k, v, replace(work, indices=indices)):
                    softmax.add(*piece)
        out, lse = softmax.result()
        if sinks is not None:
            out, lse = fold_sinks(out, lse, sinks)
        out = out.to(q.dtype)
        # The indices are saved as a tensor, not inside `work`, so that a checkpoint can drop them.
        ctx.save_for_backward(q, k, v, sinks, indices, out, lse)
        ctx.mark_non_differentiable(lse)
        ctx.kernel = kernel
        ctx.work = work
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, indices, out, lse = ctx.saved_tensors
        dq, dk, dv = Sum(q), Sum(k), Sum(v)
        if len(q) and len(k):
            work = replace(ctx.work, indices=indices)
            finite_lse = lse.nan_to_num(neginf=0.0)
            with without_autocast(q):
                pieces = ctx.kernel.backward(grad.contiguous(), q, k, v, out, finite_lse, work)
                for queries, keys, dq_piece, dk_piece, dv_piece in pieces:
                    dq.add(queries, dq_piece)
                    dk.add(keys, dk_piece)
                    dv.add(keys, dv_piece)
        d_sinks = None if sinks is None else sinks_gradient(grad, out, lse, sinks).to(sinks.dtype)
        return dq.result(), dk.result(), dv.result(), d_sinks, None, None, None
