"""Attention to a split cache: the queries go to the keys, and the ranks' results merge by their log-sum-exp."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spcore.attention.config import AttentionConfig
from spcore.attention.kernel import Kernel, Work, without_autocast, work_for
from spcore.attention.mask import Mask, Pointwise
from spcore.attention.merge import Softmax, fold_sinks, wide
from spcore.attention.store import Store
from spcore.attention.tiles import Tile
from spcore.distributed import runs
from spcore.distributed.group import Group
from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError

_QUERIES_AT_ONCE = 4096  # from all ranks together


@dataclass(frozen=True)
class Turn:
    """The new tokens of one call: `count` in each of `rows`, after `past` cached ones, held as `layout` says."""

    group: Group
    layout: Layout
    rows: int
    past: int
    count: int
    _plans: dict[Any, Any] = field(default_factory=dict)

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

        def local(queries: Tensor, new: np.ndarray, piece: int) -> Tensor:
            key = (mask, config, piece, store.start, store.slot(1, 0), store.slot(0, 0))
            if key not in self._plans:
                self._plans[key] = self._plan(new, store, mask, config, q.device)
            return _compute(queries, k, v, kernel, config, *self._plans[key])

        if layout.size == 1:
            parts = group.stack_now(local(q, np.arange(layout.total), 0))
            if sinks is None:
                return _merged_output(parts).to(q.dtype)
            out, lse = _merge_parts(parts)
        else:
            pieces, step = [], max(_QUERIES_AT_ONCE // group.size, 1)
            owned = [runs.numbers(theirs) for theirs in layout.runs]
            for start in range(0, max(layout.counts), step):
                size = min(step, max(layout.counts) - start)
                new = np.stack(
                    [np.pad(part := n[start : start + size], (0, size - len(part)), constant_values=-1) for n in owned]
                )
                mine = q[start : start + size]
                queries = group.stack(F.pad(mine, (0, 0, 0, 0, 0, size - len(mine)))).flatten(0, 1)
                parts = local(queries, new.ravel(), start).unflatten(0, (group.size, size))
                arrived = parts.clone()
                peers = [rank for rank in range(group.size) if rank != group.rank]
                group.transfer({rank: parts[rank] for rank in peers}, {rank: arrived[rank] for rank in peers}).wait()
                pieces.append(_merge_parts(arrived))
            out, lse = (torch.cat(column)[: len(q)] for column in zip(*pieces, strict=True))
        return (out if sinks is None else fold_sinks(out, lse, sinks)[0]).to(q.dtype)

    def _plan(
        self, new: np.ndarray, store: Store, mask: Mask, config: AttentionConfig, device: torch.device
    ) -> tuple[Work, Tensor | None, bool]:
        """The work for these new tokens (-1: none), the order to take them in, and whether to fold their heads."""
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
        tiles = Mask(store.slot(row, lo), np.where(real & (hi > lo), store.slot(row, hi), 0)).tiles
        moved = torch.from_numpy(order).to(device, non_blocking=True) if (np.diff(order) != 1).any() else None
        if mask.allow is None and mask.bias is None:
            fold = self.count == 1 and all(tile.is_full for tile in tiles)
            if fold:  # the query heads of one KV head become rows, and share a single read of its keys
                share = config.heads // config.kv_heads
                tiles = tuple(Tile(t.q_start * share, t.q_stop * share, t.k_start, t.k_stop) for t in tiles)
            return work_for(config, tiles), moved, fold
        query_numbers = torch.from_numpy(queries).to(device, non_blocking=True)
        key_numbers = store.numbers(length).clamp_min(0)

        def local(function: Pointwise | None) -> Pointwise | None:
            return function and (lambda head, query, key: function(head, query_numbers[query], key_numbers[key]))

        return replace(work_for(config, tiles), allow=local(mask.allow), bias=local(mask.bias)), moved, False

    def _needs_dropped_keys(self, mask: Mask, store: Store) -> bool:
        if not store.start:
            return False
        queries = self.numbers(np.arange(self.rows * self.count))
        return bool(
            ((mask.lo[queries] % (self.past + self.count) < store.start) & (mask.hi[queries] > mask.lo[queries])).any()
        )


def _compute(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel: Kernel,
    config: AttentionConfig,
    work: Work,
    order: Tensor | None,
    fold: bool,
) -> Tensor:
    """This rank's part of the result, as `[n, H, Dv + 1]`."""
    (queries, heads, size), groups = q.shape, k.shape[1]
    q = (q if order is None else q[order]).contiguous()
    if fold:
        q = q.view(queries, groups, -1, size).transpose(1, 2).flatten(0, 1)
    softmax = Softmax(q, config.value_size)
    if work.tiles:
        with without_autocast(q):
            for piece in kernel.forward(q, k, v, work):
                softmax.add(*piece)
    part = _as_part(*softmax.result())
    if fold:
        part = part.view(queries, heads // groups, groups, -1).transpose(1, 2).flatten(1, 2)
    return part if order is None else torch.empty_like(part).index_copy_(0, order, part)


def _merged_output(parts: Tensor) -> Tensor:
    """`[ranks, n, H, Dv + 1]`, each with its lse last -> `[n, H, Dv]`."""
    out, lse = parts.tensor_split([-1], dim=-1)
    return (out * lse.softmax(0).nan_to_num_(0.0)).sum(0)


def _merge_parts(parts: Tensor) -> tuple[Tensor, Tensor]:
    return _merged_output(parts), parts[..., -1].logsumexp(0)


def _as_part(out: Tensor, lse: Tensor) -> Tensor:
    part = torch.cat([out, lse.unsqueeze(-1)], dim=-1)
    return part.to(wide(part.dtype))
