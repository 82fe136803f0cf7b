"""Attention with autograd: Ulysses inside blocks of ranks, and a ring across them. Either may be of size one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from spcore.attention.exchange.ring import Ring
from spcore.attention.exchange.ulysses import Exchange
from spcore.attention.kernels.contract import unit_stride, without_autocast
from spcore.attention.kernels.merge import Sum, finish, sinks_gradient, wide
from spcore.distributed.collectives import Collective, connect


def attend(
    ring: Ring,
    exchange: Exchange | None,
    q: Tensor,
    payload: tuple[Tensor, ...],
    weights: tuple[Tensor, ...],
    sinks: Tensor | None,
) -> Tensor:
    """`q [tokens, heads, head_size]` and its keys -> `[tokens, heads, value_size]`.

    The payload is `(k, v)`. Without an exchange, it may also be a latent, which the ring expands with the `weights`.
    """
    connect(ring.group, q.device)
    table = None if ring.mask.learned_bias is None else ring.mask.learned_bias.table
    inputs = (q, *payload, *weights, table)
    needs_backward = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    if sinks is None and not needs_backward:
        ring = replace(ring, needs_lse=False)
    q = unit_stride(q)
    payload = tuple(map(unit_stride, payload))
    if exchange is None:
        return _RingOnly.apply(ring, len(payload), table, sinks, q, *payload, *weights)
    return _Hybrid.apply(ring, exchange, table, sinks, q, *payload)


def _ring_for_backward(ctx: Any) -> Ring:
    """With a place for the gradient of the learned bias's table, which is the third input of both functions below."""
    ring: Ring = ctx.ring
    if ring.mask.learned_bias is None or not ctx.needs_input_grad[2]:
        return ring
    return replace(ring, bias_gradient=torch.zeros_like(ring.mask.learned_bias.table))


class _RingOnly(Collective):
    """Autograd follows only tensors that are arguments themselves, so the payload and the weights come unpacked.

    For the same reason it gets the `table` of a learned bias, which the ring reads from its mask.
    """

    @staticmethod
    def forward(
        ctx: Any,
        ring: Ring,
        payload_count: int,
        table: Tensor | None,
        sinks: Tensor | None,
        q: Tensor,
        *payload_and_weights: Tensor,
    ) -> Tensor:
        payload, weights = payload_and_weights[:payload_count], payload_and_weights[payload_count:]
        with without_autocast(q):
            out, lse = ring.forward(q, payload, weights, first_head=0)
            out, lse = finish(out, lse, sinks, q.dtype)
        ring.failure.raise_now()
        ctx.ring = ring
        ctx.payload_count = payload_count
        ctx.save_for_backward(sinks, out, lse, q, *payload_and_weights)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ring = _ring_for_backward(ctx)
        sinks, out, lse, q, *payload_and_weights = ctx.saved_tensors
        payload, weights = payload_and_weights[: ctx.payload_count], payload_and_weights[ctx.payload_count :]
        grad = unit_stride(grad)
        with without_autocast(q):
            grads = ring.backward(grad, q, payload, weights, out, lse, first_head=0)
            d_sinks = None if sinks is None else sinks_gradient(grad, out, lse, sinks).to(sinks.dtype)
        ring.failure.raise_now()
        return None, None, ring.bias_gradient, d_sinks, *grads


class _SavedChunk(NamedTuple):
    """What the backward pass needs of one chunk of heads, for all the block's tokens."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor

    @classmethod
    def at(cls, chunk: int, saved: list[Tensor]) -> _SavedChunk:
        """From all the chunks' tensors, one after another."""
        count = len(cls._fields)
        return cls(*saved[count * chunk : count * (chunk + 1)])


class _Hybrid(Collective):
    """The all-to-alls of all chunks of heads start at once, and each result travels back while the next computes."""

    @staticmethod
    def forward(
        ctx: Any,
        ring: Ring,
        exchange: Exchange,
        table: Tensor | None,
        sinks: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
    ) -> Tensor:
        result = q.new_empty(*q.shape[:2], v.shape[-1])
        inputs = [(q, "query"), (k, "fetched"), (v, "fetched")]
        arrivals = [exchange.to_heads(chunk, inputs) for chunk in exchange.rounds]
        returns = []
        saved: list[Tensor] = []
        keys: list[Tensor] = []
        for chunk in exchange.rounds:
            arrived = arrivals.pop(0)()  # taken from the list, so that its buffers are freed
            outputs = []
            if arrived:  # otherwise this rank has no heads in this round
                heads = exchange.mine[chunk]
                chunk_q = arrived[0]
                if heads.fetches_keys:  # otherwise it shares those of the chunk before
                    keys = arrived[1:]
                with without_autocast(q):
                    out, lse = ring.forward(chunk_q, keys, (), heads.query.start)
                    out, lse = finish(out, lse, None if sinks is None else sinks[heads.query], q.dtype)
                saved += [chunk_q, *keys, out, lse]  # as in `_SavedChunk`
                outputs = [out]
            returns.append(exchange.to_tokens(chunk, outputs, [(result, "query")]))
        for wait in returns:
            wait()
        ring.failure.raise_now()

        ctx.ring = ring
        ctx.exchange = exchange
        ctx.shapes = (q.shape, k.shape, v.shape)
        # Even a rank without heads saves a tensor: unpacking it makes the rank join a checkpoint's recomputation.
        empty = result[:0].clone()
        ctx.save_for_backward(sinks, empty, *saved)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ring = _ring_for_backward(ctx)
        exchange: Exchange = ctx.exchange
        sinks, _, *saved = ctx.saved_tensors
        q_shape, k_shape, v_shape = ctx.shapes
        dq, dk, dv = grad.new_empty(q_shape), grad.new_zeros(k_shape), grad.new_zeros(v_shape)
        d_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=wide(sinks.dtype))
        targets = [(dq, "query"), (dk, "returned"), (dv, "returned")]
        arrivals = [exchange.to_heads(chunk, [(grad, "query")]) for chunk in exchange.rounds]
        returns = []
        key_totals: list[Sum] = []  # of `dk` and `dv`, over the chunks that share a KV head
        for chunk in exchange.rounds:
            arrived = arrivals.pop(0)()
            grads = []
            if arrived:
                heads = exchange.mine[chunk]
                q, k, v, out, lse = _SavedChunk.at(chunk, saved)
                with without_autocast(q):
                    grads = ring.backward(arrived[0], q, (k, v), (), out, lse, heads.query.start)
                    if d_sinks is not None:
                        d_sinks[heads.query] = sinks_gradient(arrived[0], out, lse, sinks[heads.query])
                if heads.fetches_keys:
                    key_totals = [Sum(k), Sum(v)]
                for total, piece in zip(key_totals, grads[1:], strict=True):
                    total.add(slice(None), piece)
                if heads.returns_keys:
                    grads[1:] = [total.result() for total in key_totals]
                    key_totals = []
                else:
                    grads[1:] = [piece[:, :0] for piece in grads[1:]]  # no KV head travels in this round
            returns.append(exchange.to_tokens(chunk, grads, targets))
        for wait in returns:
            wait()
        ring.failure.raise_now()
        if d_sinks is not None:
            d_sinks = d_sinks.to(sinks.dtype)
        return None, None, ring.bias_gradient, d_sinks, dq, dk, dv
