"""Attention to a split cache: the queries visit the keys, and the ranks' results merge by their log-sum-exp."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from spcore.attention import bias
from spcore.attention.cache.store import Numbers, Store
from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.contract import Kernel, Work, without_autocast, work_for
from spcore.attention.kernels.dropout import Dropout, derive_seed, draw_seed, local_dropout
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
    """How this rank attends from some queries to its own entries. The layers of a call share it.

    Attributes:
        work: What the kernel computes.
        order: The order in which the kernel takes the queries; None if that is their own.
        fold: So many query heads of one KV head become separate queries, which share a single read of its keys.
    """

    work: Work
    order: Tensor | None
    fold: int

    def compute(
        self, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel, dropout: Dropout | None
    ) -> tuple[Tensor, Tensor]:
        """`q [m, H, D]` -> `out [m * fold, H / fold, Dv]` and `lse [m * fold, H / fold]`, in the plan's order."""
        if self.order is not None:
            q = q[self.order]
        if self.fold > 1:
            # `q.unflatten(1, (-1, fold)).transpose(1, 2)` as one op: a decoding step's time is in such calls.
            queries, heads, size = q.shape
            query_stride, head_stride, channel_stride = q.stride()
            shape = (queries, self.fold, heads // self.fold, size)
            q = q.as_strided(shape, (query_stride, head_stride, self.fold * head_stride, channel_stride)).flatten(0, 1)
        softmax = Softmax(q, v.shape[2])
        work = self.work if dropout is None else replace(self.work, dropout=dropout)
        if work.tiles:
            with without_autocast(q):
                for piece in kernel.forward(q if q.stride(2) == 1 else q.contiguous(), k, v, work):
                    softmax.add(*piece)
        return softmax.result()

    def restore(self, result: Tensor) -> Tensor:
        """From the plan's order and fold to `[m, H, ...]`."""
        if self.fold > 1:
            result = result.view(-1, self.fold, *result.shape[1:]).transpose(1, 2).flatten(1, 2)
        if self.order is None:
            return result
        return torch.empty_like(result).index_copy_(0, self.order, result)


@dataclass(frozen=True)
class Turn:
    """The new tokens of one call that fills or extends a cache.

    Attributes:
        group: The ranks that share the cache.
        channel: Carries the small messages of a decoding step among them.
        layout: Which rank holds which new token. It has one rank if every rank runs them all, as in a decoding step.
        rows: The batch size.
        past: How many tokens of each batch row are cached already.
        count: How many tokens of each batch row are new.
    """

    group: Group
    channel: DecodingChannel
    layout: Layout
    rows: int
    past: int
    count: int
    _plans: dict[Hashable, _Plan] = field(default_factory=dict)
    _slot_numbers: dict[Hashable, Tensor] = field(default_factory=dict)

    @property
    def length(self) -> int:
        """The length of each batch row, cached tokens included."""
        return self.past + self.count

    def append(
        self, stores: dict[Hashable, Store], name: Hashable, local: Tensor, keep_from: int = 0
    ) -> tuple[Store, Callable[[], None]]:
        """Start adding the shard's `[n, heads, size]` to a layer's store. Returns it, and a function that waits."""
        if name not in stores:
            stores[name] = Store(self.group.rank, self.group.size)
        store = stores[name]
        if store.stop != self.past or (self.past and store.entry_shape != local.shape[1:]):
            raise SpcoreError(
                "A layer's keys do not continue those in the cache: the model has changed, or it skips layers. "
                "Call model.eval(), and start from a new cache."
            )
        return store, store.append(local, self.layout, self.rows, keep_from)

    def numbers(self, new: Numbers) -> Numbers:
        """Token numbers among all tokens, from numbers among the new ones."""
        row = new // self.count
        return new + (row + 1) * self.past

    def slot_numbers(self, store: Store) -> Tensor:
        """`store.numbers`, which most layers have in common, and so share."""
        numbering = store.numbering
        if numbering not in self._slot_numbers:
            self._slot_numbers[numbering] = store.numbers(self.length)
        return self._slot_numbers[numbering]

    def visit(
        self, answer: Callable[..., Tensor], combine: Callable[[Tensor], Tensor], inputs: Sequence[Tensor], chunk: int
    ) -> Tensor:
        """Every rank answers every query, and the query's own rank combines the answers. See `LayerCache.visit`."""
        layout, group = self.layout, self.group
        if layout.size == 1:  # every rank holds all the queries, and needs all the answers
            return combine(self.channel.all_gather(answer(self._queries[0], *inputs)))

        results = []
        longest = max(layout.counts)
        step = max(chunk // group.size, 1)
        for start in range(0, longest, step):
            # All ranks send equally many queries. One that has run out repeats its last.
            wanted = np.arange(start, min(start + step, longest))
            tokens = np.concatenate([theirs.take(wanted, mode="clip") for theirs in self._queries])
            rows = torch.arange(start, start + len(wanted), device=inputs[0].device).clamp_max(layout.rows - 1)
            gathered = [group.all_gather(tensor[rows]).flatten(0, 1) for tensor in inputs]
            answers = answer(tokens, *gathered).unflatten(0, (group.size, len(wanted)))
            results.append(combine(_all_to_all(group, answers)))
        return torch.cat(results)[: layout.rows]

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
        """Attention from the shard's `q [n, H, D]` to all ranks' entries: `[n, H, Dv]`.

        `k` and `v` have a row for each slot of `store`, which already holds the new tokens.
        """
        if self.layout.size > 1:

            def answer(tokens: np.ndarray, queries: Tensor) -> Tensor:
                plan = self._plan(tokens, store, mask, config, q)
                return plan.restore(pack_result(*plan.compute(queries, k, v, kernel, self._dropout(config))))

            merged = self.visit(answer, _merge_results, [q], _QUERIES_AT_ONCE)
            out, lse = merged[..., :-1], merged[..., -1]
            if sinks is not None:
                out, _ = fold_sinks(out, lse, sinks)
            return out.to(q.dtype).contiguous()  # models call `view` on it

        # A decoding step's time is in launching ops. So its visit merges before it restores, which then moves less,
        # and merges the lse only for sinks.
        plan = self._plan(None, store, mask, config, q)
        out, lse = plan.compute(q, k, v, kernel, self._dropout(config))
        if self.group.size > 1:
            results = self.channel.all_gather(pack_result(out, lse))
            out = merge_outputs(results)
            if sinks is not None:
                lse = _merge_lse(results)
        if sinks is None:
            return plan.restore(out.to(q.dtype))
        return fold_sinks(plan.restore(out), plan.restore(lse), sinks)[0].to(q.dtype)

    def results_on_own_keys(
        self, q: Tensor, k: Tensor, v: Tensor, store: Store, mask: Mask, config: AttentionConfig, kernel: Kernel
    ) -> Tensor:
        """In a decoding step: the packed results over this rank's entries alone, for the caller to merge."""
        plan = self._plan(None, store, mask, config, q)
        return plan.restore(pack_result(*plan.compute(q, k, v, kernel, self._dropout(config))))

    def _dropout(self, config: AttentionConfig) -> Dropout | None:
        """The ranks may draw the same seed, and they number their entries alike, so each derives its own."""
        if not config.dropout:
            return None
        return local_dropout(config.dropout, derive_seed(draw_seed(), self.group.rank))

    @cached_property
    def _queries(self) -> list[np.ndarray]:
        """For each rank of the layout, the mask's numbers of its tokens. A dummy row counts as the first new token."""
        if self.layout.size == 1:
            return [self.numbers(np.arange(self.layout.total))]
        return [self.numbers(runs.numbers(owned or ((0, 1),))) for owned in self.layout.runs]

    def _plan(self, tokens: np.ndarray | None, store: Store, mask: Mask, config: AttentionConfig, q: Tensor) -> _Plan:
        """The plan for the queries with these numbers in the mask; None stands for all new tokens."""
        which = None if tokens is None else tokens.tobytes()
        key = (mask, config, which, store.start, store.capacity, store.slot(0, 0), store.arrangement)
        plan = self._plans.get(key)
        if plan is None:
            if tokens is None:
                tokens = self.numbers(np.arange(self.layout.total))
            plan = self._plans[key] = self._make_plan(tokens, store, mask, config, q.device)
        return plan

    def _make_plan(
        self, tokens: np.ndarray, store: Store, mask: Mask, config: AttentionConfig, device: torch.device
    ) -> _Plan:
        self._check_keys_are_kept(mask, store)
        length = self.length

        # Take together the queries of a batch row whose positions agree modulo the ranks. From one of them to the
        # next, the ends of the key range move by one entry, so they form a causal tile.
        residues = (tokens % length - self.past) % store.ranks
        order = np.lexsort((tokens, residues, tokens // length))
        is_reordered = (np.diff(order) != 1).any()
        device_order = torch.from_numpy(order).to(device, non_blocking=True) if is_reordered else None
        queries = tokens[order]

        # Each query's range of keys: as positions in its batch row, and then as slots of the store.
        row = queries // length
        lo = mask.lo[queries] - row * length
        hi = mask.hi[queries] - row * length
        ranges = store.ranges(row, lo, hi)

        is_plain = mask.allow is None and mask.bias is None and mask.learned_bias is None
        if is_plain and self.count == 1:  # the ranks merge folded results, so all must decide this alike
            fold = config.heads // config.kv_heads
            return _Plan(work_for(config, _folded_tiles(ranges, fold)), device_order, fold)

        tiles = tuple(tile for first_slots, stop_slots in ranges for tile in Mask(first_slots, stop_slots).tiles)
        if is_plain:
            return _Plan(work_for(config, tiles), device_order, fold=1)

        query_numbers = torch.from_numpy(queries).to(device, non_blocking=True)
        key_numbers = store.numbers(length).clamp_min(0)

        def on_local_rows(function: Pointwise | None) -> Pointwise | None:
            if function is None:
                return None
            if store.arrangement is None:
                return lambda head, query, key: function(head, query_numbers[query], key_numbers[key])
            # A key that several batch rows share counts as one of the query's own row.
            row_starts, positions = query_numbers // length * length, key_numbers % length
            return lambda head, query, key: function(head, query_numbers[query], row_starts[query] + positions[key])

        work = work_for(config, tiles, allow=on_local_rows(mask.allow), bias=on_local_rows(mask.bias))
        if mask.learned_bias is not None:
            learned_bias = bias.on_local_rows(mask.learned_bias, slice(None), query_numbers, key_numbers)
            work = replace(work, learned_bias=learned_bias)
        return _Plan(work, device_order, fold=1)

    def _check_keys_are_kept(self, mask: Mask, store: Store) -> None:
        if not store.start:
            return
        queries = self.numbers(np.arange(self.rows * self.count))
        lo, hi = mask.lo[queries], mask.hi[queries]
        if ((lo % self.length < store.start) & (hi > lo)).any():
            raise SpcoreError(
                "The mask reaches tokens that a sliding-window layer has dropped: a split cache keeps only the window. "
                "If the model keeps more, such as its prompt, generate inside spcore.unsplit(model). If the window "
                "has changed, start from a new cache."
            )


def _folded_tiles(ranges: list[tuple[np.ndarray, np.ndarray]], fold: int) -> tuple[Tile, ...]:
    """Each query becomes `fold` rows. Neighbours with the same keys, as in a shared prompt, read them together."""
    tiles: list[Tile] = []
    for first_slots, stop_slots in ranges:
        previous = None
        for query, keys in enumerate(zip(first_slots.tolist(), stop_slots.tolist(), strict=True)):
            first, stop = keys
            if first < stop:
                first_row = tiles.pop().q_start if keys == previous else query * fold
                tiles.append(Tile(first_row, (query + 1) * fold, first, stop))
            previous = keys
    return tuple(tiles)


def pack_result(out: Tensor, lse: Tensor) -> Tensor:
    """`out [m, H, Dv]` and `lse [m, H]` as one message, `[m, H, Dv + 1]`, in the wider dtype of the two."""
    return torch.cat([out, lse.unsqueeze(-1)], dim=-1)


def merge_outputs(results: Tensor) -> Tensor:
    """The ranks' packed results `[ranks, m, H, Dv + 1]` -> the output over all of their keys, `[m, H, Dv]`."""
    out, lse = results.tensor_split([-1], dim=-1)
    weights = lse.softmax(0).nan_to_num_(0.0)  # NaN where no rank has a key
    return (out * weights).sum(0)


def _merge_lse(results: Tensor) -> Tensor:
    return results[..., -1].logsumexp(0)


def _merge_results(results: Tensor) -> Tensor:
    """`[ranks, m, H, Dv + 1]` -> `[m, H, Dv + 1]`."""
    return pack_result(merge_outputs(results), _merge_lse(results))


def _all_to_all(group: Group, parts: Tensor) -> Tensor:
    """Send `parts[r]` to rank `r`. Returns what each rank has sent here, in the same shape."""
    arrived = parts.clone(memory_format=torch.contiguous_format)
    peers = [rank for rank in range(group.size) if rank != group.rank]
    group.transfer({rank: parts[rank] for rank in peers}, {rank: arrived[rank] for rank in peers}).wait()
    return arrived
