"""The one attention engine: Ulysses inside blocks of ranks, a ring across them. Either may be of size one."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from spcore.attention.exchange.ring import Ring
from spcore.attention.exchange.ulysses import Exchange
from spcore.attention.kernels.contract import without_autocast
from spcore.attention.kernels.merge import Sum, fold_sinks, sinks_gradient, wide
from spcore.distributed.collectives import Collective, connect


def attend(
    ring: Ring,
    exchange: Exchange | None,
    q: Tensor,
    payload: tuple[Tensor, ...],
    weights: tuple[Tensor, ...],
    sinks: Tensor | None,
) -> Tensor:
    """`q [rows, H, D]` and its keys -> `[rows, H, Dv]`. With an exchange, the payload is `(k, v)`."""
    connect(ring.group, q.device)
    if sinks is None and not (torch.is_grad_enabled() and any(t.requires_grad for t in (q, *payload, *weights))):
        ring = replace(ring, needs_lse=False)
    q, *carried = (_unit_stride(tensor) for tensor in (q, *payload))
    if exchange is None:
        return _RingOnly.apply(ring, len(carried), sinks, q, *carried, *weights)
    return _Hybrid.apply(ring, exchange, sinks, q, *carried)


def _unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def _finish(out: Tensor, lse: Tensor, sinks: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if sinks is not None:
        out, lse = fold_sinks(out, lse, sinks)
    # A query that saw nothing gets a finite value, so that the backward pass computes exp(-inf - 0) for it.
    return out.to(dtype).contiguous(), lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=0.0).contiguous()


class _RingOnly(Collective):
    @staticmethod
    def forward(ctx: Any, ring: Ring, carried: int, sinks: Tensor | None, q: Tensor, *rest: Tensor) -> Tensor:
        with without_autocast(q):
            out, lse = _finish(*ring.forward(q, rest[:carried], rest[carried:], 0), sinks, q.dtype)
        ring.failure.raise_now()
        ctx.ring, ctx.carried = ring, carried
        ctx.save_for_backward(sinks, out, lse, q, *rest)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sinks, out, lse, q, *rest = ctx.saved_tensors
        grad = _unit_stride(grad)
        with without_autocast(q):
            grads = ctx.ring.backward(grad, q, rest[: ctx.carried], rest[ctx.carried :], out, lse, 0)
            d_sinks = None if sinks is None else sinks_gradient(grad, out, lse, sinks).to(sinks.dtype)
        ctx.ring.failure.raise_now()
        return None, None, d_sinks, *grads


class _Hybrid(Collective):
    """All chunks of heads set out at once, and each result goes home while the next chunk computes."""

    @staticmethod
    def forward(
        ctx: Any, ring: Ring, exchange: Exchange, sinks: Tensor | None, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        result = q.new_empty(*q.shape[:2], v.shape[-1])
        arrivals = [
            exchange.to_heads(chunk, [(q, "query"), (k, "fetched"), (v, "fetched")]) for chunk in exchange.rounds
        ]
        saved, returns = [], []
        keys: list[Tensor] = []
        for chunk in exchange.rounds:
            pooled, outs = arrivals.pop(0)(), []
            if pooled:
                heads = exchange.mine[chunk].query
                keys = pooled[1:] if pooled[1].shape[1] else keys
                with without_autocast(q):
                    out, lse = ring.forward(pooled[0], keys, (), heads.start)
                    out, lse = _finish(out, lse, None if sinks is None else sinks[heads], q.dtype)
                saved += [pooled[0], *keys, out, lse]
                outs = [out]
            returns.append(exchange.to_tokens(chunk, outs, [(result, "query")]))
        for finish in returns:
            finish()
        ring.failure.raise_now()
        ctx.ring, ctx.exchange, ctx.shapes = ring, exchange, (q.shape, k.shape, v.shape)
        # A rank without heads saves an empty tensor: unpacking it makes the rank join a checkpoint's recomputation.
        ctx.save_for_backward(sinks, result[:0].clone(), *saved)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sinks, _, *saved = ctx.saved_tensors
        exchange: Exchange = ctx.exchange
        q_shape, k_shape, v_shape = ctx.shapes
        dq, dk, dv = grad.new_empty(q_shape), grad.new_zeros(k_shape), grad.new_zeros(v_shape)
        d_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=wide(sinks.dtype))
        arrivals = [exchange.to_heads(chunk, [(grad, "query")]) for chunk in exchange.rounds]
        returns = []
        totals: list[Sum] = []
        for chunk in exchange.rounds:
            pooled, grads = arrivals.pop(0)(), []
            if pooled:
                heads = exchange.mine[chunk].query
                q, k, v, out, lse = saved[5 * chunk : 5 * chunk + 5]
                with without_autocast(q):
                    grads = ctx.ring.backward(pooled[0], q, (k, v), (), out, lse, heads.start)
                    if d_sinks is not None:
                        d_sinks[heads] = sinks_gradient(pooled[0], out, lse, sinks[heads])
                totals = totals or [Sum(k), Sum(v)]
                for total, piece in zip(totals, grads[1:], strict=True):
                    total.add(slice(None), piece)
                complete = exchange.mine[chunk].returned.stop > 0
                grads[1:] = [totals.pop(0).result() if complete else piece[:, :0] for piece in grads[1:]]
            returns.append(exchange.to_tokens(chunk, grads, [(dq, "query"), (dk, "returned"), (dv, "returned")]))
        for finish in returns:
            finish()
        ctx.ring.failure.raise_now()
        return None, None, None if d_sinks is None else d_sinks.to(sinks.dtype), dq, dk, dv
