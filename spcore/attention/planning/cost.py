"""Predicts the bytes and the time of one attention layer, forward and backward, for each way to exchange.

A block is a set of consecutive ranks that run Ulysses among themselves. The blocks form a ring.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spcore.attention.config import AttentionConfig
from spcore.attention.exchange.schedule import key_spans, run_table
from spcore.attention.exchange.ulysses import assign_heads
from spcore.attention.kernels.rates import Rates
from spcore.attention.mask import Q_START, Q_STOP, Mask
from spcore.distributed.runs import Runs, distinct


@dataclass(frozen=True)
class Machine:
    """What the hardware is assumed to do. These are round figures; only their ratios matter.

    Attributes:
        rates: those of a kernel that states none.
        memory_bytes: bytes a second, for the copies around a kernel.
        local_bytes: bytes a second between two ranks of one node.
        remote_bytes: bytes a second between two nodes.
        latency: the seconds that it takes to start a batch of transfers.
        hidden: the part of a transfer that can overlap with computation.
    """

    rates: Rates
    memory_bytes: float
    local_bytes: float
    remote_bytes: float
    latency: float
    hidden: float


CPU = Machine(Rates(5e10), memory_bytes=math.inf, local_bytes=1e9, remote_bytes=3e8, latency=2e-4, hidden=0.5)
ACCELERATOR = Machine(Rates(4e14), memory_bytes=2.5e12, local_bytes=1.5e11, remote_bytes=2e10, latency=3e-5, hidden=0.8)

# How often a query's values pass through memory, forward and backward, for each further piece that it is merged from.
_MERGE_TRAFFIC = 14
_ASSEMBLY_TRAFFIC = 18  # and for putting the results of several steps together, in float32
_RUNS_A_LATENCY = 8  # unpacking so many runs of keys takes as long as starting a batch of transfers
_RING_TRIPS = 3  # keys travel in both passes, and their gradients travel back
_GATHER_TRIPS = 2  # gathered keys are kept for the backward pass, so only they and their gradients travel
_ULYSSES_ALL_TO_ALLS = 4  # to heads and back to tokens, in each pass


@dataclass(frozen=True)
class Estimate:
    """One layer under one exchange.

    Attributes:
        ulysses_size: the number of ranks in a block.
        latent: whether a latent travels in place of keys and values.
        seconds: the time of the slowest rank.
        sent_bytes: the mean over the ranks.
        imbalance: the busiest rank's attention work over the mean.
        gathered: whether this is a ring that fetches all its keys before its only step.
    """

    ulysses_size: int
    latent: bool
    seconds: float
    sent_bytes: float
    imbalance: float
    gathered: bool = False


class _Strips(NamedTuple):
    """The mask's tiles, cut where the block that holds their queries changes. Each array has an entry for each strip.

    Attributes:
        blocks: the block that holds its queries.
        queries: their number.
        areas: the number of visible pairs.
        banded: whether it has a sliding window.
        pieces: how many blocks hold its keys, each of which gives a result to merge.
    """

    blocks: np.ndarray
    queries: np.ndarray
    areas: np.ndarray
    banded: np.ndarray
    pieces: np.ndarray


class Costs:
    """What a mask and a layout imply, worked out once for all the exchanges.

    Attributes:
        tokens: how many each rank holds.
        work: the visible (query, key) pairs of each rank's queries.
    """

    def __init__(self, mask: Mask, owned: Sequence[Runs], nodes: Sequence[int], machine: Machine) -> None:
        self.mask = mask
        self.machine = machine
        self.nodes = np.asarray(nodes)
        self.ranks = len(owned)
        self.total = len(mask)
        self._run_starts, run_stops, self._run_owners = run_table(owned)
        run_sizes = run_stops - self._run_starts
        run_work = mask.work[run_stops] - mask.work[self._run_starts]
        self.tokens = np.bincount(self._run_owners, run_sizes, self.ranks)
        self.work = np.bincount(self._run_owners, run_work, self.ranks)
        # `_held_before_run[rank, run]` is how many of a rank's tokens come before that run.
        held = np.zeros((self.ranks, len(run_sizes) + 1), dtype=np.int64)
        held[self._run_owners, np.arange(len(run_sizes)) + 1] = run_sizes
        self._held_before_run = held.cumsum(1)
        self._key_spans = key_spans(mask, owned)

    def estimate(self, config: AttentionConfig, size: int, chunks: int, latent_size: int = 0) -> Estimate:
        """Ulysses in blocks of `size` ranks, with heads in up to `chunks` chunks, and a ring across the blocks.

        With `latent_size`, that many values travel for each key, and the receiver expands them.
        """
        blocks = self.ranks // size
        item_bytes = config.dtype.itemsize
        channels = config.head_size + config.value_size
        # The arrays of heads and of bytes have an entry for each member of a block.
        assigned = assign_heads(config.heads, config.kv_heads, size, chunks, share=blocks == 1)
        heads = np.array([sum(chunk.query.stop - chunk.query.start for chunk in mine) for mine in assigned])
        kv_heads = np.array([sum(chunk.fetched.stop - chunk.fetched.start for chunk in mine) for mine in assigned])
        most_heads = int(heads.max())
        rounds = max(len(mine) for mine in assigned)
        compute = self._compute_seconds(config, self._strips(size), most_heads, rounds)

        fetched = self.fetched(size)
        values_a_key = np.array([latent_size]) if latent_size else kv_heads * channels
        key_bytes = _RING_TRIPS * item_bytes * values_a_key
        output_bytes = size * self.tokens.max() * most_heads * config.value_size * item_bytes
        ring = self._ring_seconds(size, fetched, key_bytes.max(), output_bytes, compute)
        if latent_size:
            # Each fetched latent is expanded in both passes, and the backward pass has two more such products.
            compute += 8 * latent_size * config.kv_heads * channels * fetched.sum(1).max() / self.machine.rates.flops

        # Q, K, V and the output travel once, and so do their gradients.
        token_bytes = 2 * item_bytes * channels * (heads + kv_heads)
        ulysses = self._ulysses_seconds(size, token_bytes.max(), rounds, compute)

        sent = fetched.sum() * key_bytes.sum() + self.total * token_bytes.sum() * (1 - 1 / size)
        busiest_block = self.work.reshape(blocks, size).sum(1).max()
        return Estimate(
            ulysses_size=size,
            latent=bool(latent_size),
            seconds=float(compute + ring + ulysses),
            sent_bytes=float(sent / self.ranks),
            imbalance=self._imbalance(busiest_block * most_heads / config.heads),
        )

    def estimate_gathered(self, config: AttentionConfig) -> Estimate | None:
        """The ring in one step.

        None if no key travels, or if a rank would keep more than its own queries, keys, values and output.
        """
        machine = self.machine
        fetched = self.fetched(1)
        most_fetched = fetched.sum(1).max()
        most_tokens = self.tokens.max()
        if most_fetched == 0 or most_fetched * config.kv_heads > most_tokens * (config.heads + config.kv_heads):
            return None
        strips = self._strips(1)
        compute = self._compute_seconds(config, strips, config.heads, 1, gathered=True)

        # No computation overlaps with these transfers.
        key_bytes = _GATHER_TRIPS * config.dtype.itemsize * config.kv_heads * (config.head_size + config.value_size)
        waiting = _busier_way(fetched / self._bandwidths(1)).max() * key_bytes
        fetched_runs = np.bincount(strips.blocks, strips.pieces - 1).max()
        waiting += _GATHER_TRIPS * machine.latency * (1 + fetched_runs / _RUNS_A_LATENCY)
        # A copy reads and writes. A rank's own keys are copied once, and fetched ones also into their message.
        copying = 2 * key_bytes * (most_tokens + 2 * most_fetched) / machine.memory_bytes
        return Estimate(
            ulysses_size=1,
            latent=False,
            seconds=float(compute + waiting + copying),
            sent_bytes=float(fetched.sum() * key_bytes / self.ranks),
            imbalance=self._imbalance(self.work.max()),
            gathered=True,
        )

    def fetched(self, size: int) -> np.ndarray:
        """`[blocks, blocks]`: how many keys each block of `size` ranks needs from each other one."""
        blocks = self.ranks // size
        from_rank = np.zeros((blocks, self.ranks))
        if blocks > 1 and len(self._key_spans.owners):
            block, start, stop = self._needed_keys(size)
            np.add.at(from_rank, block, (self._held_before(stop) - self._held_before(start)).T)
        from_block = from_rank.reshape(blocks, blocks, size).sum(2)
        np.fill_diagonal(from_block, 0)
        return from_block

    def _needed_keys(self, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The keys that each block's queries see, as disjoint runs: each run's block, start and stop."""
        spans = self._key_spans
        # Laid out block after block on one axis, all the blocks' spans are united in a single pass.
        stride = self.total + 1
        shift = spans.owners // size * stride
        order = np.argsort(spans.starts + shift, kind="stable")
        starts = (spans.starts + shift)[order]
        furthest_stops = np.maximum.accumulate((spans.stops + shift)[order])
        # A run begins with a span that starts after all earlier ones have stopped.
        first_spans = np.flatnonzero(np.r_[True, starts[1:] > furthest_stops[:-1]])
        last_spans = np.r_[first_spans[1:] - 1, -1]
        block, start = np.divmod(starts[first_spans], stride)
        return block, start, furthest_stops[last_spans] % stride

    def _held_before(self, tokens: np.ndarray) -> np.ndarray:
        """`[ranks, len(tokens)]`: how many tokens each rank holds before each of these."""
        run = np.searchsorted(self._run_starts, tokens, side="right") - 1
        counts = self._held_before_run[:, run]
        counts[self._run_owners[run], np.arange(len(tokens))] += tokens - self._run_starts[run]
        return counts

    def _bandwidths(self, size: int) -> np.ndarray:
        """`[blocks, blocks]`: bytes a second between two blocks, on the slowest link between their like members."""
        nodes = self.nodes.reshape(-1, size)
        is_remote = (nodes[:, None] != nodes[None]).any(-1)
        return np.where(is_remote, self.machine.remote_bytes, self.machine.local_bytes)

    def _ring_seconds(
        self, size: int, fetched: np.ndarray, key_bytes: int, output_bytes: float, compute: float
    ) -> float:
        """What the ring adds to `compute`. `output_bytes` is the size of a rank's output for all its block's tokens."""
        machine = self.machine
        blocks = len(fetched)
        peers = np.count_nonzero(fetched, axis=1)
        on_the_wire = _busier_way(fetched / self._bandwidths(size)) * key_bytes
        # Transfers overlap with the other steps, of which a block that fetches from few peers has few.
        overlapped = np.minimum(on_the_wire * machine.hidden, compute * peers / blocks)
        seconds = (on_the_wire - overlapped).max()
        seconds += _RING_TRIPS * machine.latency * peers.max()
        if peers.any():
            seconds += _ASSEMBLY_TRAFFIC * output_bytes / machine.memory_bytes
        return seconds

    def _ulysses_seconds(self, size: int, token_bytes: int, rounds: int, compute: float) -> float:
        """What the all-to-alls add to `compute`. `token_bytes` is what travels of one token to the busiest member."""
        if size == 1:
            return 0.0
        machine = self.machine
        nodes = self.nodes.reshape(-1, size)
        spans_nodes = (nodes != nodes[:, :1]).any()
        bandwidth = machine.remote_bytes if spans_nodes else machine.local_bytes
        on_the_wire = (size - 1) * self.tokens.max() * token_bytes / bandwidth
        # All but one of the rounds travel while another computes.
        overlapped = min(on_the_wire * machine.hidden, compute) * (1 - 1 / rounds)
        # Each value is read and written as it is packed, and again as it is put in order.
        copying = 4 * size * self.tokens.max() * token_bytes / machine.memory_bytes
        return on_the_wire - overlapped + (_ULYSSES_ALL_TO_ALLS * machine.latency + copying)

    def _compute_seconds(
        self, config: AttentionConfig, strips: _Strips, heads: int, rounds: int, *, gathered: bool = False
    ) -> float:
        """The busiest block's time in kernels and merges, for a rank that takes its `heads` in `rounds`."""
        rates = self.machine.rates
        channels = config.head_size + config.value_size
        flops = 7.0 * channels * heads * strips.areas  # two products forward and five backward
        query_bytes = heads * config.value_size * config.dtype.itemsize
        seconds_a_merge = _MERGE_TRAFFIC * query_bytes * strips.queries / self.machine.memory_bytes
        merges = 0 if gathered else strips.pieces - 1
        seconds = flops / rates.flops + merges * seconds_a_merge
        if rates.dense_flops:
            # Even with all its keys at hand, the dense op takes a rectangle and the causal square after it one by one.
            calls = np.minimum(strips.pieces, 2) if gathered else strips.pieces
            call_seconds = rounds * calls * rates.dense_call_seconds
            on_dense_op = flops / rates.dense_flops + call_seconds + (calls - 1) * seconds_a_merge
            seconds = np.where(strips.banded, seconds, np.minimum(seconds, on_dense_op))
        return np.bincount(strips.blocks, seconds).max()

    def _strips(self, size: int) -> _Strips:
        by_part = [self._strips_of_part(part, size) for part in self.mask.parts]
        return _Strips(*map(np.concatenate, zip(*by_part, strict=True)))

    def _strips_of_part(self, mask: Mask, size: int) -> _Strips:
        # Join neighbouring runs that belong to one block.
        run_blocks = self._run_owners // size
        changes_block = np.r_[True, run_blocks[1:] != run_blocks[:-1]]
        run_starts = self._run_starts[changes_block]
        run_blocks = run_blocks[changes_block]

        cuts = distinct(np.r_[run_starts, mask.table[:, Q_START], mask.table[:, Q_STOP], self.total])
        first_query, last_query = cuts[:-1], cuts[1:] - 1
        first_key_run = np.searchsorted(run_starts, mask.lo[first_query], side="right") - 1
        key_runs = np.searchsorted(run_starts, mask.hi[last_query]) - first_key_run
        return _Strips(
            blocks=run_blocks[np.searchsorted(run_starts, first_query, side="right") - 1],
            queries=np.diff(cuts),
            areas=np.diff(mask.work[cuts]),
            banded=mask.lo[first_query] != mask.lo[last_query],
            pieces=key_runs.clip(1, self.ranks // size),
        )

    def _imbalance(self, busiest_work: float) -> float:
        return float(busiest_work / self.work.mean()) if self.work.any() else 1.0


def _busier_way(amounts: np.ndarray) -> np.ndarray:
    """From what each block fetches from each other one: what it receives or what it sends, whichever is more."""
    return np.maximum(amounts.sum(1), amounts.sum(0))
