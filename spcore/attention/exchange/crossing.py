"""Attention to keys that have a layout of their own, as those of cross-attention do. The side with fewer bytes travels.

Against a short memory, the keys go round a ring. Against a long one, the queries visit the ranks that hold their keys,
and the results return to be merged by their log-sum-exp.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from spcore.attention.config import AttentionConfig
from spcore.attention.exchange.ring import Ring, pack, unpack
from spcore.attention.exchange.schedule import Schedule, Step, key_spans, make_schedule, tiles_between
from spcore.attention.kernels.contract import without_autocast
from spcore.attention.kernels.merge import Softmax, Sum, finish, wide
from spcore.attention.mask import K_START, K_STOP, Q_START, Q_STOP, Mask
from spcore.distributed import runs
from spcore.distributed.collectives import Collective, Route, connect
from spcore.distributed.layout import Layout
from spcore.distributed.runs import RowCache, Runs


class Visit:
    """The way of the queries to the ranks that hold their keys, and of the results back."""

    def __init__(self, queries: Layout, visitors: Sequence[Runs]) -> None:
        own, guests = queries.runs[queries.rank], visitors[queries.rank]
        self.group = queries.group
        self.route = Route(queries.group, queries.runs, visitors)
        # By peer: the rows of the visitors that are its queries, and the rows of this rank's queries that visit it.
        self._guest_rows = [RowCache(runs.positions(runs.intersection(guests, each), guests)) for each in queries.runs]
        self._own_rows = [RowCache(runs.positions(runs.intersection(own, each), own)) for each in visitors]

    def merged(self, q: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """From the visitors' results on this rank's keys, to those of its own queries `q` on all keys."""
        dtype = wide(q.dtype)
        results = torch.cat([out.to(dtype), lse.to(dtype).unsqueeze(-1)], dim=-1)
        sends = {peer: runs.take(results, rows.on(q.device)) for peer, rows in enumerate(self._guest_rows)}
        own = sends.pop(self.group.rank)
        arrivals = {peer: results.new_empty(self._own_rows[peer].count, *results.shape[1:]) for peer in sends}
        self.group.transfer(sends, arrivals).wait()

        softmax = Softmax(q, out.shape[-1])
        for peer, part in {self.group.rank: own, **arrivals}.items():
            if len(part):
                softmax.add(self._own_rows[peer].on(q.device), part[..., :-1], part[..., -1])
        return softmax.result()


@dataclass(frozen=True)
class Crossing:
    """The plan for one mask between two layouts.

    Attributes:
        schedule: What this rank computes: the steps of a ring, or one step for its visitors.
        visit: None if the queries stay where they are.
        sent_tokens: How many queries a rank sends, or else keys, as the mean over the ranks.
    """

    schedule: Schedule
    visit: Visit | None = None
    sent_tokens: float = 0.0

    @classmethod
    def plan(cls, mask: Mask, queries: Layout, keys: Layout, config: AttentionConfig) -> Crossing:
        """If `queries` has one rank, every rank holds them all, and computes only what concerns its own keys."""
        rank = keys.rank
        if queries.size == 1:
            return cls(_one_step(mask, queries.runs[0], keys.runs[rank], rank))
        visitors = [_queries_that_see(mask, own) for own in keys.runs]
        seen = key_spans(mask, queries.runs).by_owner()
        sent_queries = sum(_count_foreign(wanted, own) for wanted, own in zip(visitors, queries.runs, strict=True))
        sent_keys = sum(_count_foreign(wanted, keys.runs[peer]) for peer, wanted in seen.items())
        if sent_keys * config.kv_heads <= sent_queries * config.heads:
            return cls(make_schedule(mask, queries.runs, keys.runs, rank), sent_tokens=sent_keys / keys.size)
        schedule = _one_step(mask, visitors[rank], keys.runs[rank], rank)
        return cls(schedule, Visit(queries, visitors), sent_queries / keys.size)

    def sent_bytes(self, config: AttentionConfig) -> float:
        """Over both passes, a query's head and a key's head each move three times the sum of the two head sizes."""
        heads = config.kv_heads if self.visit is None else config.heads
        return 3 * self.sent_tokens * heads * (config.head_size + config.value_size) * config.dtype.itemsize


def _one_step(mask: Mask, queries: Runs, keys: Runs, rank: int) -> Schedule:
    step = Step(rank, RowCache(()), rank, RowCache(keys), tiles_between(mask, queries, keys))
    return Schedule(RowCache(queries), (step,))


def _queries_that_see(mask: Mask, keys: Runs) -> Runs:
    """Those of each tile that meets the keys."""
    table = mask.table
    starts, stops = np.array(keys, dtype=np.int64).reshape(-1, 2).T
    meets = np.searchsorted(starts, table[:, K_STOP]) > np.searchsorted(stops, table[:, K_START], side="right")
    return runs.union(zip(table[meets, Q_START].tolist(), table[meets, Q_STOP].tolist(), strict=True))


def _count_foreign(wanted: Runs, own: Runs) -> int:
    return runs.count(wanted) - runs.count(runs.intersection(wanted, own))


@dataclass(frozen=True)
class Leg:
    """One layer's attention to one set of keys, without autograd. The `ring` follows the schedule of a `Crossing`."""

    ring: Ring
    visit: Visit | None
    sent_bytes: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.visit is None:
            return self.ring.forward(q, (k, v), (), first_head=0)
        visitors = self.visit.route.pull(q)
        return self.visit.merged(q, *self.ring.forward(visitors, (k, v), (), first_head=0))

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        """`dq`, `dk` and `dv`. The queries travel again, so that no rank keeps the others'."""
        if self.visit is None:
            return self.ring.backward(grad, q, (k, v), (), out, lse, first_head=0)
        route = self.visit.route
        grad, q, out = unpack(route.pull(pack([grad, q, out])), [grad.shape[1:], q.shape[1:], out.shape[1:]])
        dq, dk, dv = self.ring.backward(grad, q, (k, v), (), out, route.pull(lse), first_head=0)
        return [route.push(dq), dk, dv]


def attend(legs: Sequence[Leg], q: Tensor, keys: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """One softmax over each leg's `(k, v)`: `q [tokens, heads, head_size]` -> `[tokens, heads, value_size]`."""
    connect(legs[0].ring.group, q.device)
    return _Across.apply(legs, q, *(tensor for pair in keys for tensor in pair))


class _Across(Collective):
    """Autograd follows only tensors that are arguments themselves, so each leg's `k` and `v` come unpacked."""

    @staticmethod
    def forward(ctx: Any, legs: Sequence[Leg], q: Tensor, *keys: Tensor) -> Tensor:
        softmax = Softmax(q, keys[1].shape[-1])
        with without_autocast(q):
            for leg, k, v in zip(legs, keys[0::2], keys[1::2], strict=True):
                softmax.add(slice(None), *leg.forward(q, k, v))
        for leg in legs:
            leg.ring.failure.raise_now()
        out, lse = softmax.result()
        out, lse = finish(out, lse.to(wide(q.dtype)), None, q.dtype)
        ctx.legs = legs
        ctx.save_for_backward(out, lse, q, *keys)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, q, *keys = ctx.saved_tensors
        grad = grad.contiguous()
        dq = Sum(q)
        d_keys = []
        with without_autocast(q):
            for leg, k, v in zip(ctx.legs, keys[0::2], keys[1::2], strict=True):
                dq_part, dk, dv = leg.backward(grad, q, k, v, out, lse)
                dq.add(slice(None), dq_part)
                d_keys += [dk, dv]
        for leg in ctx.legs:
            leg.ring.failure.raise_now()
        return None, dq.result(), *d_keys
