"""Predicts the bytes and the time of one attention layer, forward and backward, for each way to exchange."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spcore.attention.config import AttentionConfig
from spcore.attention.exchange.schedule import key_spans
from spcore.attention.exchange.ulysses import deal_heads
from spcore.attention.kernels.rates import Rates
from spcore.attention.mask import Mask
from spcore.distributed.runs import Runs, distinct


@dataclass(frozen=True)
class Machine:
    """Round figures; only their ratios matter.

    rates: those of a kernel that states none. memory_bytes: of the copies around a kernel, a second.
    latency: of a batch of transfers. hidden: the part of a transfer that computation can cover.
    """

    rates: Rates
    memory_bytes: float
    local_bytes: float
    remote_bytes: float
    latency: float
    hidden: float


HOST = Machine(Rates(5e10), memory_bytes=math.inf, local_bytes=1e9, remote_bytes=3e8, latency=2e-4, hidden=0.5)
ACCELERATOR = Machine(Rates(4e14), memory_bytes=2.5e12, local_bytes=1.5e11, remote_bytes=2e10, latency=3e-5, hidden=0.8)
# How often a query's values pass through memory, forward and backward, for each further piece that it is merged from.
_MERGE_TRAFFIC = 14
_ASSEMBLY_TRAFFIC = 18  # and for putting the results of several steps together, in float32
_RUNS_A_LATENCY = 8  # unpacking so many runs of keys takes as long as starting a batch of transfers


@dataclass(frozen=True)
class Estimate:
    """One layer under one exchange. `sent_bytes` is the mean over ranks, `imbalance` the busiest rank over the mean."""

    ulysses_size: int
    latent: bool
    seconds: float
    sent_bytes: float
    imbalance: float
    gathered: bool = False


class _Strips(NamedTuple):
    """The mask's tiles, cut where their block of ranks changes. `pieces` counts the blocks that hold their keys."""

    blocks: np.ndarray
    queries: np.ndarray
    areas: np.ndarray
    banded: np.ndarray
    pieces: np.ndarray


def _busier_way(amounts: np.ndarray) -> np.ndarray:
    """From what each block fetches from each other one: what it receives or what it sends, whichever is more."""
    return np.maximum(amounts.sum(1), amounts.sum(0))


class Costs:
    """What a mask and a layout imply, worked out once for all the exchanges."""

    def __init__(self, mask: Mask, owned: Sequence[Runs], hosts: Sequence[int], machine: Machine) -> None:
        self.ranks, self.total = len(owned), len(mask)
        self.mask = mask
        self.hosts, self.machine = np.asarray(hosts), machine
        flat = sorted((start, stop, rank) for rank, mine in enumerate(owned) for start, stop in mine)
        self._starts, stops, self._owners = np.array(flat, dtype=np.int64).reshape(-1, 3).T
        self.tokens = np.bincount(self._owners, stops - self._starts, self.ranks)
        self.work = np.bincount(self._owners, mask.work[stops] - mask.work[self._starts], self.ranks)
        # held[rank, run] is how many of a rank's tokens come before that run.
        held = np.zeros((self.ranks, len(flat) + 1), dtype=np.int64)
        held[self._owners, np.arange(len(flat)) + 1] = stops - self._starts
        self._held = held.cumsum(1)
        self._spans = key_spans(mask, owned)

    def fetched(self, size: int) -> np.ndarray:
        """`[blocks, blocks]`: how many keys each block of `size` ranks needs from each other one."""
        blocks = self.ranks // size
        needs = np.zeros((blocks, self.ranks))
        ranks, first, last = self._spans
        if blocks > 1 and len(ranks):
            # Laid out block after block on one axis, all the blocks' spans are united in a single pass.
            shift = ranks // size * (self.total + 1)
            order = np.argsort(first + shift, kind="stable")
            first, reach = (first + shift)[order], np.maximum.accumulate((last + shift)[order])
            opens = np.flatnonzero(np.r_[True, first[1:] > reach[:-1]])
            block, start = np.divmod(first[opens], self.total + 1)
            stop = reach[np.r_[opens[1:] - 1, -1]] % (self.total + 1)
            np.add.at(needs, block, (self._before(stop) - self._before(start)).T)
        result = needs.reshape(blocks, blocks, size).sum(2)
        np.fill_diagonal(result, 0)
        return result

    def _before(self, places: np.ndarray) -> np.ndarray:
        run = np.searchsorted(self._starts, places, side="right") - 1
        counts = self._held[:, run]
        counts[self._owners[run], np.arange(len(places))] += places - self._starts[run]
        return counts

    def estimate(self, config: AttentionConfig, size: int, chunks: int, latent_size: int = 0) -> Estimate:
        """With `latent_size`, that many values travel for each key, and the receiver expands them."""
        machine, blocks, item = self.machine, self.ranks // size, config.dtype.itemsize
        pair = config.head_size + config.value_size
        dealt = deal_heads(config.heads, config.kv_heads, size, chunks, share=blocks == 1)
        heads = np.array([sum(chunk.query.stop - chunk.query.start for chunk in mine) for mine in dealt])
        kv_heads = np.array([sum(chunk.fetched.stop - chunk.fetched.start for chunk in mine) for mine in dealt])
        work = self.work.reshape(blocks, size).sum(1).max() * heads.max()
        rounds = max(map(len, dealt))
        compute = self._computing(config, self._strips(size), int(heads.max()), rounds)
        hosts = self.hosts.reshape(blocks, size)

        # Keys travel in both passes, and their gradients travel back.
        fetched = self.fetched(size)
        key_bytes = 3 * item * (np.array([latent_size]) if latent_size else kv_heads * pair)
        remote = (hosts[:, None] != hosts[None]).any(-1)
        rates = np.where(remote, machine.remote_bytes, machine.local_bytes)
        # Transfers hide behind the other steps, of which a block that fetches from few peers has few.
        peers = np.count_nonzero(fetched, axis=1)
        wire = _busier_way(fetched / rates) * key_bytes.max()
        ring = (wire - np.minimum(wire * machine.hidden, compute * peers / blocks)).max()
        ring += 3 * machine.latency * peers.max()
        if peers.any():
            query_bytes = size * self.tokens.max() * heads.max() * config.value_size * item
            ring += _ASSEMBLY_TRAFFIC * query_bytes / machine.memory_bytes
        if latent_size:
            compute += 8 * latent_size * config.kv_heads * pair * fetched.sum(1).max() / machine.rates.flops

        # Q, K, V and the output travel once, and so do their gradients.
        token_bytes = 2 * item * pair * (heads + kv_heads)
        swapped = (size - 1) * self.tokens.max() * token_bytes.max()
        ulysses = swapped / (machine.remote_bytes if (hosts != hosts[:, :1]).any() else machine.local_bytes)
        ulysses -= min(ulysses * machine.hidden, compute) * (1 - 1 / rounds)
        if size > 1:  # each value is read and written as it is packed, and again as it is put in order
            ulysses += 4 * machine.latency + 4 * size * self.tokens.max() * token_bytes.max() / machine.memory_bytes

        sent = fetched.sum() * key_bytes.sum() + self.total * token_bytes.sum() * (1 - 1 / size)
        seconds, imbalance = float(compute + ring + ulysses), self._imbalance(work / config.heads)
        return Estimate(size, bool(latent_size), seconds, float(sent / self.ranks), imbalance)

    def estimate_gathered(self, config: AttentionConfig) -> Estimate | None:
        """The ring in one step. None if a rank would keep more than its own queries, keys, values and output."""
        machine, fetched = self.machine, self.fetched(1)
        if not 0 < fetched.sum(1).max() * config.kv_heads <= self.tokens.max() * (config.heads + config.kv_heads):
            return None
        strips = self._strips(1)
        compute = self._computing(config, strips, config.heads, 1, gathered=True)
        # Keys travel once, and their gradients travel back. Nothing hides either.
        key_bytes = 2 * config.dtype.itemsize * config.kv_heads * (config.head_size + config.value_size)
        rates = np.where(self.hosts[:, None] != self.hosts[None], machine.remote_bytes, machine.local_bytes)
        waiting = _busier_way(fetched / rates).max() * key_bytes
        fetched_runs = np.bincount(strips.blocks, strips.pieces - 1).max()
        waiting += 2 * machine.latency * (1 + fetched_runs / _RUNS_A_LATENCY)
        copying = 2 * key_bytes * (self.tokens.max() + 2 * fetched.sum(1).max()) / machine.memory_bytes
        sent = float(fetched.sum() * key_bytes / self.ranks)
        return Estimate(1, False, float(compute + waiting + copying), sent, self._imbalance(self.work.max()), True)

    def _imbalance(self, busiest: float) -> float:
        return float(busiest / self.work.mean()) if self.work.any() else 1.0

    def _strips(self, size: int) -> _Strips:
        mask, owners = self.mask, self._owners // size
        opens = np.r_[True, owners[1:] != owners[:-1]]
        starts, owners = self._starts[opens], owners[opens]
        cuts = distinct(np.r_[starts, mask.table[:, 0], mask.table[:, 1], self.total])
        first, last = cuts[:-1], cuts[1:] - 1
        spanned = np.searchsorted(starts, mask.hi[last]) - np.searchsorted(starts, mask.lo[first], side="right") + 1
        return _Strips(
            blocks=owners[np.searchsorted(starts, first, side="right") - 1],
            queries=np.diff(cuts),
            areas=np.diff(mask.work[cuts]),
            banded=mask.lo[first] != mask.lo[last],
            pieces=spanned.clip(1, self.ranks // size),
        )

    def _computing(
        self, config: AttentionConfig, strips: _Strips, heads: int, rounds: int, *, gathered: bool = False
    ) -> float:
        """The busiest block's time in kernels and merges, for a rank that takes its `heads` in `rounds`."""
        rates, pair = self.machine.rates, config.head_size + config.value_size
        flops = 7.0 * pair * heads * strips.areas  # two products forward and five backward
        query_bytes = heads * config.value_size * config.dtype.itemsize
        merge = _MERGE_TRAFFIC * query_bytes * strips.queries / self.machine.memory_bytes
        seconds = flops / rates.flops + (0 if gathered else strips.pieces - 1) * merge
        if rates.dense_flops:
            # Even with all its keys at hand, that op takes a rectangle and the causal square after it one by one.
            calls = np.minimum(strips.pieces, 2) if gathered else strips.pieces
            dense = flops / rates.dense_flops + rounds * calls * rates.dense_call_seconds + (calls - 1) * merge
            seconds = np.where(strips.banded, seconds, np.minimum(seconds, dense))
        return np.bincount(strips.blocks, seconds).max()
