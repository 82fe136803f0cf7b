"""Chooses the layout for each batch, and the exchange for each kind of layer.

A plan depends only on what every rank knows (the masks, the head counts, which ranks share a node, the kernel's
rates), so all ranks reach the same one without communicating.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeVar

from spcore.attention.config import AttentionConfig
from spcore.attention.exchange.crossing import Crossing
from spcore.attention.exchange.gather import Gather
from spcore.attention.exchange.schedule import Schedule, make_schedule
from spcore.attention.exchange.ulysses import Block, Exchange
from spcore.attention.kernels.rates import Rates
from spcore.attention.mask import Mask
from spcore.attention.planning import cost
from spcore.attention.planning.balance import balance
from spcore.distributed import runs
from spcore.distributed.group import Group
from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError

STRATEGIES = ("auto", "ulysses", "ring", "hybrid")
_CACHED_PLANS = 16
_MAX_CHUNKS = 4
_CHUNK_BYTES = 1 << 18  # below this, cutting a transfer into chunks costs more than it hides
_CHUNK_QUERIES = 1 << 17  # counted over all heads; with fewer, a kernel leaves part of an accelerator idle
Cached = TypeVar("Cached")


def ulysses_sizes(strategy: str, ulysses_size: int | None, ranks: int) -> tuple[int, ...]:
    """The sizes of a Ulysses block that the options leave open: 1 is the ring, and `ranks` is pure Ulysses."""
    if strategy not in STRATEGIES:
        raise SpcoreError(f"Unknown strategy {strategy!r}. Choose from {', '.join(STRATEGIES)}.")
    allowed: tuple[int, ...]
    if strategy == "ulysses":
        allowed = (ranks,)
    elif strategy == "ring":
        allowed = (1,)
    else:
        allowed = tuple(size for size in range(1, ranks + 1) if ranks % size == 0)

    if ulysses_size is not None:
        if type(ulysses_size) is not int or ulysses_size not in allowed:
            raise SpcoreError(
                f"ulysses_size={ulysses_size!r} is impossible with strategy={strategy!r} on {ranks} ranks. "
                f"It must divide the number of ranks: choose from {list(allowed)}, or leave it out."
            )
        return (ulysses_size,)
    if strategy == "hybrid" and len(allowed) > 2:  # a prime number of ranks has no true hybrid
        return allowed[1:-1]
    return allowed


@dataclass(frozen=True)
class Plan:
    """How one kind of layer runs on this rank.

    Attributes:
        estimate: the exchange that was chosen, and what it is predicted to cost.
        peers: the ranks of this rank's ring, one in each Ulysses block.
        schedule: this rank's steps in that ring.
        exchange: the all-to-all inside a block. None in a pure ring.
        gather: for a pure ring that fetches all its keys before its only step.
    """

    estimate: cost.Estimate
    peers: range
    schedule: Schedule
    exchange: Exchange | None = None
    gather: Gather | None = None

    @property
    def strategy(self) -> str:
        if self.exchange is None:
            return "ring"
        return "ulysses" if len(self.peers) == 1 else "hybrid"


class Planner:
    """Makes layouts and plans, and keeps the latest for later layers and steps."""

    def __init__(self, group: Group, strategy: str = "auto", ulysses_size: int | None = None) -> None:
        self.group = group
        self.strategy = strategy
        self.sizes = ulysses_sizes(strategy, ulysses_size, group.size)
        self._cache: OrderedDict[Hashable, Any] = OrderedDict()

    def __deepcopy__(self, memo: dict[int, object]) -> Planner:
        return self

    def layout(self, masks: Sequence[Mask], *, merge: int = 1, slack: float = 0.0, token_cost: float = 0.0) -> Layout:
        """One layout for all the kinds of layer in a tower. See `balance` for the options."""
        key = (tuple(mask.key for mask in masks), merge, slack, token_cost)
        return self._cached(key, lambda: self._make_layout(masks, merge, slack, token_cost))

    def plan(
        self,
        layout: Layout,
        mask: Mask,
        config: AttentionConfig,
        *,
        on_cpu: bool,
        latent_size: int = 0,
        rates: Rates | None = None,
    ) -> Plan:
        """The cheapest exchange that the options allow.

        Args:
            layout: which rank holds which tokens.
            mask: the layer's.
            config: the kind of layer.
            on_cpu: whether to assume CPUs, and not accelerators.
            latent_size: if not 0, the keys and values may travel as a latent of so many values a token.
            rates: the kernel's. They must be the same on all ranks.
        """
        key = (layout, mask.key, config, on_cpu, latent_size, rates)
        return self._cached(key, lambda: self._make_plan(layout, mask, config, on_cpu, latent_size, rates))

    def crossing(self, mask: Mask, queries: Layout, keys: Layout, config: AttentionConfig) -> Crossing:
        """The exchange for queries and keys that have a layout each, as in cross-attention."""
        key = (queries.runs, keys.runs, mask.key, config.heads // config.kv_heads)
        return self._cached(key, lambda: Crossing.plan(mask, queries, keys, config))

    def _make_layout(self, masks: Sequence[Mask], merge: int, slack: float, token_cost: float) -> Layout:
        ranks = self.group.size
        if self.sizes == (ranks,):  # pure Ulysses balances the work by heads, whoever holds the tokens
            bounds = runs.even_bounds(len(masks[0]) // merge, ranks)
            return Layout(self.group, [runs.span(start * merge, stop * merge) for start, stop in bounds])
        return Layout(self.group, balance(masks, ranks, merge=merge, slack=slack, token_cost=token_cost))

    def _make_plan(
        self, layout: Layout, mask: Mask, config: AttentionConfig, on_cpu: bool, latent_size: int, rates: Rates | None
    ) -> Plan:
        machine = cost.CPU if on_cpu else cost.ACCELERATOR
        if rates is not None:
            machine = replace(machine, rates=rates)
        costs = cost.Costs(mask, layout.runs, self.group.nodes, machine)
        chunks = _head_chunks(layout, config, on_cpu)

        estimates = [costs.estimate(config, size, chunks) for size in self.sizes]
        may_use_ring = 1 in self.sizes
        if may_use_ring and latent_size:
            estimates.append(costs.estimate(config, 1, chunks, latent_size))
        if may_use_ring and not on_cpu:
            gathered = costs.estimate_gathered(config)
            if gathered is not None:
                estimates.append(gathered)
        best = min(estimates, key=lambda estimate: estimate.seconds)

        if best.gathered:
            gather = Gather(self.group, mask, layout.runs)
            return Plan(best, range(layout.size), gather.schedule, gather=gather)
        return self._ring_of_blocks(best, layout, mask, config, chunks)

    def _ring_of_blocks(
        self, estimate: cost.Estimate, layout: Layout, mask: Mask, config: AttentionConfig, chunks: int
    ) -> Plan:
        """Ulysses inside each block of consecutive ranks, and a ring between the same members of all blocks."""
        block_size = estimate.ulysses_size
        block, member = divmod(self.group.rank, block_size)
        block_tokens = []
        for first_rank in range(0, layout.size, block_size):
            block_tokens.append(runs.union(chain(*layout.runs[first_rank : first_rank + block_size])))
        peers = range(member, layout.size, block_size)
        schedule = make_schedule(mask, block_tokens, block_tokens, block)
        if block_size == 1:
            return Plan(estimate, peers, schedule)
        exchange = Exchange(Block(self.group, layout.runs, block_size), config.heads, config.kv_heads, chunks)
        return Plan(estimate, peers, schedule, exchange)

    def _cached(self, key: Hashable, make: Callable[[], Cached]) -> Cached:
        value = self._cache.pop(key, None)
        if value is None:
            value = make()
        self._cache[key] = value  # now the most recent
        if len(self._cache) > _CACHED_PLANS:
            self._cache.popitem(last=False)
        return value


def _head_chunks(layout: Layout, config: AttentionConfig, on_cpu: bool) -> int:
    """Into how many chunks Ulysses cuts a rank's heads, so that one can travel while another computes."""
    queries = max(layout.counts) * config.heads
    query_bytes = queries * config.head_size * config.dtype.itemsize
    chunks = min(query_bytes // _CHUNK_BYTES, _MAX_CHUNKS)
    if not on_cpu:
        chunks = min(chunks, queries // _CHUNK_QUERIES)
    return max(chunks, 1)
