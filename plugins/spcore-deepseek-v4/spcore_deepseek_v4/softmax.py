"""One softmax over a sink and several sets of keys on this rank, each set on the kernel that suits it.

There is one KV head, and a key is its own value.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spcore import AttentionConfig, Kernel, Pointwise, Rows, Shard, Tile, Work


@dataclass(frozen=True)
class Keys:
    """Some keys, and which queries see them.

    Attributes:
        states: `[m, D]`.
        tiles: The visible pairs.
        indices: In place of tiles: each query's rows of `states` as `[n, top_k]`, with -1 for an empty slot.
        window: The width of the tiles' band, if they have one.
        allow: As in `Work`.
        cache: As in `Work`.
    """

    states: Tensor
    tiles: tuple[Tile, ...] = ()
    indices: Tensor | None = None
    window: int | None = None
    allow: Pointwise | None = None
    cache: dict[Any, Any] = field(default_factory=dict)


class _Job(NamedTuple):
    kernel: Kernel
    work: Work


def attend(
    shard: Shard, q: Tensor, key_sets: Sequence[Keys], sinks: Tensor, scale: float, dropout: float
) -> tuple[Tensor, Tensor]:
    """Differentiable attention from `q [n, H, D]`. `sinks [H]` may be minus infinity, for none.

    Returns:
        `out [n, H, D]`, and `lse [n, H]`, which takes no gradient.
    """
    dtype = _compute_dtype(q)
    q = q.to(dtype).contiguous()
    jobs = [_job(shard, q, keys, scale, dropout) for keys in key_sets]
    states = [keys.states.to(dtype).contiguous()[:, None] for keys in key_sets]
    with shard.hidden_from_checkpoint():
        return _Attend.apply(jobs, [keys.indices for keys in key_sets], q, sinks, *states)


def merge(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    """The result over two disjoint sets of keys, from the results over each, in the dtype of `lse`."""
    merged_lse = torch.logaddexp(lse, other_lse)
    weight = (other_lse - merged_lse).exp().nan_to_num(0.0)  # NaN where neither set has a key
    return torch.lerp(out.to(lse.dtype), other_out.to(lse.dtype), weight[..., None]), merged_lse


def _job(shard: Shard, q: Tensor, keys: Keys, scale: float, dropout: float) -> _Job:
    _, heads, head_size = q.shape
    config = AttentionConfig(heads, head_size, kv_heads=1, scale=scale, dtype=q.dtype, masking="none", dropout=dropout)
    if keys.indices is not None:
        config = replace(config, top_k=keys.indices.shape[1])
    elif keys.allow is not None:
        config = replace(config, masking="asymmetric")
    elif keys.window is not None:
        config = replace(config, masking="local", window=keys.window)
    tied = keys.indices is not None
    work = Work(keys.tiles, scale, allow=keys.allow, cache=keys.cache, tied=tied, dropout=shard.dropout(config))
    return _Job(shard.kernel(config, q.device), work)


class _Attend(torch.autograd.Function):
    """Takes every set of keys, even an empty one, so that the exchange which fetched it gets its backward pass."""

    @staticmethod
    def forward(
        ctx: Any, jobs: list[_Job], indices: list[Tensor | None], q: Tensor, sinks: Tensor, *states: Tensor
    ) -> tuple[Tensor, Tensor]:
        # A sink is a key whose value is zero.
        out = torch.zeros_like(q, dtype=_wide(q.dtype))
        lse = sinks.to(out.dtype).repeat(len(q), 1)
        with _without_autocast(q):
            for (kernel, work), chosen, keys in zip(jobs, indices, states, strict=True):
                if not _has_work(work, chosen, keys):
                    continue
                for rows, out_piece, lse_piece in kernel.forward(q, keys, keys, replace(work, indices=chosen)):
                    out[rows], lse[rows] = merge(out[rows], lse[rows], out_piece, lse_piece)
        out = out.to(q.dtype)
        # The indices are saved as tensors, so that a checkpoint can drop them.
        ctx.save_for_backward(q, sinks, out, lse, *states, *indices)
        ctx.mark_non_differentiable(lse)
        ctx.jobs = jobs
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, sinks, out, lse, *others = ctx.saved_tensors
        states, indices = others[: len(ctx.jobs)], others[len(ctx.jobs) :]
        grad = grad.contiguous()
        lse = lse.nan_to_num(neginf=0.0)
        dq = torch.zeros_like(q, dtype=lse.dtype)
        d_states = []
        with _without_autocast(q):
            for (kernel, work), chosen, keys in zip(ctx.jobs, indices, states, strict=True):
                d_keys = torch.zeros_like(keys, dtype=lse.dtype)
                if _has_work(work, chosen, keys):
                    pieces = kernel.backward(grad, q, keys, keys, out, lse, replace(work, indices=chosen))
                    for query_rows, key_rows, dq_piece, dk_piece, dv_piece in pieces:
                        _add(dq, query_rows, dq_piece)
                        _add(d_keys, key_rows, dk_piece)
                        _add(d_keys, key_rows, dv_piece)
                d_states.append(d_keys.to(keys.dtype))
        grad_dot_out = (grad.to(lse.dtype) * out).sum(-1)
        d_sinks = -((sinks - lse).exp() * grad_dot_out).sum(0)
        return None, None, dq.to(q.dtype), d_sinks.to(sinks.dtype), *d_states


def _has_work(work: Work, indices: Tensor | None, keys: Tensor) -> bool:
    return len(keys) > 0 and (indices is not None or len(work.tiles) > 0)


def _add(total: Tensor, rows: Rows, piece: Tensor) -> None:
    if isinstance(rows, slice):
        total[rows].add_(piece)
    else:  # a row may repeat
        total.index_add_(0, rows, piece.to(total.dtype))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _is_autocast_on(tensor: Tensor) -> bool:
    return torch.amp.is_autocast_available(tensor.device.type) and torch.is_autocast_enabled(tensor.device.type)


def _compute_dtype(q: Tensor) -> torch.dtype:
    """That in which stock attention's products take the queries. Autocast leaves float64 alone."""
    if _is_autocast_on(q) and q.dtype != torch.float64:
        return torch.get_autocast_dtype(q.device.type)
    return q.dtype


def _without_autocast(q: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(q.device.type, enabled=False) if _is_autocast_on(q) else nullcontext()
