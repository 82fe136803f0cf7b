"""Attention to a split cache: the queries go to the keys, and the ranks' results merge by their log-sum-exp."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spcore.attention.cache.store import Store
from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.contract import Kernel, Work, without_autocast, work_for
from spcore.attention.kernels.merge import Softmax, fold_sinks
from spcore.attention.mask import Mask, Pointwise
from spcore.attention.tiles import Tile
from spcore.distributed import runs
from spcore.distributed.decoding_channel import DecodingChannel
from spcore.distributed.group import Group
from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError

_QUERIES_AT_ONCE = 4096  # from all ranks together


@dataclass(frozen=True)
class _Plan:
    """This rank's part for some queries, shared by the layers of a call.

    order: in which to take the queries. fold: so many query heads of one KV head become rows, to share a single read
    of its keys.
    """

    work: Work
    order: Tensor | None
    fold: int

    def compute(self, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel) -> tuple[Tensor, Tensor]:
        """`out` and `lse`, in the plan's order and fold."""
        if self.order is not None:
            q = q[self.order]
        if self.fold > 1:
            (queries, heads, size), (query, head, channel) = q.shape, q.stride()
            groups = heads // self.fold
            q = q.as_strided((queries, self.fold, groups, size), (query, head, self.fold * head, channel)).flatten(0, 1)
        softmax = Softmax(q, v.shape[2])
        if self.work.tiles:
            with without_autocast(q):
                for piece in kernel.forward(q if q.stride(2) == 1 else q.contiguous(), k, v, self.work):
                    softmax.add(*piece)
        return softmax.result()

    def restore(self, result: Tensor) -> Tensor:
        """From the plan's order and fold to `[queries, H, ...]`."""
        if self.fold > 1:
            result = result.view(-1, self.fold, *result.shape[1:]).transpose(1, 2).flatten(1, 2)
        return result if self.order is None else torch.empty_like(result).index_copy_(0, self.order, result)


@dataclass(frozen=True)
class Turn:
    """The new tokens of one call: `count` in each of `rows`, after `past` cached ones, held as `layout` says."""

    group: Group
    channel: DecodingChannel
    layout: Layout
    rows: int
    past: int
    count: int
    _plans: dict[Any, Any] = field(default_factory=dict)

    @property
    def length(self) -> int:
        """Of each batch row, cached tokens included."""
        return self.past + self.count

    def append(
        self, stores: dict[Hashable, Store], name: Hashable, local: Tensor, keep_from: int = 0
    ) -> tuple[Store, Callable[[], None]]:
        """Start adding the shard's `[n, heads, size]` to a layer's store. Returns it, and a function that waits."""
        if name not in stores:
            stores[name] = Store(self.group.rank, self.group.size)
        store = stores[name]
        if store.stop != self.past or (self.past and store.buffer.shape[::3] != local.shape[1:]):
            raise SpcoreError(
                "A layer's keys do not continue those in the cache: the model has changed, or it skips layers. "
                "Call model.eval(), and start from a new cache."
            )
        return store, store.append(local, self.layout, self.rows, keep_from)

    def numbers(self, new: np.ndarray) -> np.ndarray:
        """Token numbers among all tokens, from numbers among the new ones."""
        return new + (new // self.count + 1) * self.past

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        store: Store,
        mask: Mask,
        config: AttentionConfig,
        kernel: Kernel,
        sinks: Tensor | None,
    ) -> Tensor:
        """`k` and `v` have a row for each slot of `store`, which already holds the new tokens."""
        layout, group = self.layout, self.group

        def plan_for(new: np.ndarray | None, piece: int) -> _Plan:
            key = (mask, config, piece, store.start, store.capacity, store.slot(0, 0))
            if (plan := self._plans.get(key)) is None:
                new = np.arange(layout.total) if new is None else new
                plan = self._plans[key] = self._plan(new, store, mask, config, q.device)
            return plan

        if layout.size == 1:
            plan = plan_for(None, 0)
            out, lse = plan.compute(q, k, v, kernel)
            if group.size > 1:
                parts = self.channel.all_gather(_as_part(out, lse))
                out, lse = _merge_parts(parts) if sinks is not None else (_merged_output(parts), lse)
            if sinks is None:
                return plan.restore(out.to(q.dtype))
            out, lse = plan.restore(out), plan.restore(lse)
        else:
            pieces, step = [], max(_QUERIES_AT_ONCE // group.size, 1)
            owned = [runs.numbers(theirs) for theirs in layout.runs]
            for start in range(0, max(layout.counts), step):
                size = min(step, max(layout.counts) - start)
                new = np.stack(
                    [np.pad(part := n[start : start + size], (0, size - len(part)), constant_values=-1) for n in owned]
                )
                mine = q[start : start + size]
                queries = group.all_gather(F.pad(mine, (0, 0, 0, 0, 0, size - len(mine)))).flatten(0, 1)
                plan = plan_for(new.ravel(), start)
                parts = plan.restore(_as_part(*plan.compute(queries, k, v, kernel))).unflatten(0, (group.size, size))
                arrived = parts.clone()
                peers = [rank for rank in range(group.size) if rank != group.rank]
                group.transfer({rank: parts[rank] for rank in peers}, {rank: arrived[rank] for rank in peers}).wait()
                pieces.append(_merge_parts(arrived))
            out, lse = (torch.cat(column)[: len(q)] for column in zip(*pieces, strict=True))
        return (out if sinks is None else fold_sinks(out, lse, sinks)[0]).to(q.dtype)

    def _plan(self, new: np.ndarray, store: Store, mask: Mask, config: AttentionConfig, device: torch.device) -> _Plan:
        """For these new tokens; -1 is none."""
        length = self.past + self.count
        # Among queries whose positions agree modulo the ranks, a range's ends move by one entry: a causal tile.
        order = np.lexsort((new, new % self.count % store.ranks, new // self.count))
        queries, real = self.numbers(np.maximum(new[order], 0)), new[order] >= 0
        row = queries // length
        lo, hi = mask.lo[queries] - row * length, mask.hi[queries] - row * length
        if self._needs_dropped_keys(mask, store):
            raise SpcoreError(
                "The mask reaches tokens that a sliding-window layer has dropped. Start from a new cache."
            )
        first, stop = store.slot(row, lo), np.where(real & (hi > lo), store.slot(row, hi), 0)
        moved = torch.from_numpy(order).to(device, non_blocking=True) if (np.diff(order) != 1).any() else None
        is_plain = mask.allow is None and mask.bias is None
        if is_plain and self.count == 1:  # the ranks merge folded results, so all must decide this alike
            fold = config.heads // config.kv_heads
            ranges = enumerate(zip(first.tolist(), stop.tolist(), strict=True))
            folded = tuple(Tile(query * fold, (query + 1) * fold, a, b) for query, (a, b) in ranges if a < b)
            return _Plan(work_for(config, folded), moved, fold)
        tiles = Mask(first, stop).tiles
        if is_plain:
            return _Plan(work_for(config, tiles), moved, 1)
        query_numbers = torch.from_numpy(queries).to(device, non_blocking=True)
        key_numbers = store.numbers(length).clamp_min(0)

        def local(function: Pointwise | None) -> Pointwise | None:
            return function and (lambda head, query, key: function(head, query_numbers[query], key_numbers[key]))

        return _Plan(work_for(config, tiles, allow=local(mask.allow), bias=local(mask.bias)), moved, 1)

    def _needs_dropped_keys(self, mask: Mask, store: Store) -> bool:
        if not store.start:
            return False
        queries = self.numbers(np.arange(self.rows * self.count))
        return bool(
            ((mask.lo[queries] % (self.past + self.count) < store.start) & (mask.hi[queries] > mask.lo[queries])).any()
        )


def _merged_output(parts: Tensor) -> Tensor:
    """`[ranks, n, H, Dv + 1]`, each with its lse last -> `[n, H, Dv]`."""
    out, lse = parts.tensor_split([-1], dim=-1)
    return (out * lse.softmax(0).nan_to_num_(0.0)).sum(0)


def _merge_parts(parts: Tensor) -> tuple[Tensor, Tensor]:
    return _merged_output(parts), parts[..., -1].logsumexp(0)


def _as_part(out: Tensor, lse: Tensor) -> Tensor:
    return torch.cat([out, lse.unsqueeze(-1)], dim=-1)  # in the dtype of `lse`, which is the wider
