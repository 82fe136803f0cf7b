"""Predicts the bytes and the time of one attention layer, forward and backward, for each way to exchange."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spcore.attention.config import AttentionConfig
from spcore.attention.mask import Mask
from spcore.attention.schedule import key_spans
from spcore.attention.ulysses import deal_heads
from spcore.distributed.runs import Runs


@dataclass(frozen=True)
class Machine:
    """Round figures; only their ratios matter. `hidden` is the part of a transfer that computation can cover."""

    flops: float
    local_bytes: float
    remote_bytes: float
    latency: float
    hidden: float


HOST = Machine(flops=5e10, local_bytes=1e9, remote_bytes=3e8, latency=2e-4, hidden=0.5)
ACCELERATOR = Machine(flops=4e14, local_bytes=1.5e11, remote_bytes=2e10, latency=3e-5, hidden=0.8)


@dataclass(frozen=True)
class Estimate:
    """One layer under one exchange. `sent_bytes` is the mean over ranks, `imbalance` the busiest rank over the mean."""

    ulysses_size: int
    latent: bool
    seconds: float
    sent_bytes: float
    imbalance: float


class Costs:
    """What a mask and a layout imply, worked out once for all the exchanges."""

    def __init__(self, mask: Mask, owned: Sequence[Runs], hosts: Sequence[int], machine: Machine) -> None:
        self.ranks, self.total = len(owned), len(mask)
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
        compute = 7 * pair * work / machine.flops  # two products forward and five backward
        hosts = self.hosts.reshape(blocks, size)

        # Keys travel in both passes, and their gradients travel back.
        fetched = self.fetched(size)
        key_bytes = 3 * item * (np.array([latent_size]) if latent_size else kv_heads * pair)
        remote = (hosts[:, None] != hosts[None]).any(-1)
        rates = np.where(remote, machine.remote_bytes, machine.local_bytes)
        ring = (fetched / rates).sum(1).max() * key_bytes.max()
        ring -= min(ring * machine.hidden, compute * (1 - 1 / blocks))
        ring += 3 * machine.latency * np.count_nonzero(fetched, axis=1).max()
        if latent_size:
            compute += 8 * latent_size * config.kv_heads * pair * fetched.sum(1).max() / machine.flops

        # Q, K, V and the output travel once, and so do their gradients.
        token_bytes = 2 * item * pair * (heads + kv_heads)
        swapped = (size - 1) * self.tokens.max() * token_bytes.max()
        ulysses = swapped / (machine.remote_bytes if (hosts != hosts[:, :1]).any() else machine.local_bytes)
        rounds = max(map(len, dealt))
        ulysses -= min(ulysses * machine.hidden, compute) * (1 - 1 / rounds)
        ulysses += 4 * machine.latency * (size > 1)

        sent = fetched.sum() * key_bytes.sum() + self.total * token_bytes.sum() * (1 - 1 / size)
        mean_work = self.work.sum() * config.heads / self.ranks
        imbalance = float(work / mean_work) if mean_work else 1.0
        return Estimate(size, bool(latent_size), float(compute + ring + ulysses), float(sent / self.ranks), imbalance)
