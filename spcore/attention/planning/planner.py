"""Chooses the layout for each batch, and the exchange for each kind of layer.

A plan depends only on what every rank knows (the masks, the head counts, which ranks share a host, the kernel's
rates), so all ranks reach the same one without talking.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from spcore.attention.config import AttentionConfig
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
T = TypeVar("T")


def ulysses_sizes(strategy: str, ulysses_size: int | None, ranks: int) -> tuple[int, ...]:
    """The block sizes that the options leave open."""
    if strategy not in STRATEGIES:
        raise SpcoreError(f"Unknown strategy {strategy!r}. Choose from {', '.join(STRATEGIES)}.")
    divisors = tuple(size for size in range(1, ranks + 1) if ranks % size == 0)
    allowed = {"ulysses": (ranks,), "ring": (1,)}.get(strategy, divisors)
    if ulysses_size is None:
        return (divisors[1:-1] or divisors) if strategy == "hybrid" else allowed
    if type(ulysses_size) is not int or ulysses_size not in allowed:
        raise SpcoreError(
            f"ulysses_size={ulysses_size!r} is impossible with strategy={strategy!r} on {ranks} ranks. "
            f"It must divide the number of ranks: choose from {list(allowed)}, or leave it out."
        )
    return (ulysses_size,)


@dataclass(frozen=True)
class Plan:
    """How one kind of layer runs on this rank. A pure ring has no `exchange`, and may `gather` its keys first."""

    estimate: cost.Estimate
    peers: range
    schedule: Schedule
    exchange: Exchange | None = None
    gather: Gather | None = None

    @property
    def strategy(self) -> str:
        return "ring" if self.exchange is None else "ulysses" if len(self.peers) == 1 else "hybrid"


class Planner:
    def __init__(self, group: Group, strategy: str = "auto", ulysses_size: int | None = None) -> None:
        self.group, self.strategy = group, strategy
        self.sizes = ulysses_sizes(strategy, ulysses_size, group.size)
        self._cache: OrderedDict[Hashable, Any] = OrderedDict()

    def __deepcopy__(self, memo: dict[int, Any]) -> Planner:
        return self

    def layout(self, masks: Sequence[Mask], *, merge: int = 1, slack: float = 0.0, token_cost: float = 0.0) -> Layout:
        """One layout for all the kinds of layer in a tower. See `balance` for the options."""

        def make() -> Layout:
            if self.sizes != (self.group.size,):
                return Layout(
                    self.group, balance(masks, self.group.size, merge=merge, slack=slack, token_cost=token_cost)
                )
            bounds = runs.even_bounds(len(masks[0]) // merge, self.group.size)  # Ulysses balances by heads
            return Layout(self.group, [runs.union([(start * merge, stop * merge)]) for start, stop in bounds])

        return self._cached((tuple(mask.key for mask in masks), merge, slack, token_cost), make)

    def plan(
        self,
        layout: Layout,
        mask: Mask,
        config: AttentionConfig,
        *,
        on_host: bool,
        latent_size: int = 0,
        rates: Rates | None = None,
    ) -> Plan:
        """The cheapest exchange that the options allow.

        `latent_size` offers a narrower form of the keys. `rates` are the kernel's, and must be the same on all ranks.
        """

        def make() -> Plan:
            machine = cost.HOST if on_host else cost.ACCELERATOR
            costs = cost.Costs(mask, layout.runs, self.group.nodes, replace(machine, rates=rates or machine.rates))
            queries = max(layout.counts) * config.heads
            chunks = min(queries * config.head_size * config.dtype.itemsize // _CHUNK_BYTES, _MAX_CHUNKS)
            chunks = max(chunks if on_host else min(chunks, queries // _CHUNK_QUERIES), 1)
            estimates = [costs.estimate(config, size, chunks) for size in self.sizes]
            if latent_size and 1 in self.sizes:
                estimates.append(costs.estimate(config, 1, chunks, latent_size))
            if not on_host and 1 in self.sizes and (gathered := costs.estimate_gathered(config)) is not None:
                estimates.append(gathered)
            best = min(estimates, key=lambda estimate: estimate.seconds)
            size, rank = best.ulysses_size, self.group.rank
            if best.gathered:
                gather = Gather(self.group, mask, layout.runs)
                return Plan(best, range(layout.size), gather.schedule, gather=gather)
            blocks = [
                runs.union(run for mine in layout.runs[first : first + size] for run in mine)
                for first in range(0, layout.size, size)
            ]
            return Plan(
                best,
                range(rank % size, layout.size, size),
                make_schedule(mask, blocks, blocks, rank // size),
                Exchange(Block(self.group, layout.runs, size), config.heads, config.kv_heads, chunks)
                if size > 1
                else None,
            )

        return self._cached((layout, mask.key, config, on_host, latent_size, rates), make)

    def _cached(self, key: Hashable, make: Callable[[], T]) -> T:
        value = self._cache.pop(key, None) or make()
        self._cache[key] = value
        if len(self._cache) > _CACHED_PLANS:
            self._cache.popitem(last=False)
        return value
