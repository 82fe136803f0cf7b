"""Chooses which rank holds which tokens, so that both the token counts and the attention work are even.

The ranks are halved again and again. Each time, the tokens at hand are laid in a circle, and one half takes an arc
with its share of the tokens. Sliding the arc round the circle, its work averages the fair share, so somewhere it
equals it. One causal document comes out as zigzag, and at most two documents are cut in each halving.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from spcore.attention.mask import Mask
from spcore.distributed import runs
from spcore.distributed.runs import Runs

_TOLERANCE = 0.005  # of a share of work, in one halving
_SAMPLES = 128
_POLISHED_SHARE = 1024  # with fewer tokens a rank, scattering them would cost more than the imbalance
_POLISHED_EXCESS = 0.035
_MOST_EXCESS = 0.045  # over the mean, in work and in tokens


def balance(
    masks: Sequence[Mask], ranks: int, *, merge: int = 1, slack: float = 0.0, token_cost: float = 0.0
) -> list[Runs]:
    """Tokens for each rank, cut at multiples of `merge`.

    Token counts are even, bar the rare case in `_polish`, unless `slack` lets the busiest rank exceed the mean cost by
    that fraction to keep sequences whole. A token then costs its keys plus `token_cost`.
    """
    total = len(masks[0]) // merge
    shares = [stop - start for start, stop in runs.even_bounds(total, ranks)]
    if ranks == 1 or total < 2 * ranks:
        owned = [runs.union([bounds]) for bounds in runs.even_bounds(total, ranks)]
    else:
        work = sum((mask.work for mask in masks[1:]), masks[0].work)[::merge]
        edges = _edges(masks, merge)
        whole = _deal_whole(edges, work, ranks, slack, token_cost * merge * len(masks)) if slack else None
        # A sequence that has to be cut may still be cut between its windows.
        windows = [_edges([mask], merge) for mask in masks] if slack and len(masks) > 1 and not whole else []
        owned = whole or _halve(((0, total),), shares, work, (*windows, edges), slack / 4)
        if not slack and min(shares) >= _POLISHED_SHARE:
            owned = _polish(owned, work)
    return [tuple((start * merge, stop * merge) for start, stop in mine) for mine in owned]


def _edges(masks: Sequence[Mask], merge: int) -> np.ndarray:
    """The places, both ends included, that no query looks across."""
    table = np.concatenate([mask.table for mask in masks])
    starts, stops = np.minimum(table[:, 0], table[:, 2]) // merge, -(-np.maximum(table[:, 1], table[:, 3]) // merge)
    order = np.argsort(starts, kind="stable")
    starts, reach = starts[order], np.maximum.accumulate(stops[order])
    return runs.distinct(np.r_[0, starts[1:][starts[1:] >= reach[:-1]], len(masks[0]) // merge])


def _deal_whole(edges: np.ndarray, work: np.ndarray, ranks: int, slack: float, token_cost: float) -> list[Runs] | None:
    """Deal out whole sequences, dearest first; None if that is too uneven."""
    costs = np.diff(work[edges]) + token_cost * np.diff(edges)
    loads = [(0.0, rank) for rank in range(ranks)]
    owned: list[list[tuple[int, int]]] = [[] for _ in range(ranks)]
    bounds = list(pairwise(edges.tolist()))
    for index in np.argsort(-costs, kind="stable").tolist():
        load, rank = loads[0]
        owned[rank].append(bounds[index])
        heapq.heapreplace(loads, (load + costs[index], rank))
    fair = max(loads)[0] <= (1 + slack) * costs.sum() / ranks and all(owned)
    return [runs.union(mine) for mine in owned] if fair else None


def _halve(tokens: Runs, shares: list[int], work: np.ndarray, edges: Sequence[np.ndarray], slack: float) -> list[Runs]:
    """`edges` are sets of good places to cut, the best last."""
    if len(shares) == 1:
        return [tokens]
    middle = len(shares) // 2
    circle = _Circle(tokens, work)
    size = round(circle.size * sum(shares[:middle]) / sum(shares))
    start = _find_arc(circle, size, circle.work * middle / len(shares), edges[-1])
    stop = start + size
    for places in edges if slack else ():
        start, stop = (circle.snap(place, places, int(slack * size)) for place in (start, stop))
    return [
        *_halve(circle.arc(start, stop), shares[:middle], work, edges, slack),
        *_halve(circle.arc(stop, start + circle.size), shares[middle:], work, edges, slack),
    ]


def _find_arc(circle: _Circle, size: int, target: float, edges: np.ndarray) -> int:
    """Where an arc of `size` tokens starts if it holds `target` work, preferring one that cuts few, short sequences."""
    ends = np.array([0, size])

    def excess(starts: np.ndarray) -> np.ndarray:
        before, after = circle.work_before(np.add.outer(ends, starts))
        return after - before - target

    starts = runs.distinct(np.concatenate([np.arange(_SAMPLES + 1) * circle.size // _SAMPLES, circle.offsets]))
    errors = excess(starts)
    if abs(errors[0]) <= _TOLERANCE * target:
        return 0
    crossings = np.flatnonzero(errors[:-1] * errors[1:] <= 0)
    if not len(crossings):
        if circle.size > _SAMPLES:  # the samples stepped over a narrow peak
            starts = np.arange(circle.size)
            errors = excess(starts)
        return int(starts[np.abs(errors).argmin()] % circle.size)
    low, high, sign = starts[crossings], starts[crossings + 1], np.sign(errors[crossings])
    each, misses = np.arange(len(low)), (errors[crossings], errors[crossings + 1])
    while (high - low).max() > 1:
        grid = low[:, None] + (high - low)[:, None] * np.arange(33) // 32
        errors = excess(grid)
        after = np.maximum((errors * sign[:, None] <= 0).argmax(1), 1)
        low, high, misses = grid[each, after - 1], grid[each, after], (errors[each, after - 1], errors[each, after])
    found = np.where(np.abs(misses[0]) <= np.abs(misses[1]), low, high)
    damage = circle.depth(np.add.outer(ends, found), edges).sum(0)
    return int(found[damage.argmin()] % circle.size)


def _polish(owned: list[Runs], work: np.ndarray) -> list[Runs]:
    """Swap the busiest rank's dearest token for the cheaper one that evens the work best, while that is needed.

    Arcs are too coarse only where one token is a few percent of a rank's work: a long document among tiny ones.
    """
    loads = np.array([sum(work[stop] - work[start] for start, stop in mine) for mine in owned])
    limit = (1 + _POLISHED_EXCESS) * loads.mean()
    if loads.max() <= limit:
        return owned
    costs, owners = np.diff(work), np.empty(len(work) - 1, dtype=np.int64)
    for rank, mine in enumerate(owned):
        owners[runs.numbers(mine)] = rank
    for _ in owned:
        busy = loads.argmax()
        dearest = np.where(owners == busy, costs, -1).argmax()
        moved = costs[dearest] - costs
        worst = np.maximum(loads[busy] - moved, loads[owners] + moved)
        cheaper = worst.argmin()
        if loads[busy] <= limit or worst[cheaper] >= loads[busy]:
            break
        loads[[busy, owners[cheaper]]] += -moved[cheaper], moved[cheaper]
        owners[[dearest, cheaper]] = owners[cheaper], busy
    # If the dear tokens are all alike, no swap helps. Then cheap ones leave, at the price of even token counts.
    order = np.argsort(loads, kind="stable")
    for busy, idle in zip(order[::-1][: len(owned) // 2], order, strict=False):
        excess = loads[busy] - (1 + _MOST_EXCESS) * loads.mean()
        if excess > 0:
            tokens = np.flatnonzero(owners == busy)
            cheapest = tokens[np.argsort(costs[tokens], kind="stable")[: int(_MOST_EXCESS * len(tokens))]]
            owners[cheapest[: np.searchsorted(costs[cheapest].cumsum(), excess) + 1]] = idle
    return [runs.from_numbers(np.flatnonzero(owners == rank)) for rank in range(len(owned))]


class _Circle:
    """Runs of tokens, joined end to end. A place counts tokens from the first, and wraps round."""

    def __init__(self, tokens: Runs, work: np.ndarray) -> None:
        self.tokens, self._cumulative = tokens, work
        self.starts, stops = np.array(tokens).T
        sizes, works = stops - self.starts, work[stops] - work[self.starts]
        self.offsets, self.size = sizes.cumsum() - sizes, int(sizes.sum())
        self._shifts = self.starts - self.offsets
        self._base, self.work = works.cumsum() - works - work[self.starts], int(works.sum())

    def _locate(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places = places % self.size
        run = self.offsets[1:].searchsorted(places, side="right")
        return run, places + self._shifts[run]

    def work_before(self, places: np.ndarray) -> np.ndarray:
        run, token = self._locate(places)
        return places // self.size * self.work + self._base[run] + self._cumulative[token]

    def depth(self, places: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """How far into its sequence a new cut would fall: about the keys that it makes travel."""
        run, token = self._locate(places)
        return np.where(token == self.starts[run], 0, token - edges[np.searchsorted(edges, token, side="right") - 1])

    def snap(self, place: int, edges: np.ndarray, reach: int) -> int:
        """Move a cut to the nearest sequence edge within `reach`."""
        run, token = self._locate(np.array(place))
        start, stop = self.tokens[int(run)]
        moves = edges[(edges >= max(start, token - reach)) & (edges <= min(stop, token + reach))] - token
        return place + int(moves[np.abs(moves).argmin()]) if len(moves) else place

    def arc(self, start: int, stop: int) -> Runs:
        parts = []
        for (first, last), offset in zip(self.tokens, self.offsets.tolist(), strict=True):
            for lap in (offset, offset + self.size, offset + 2 * self.size):
                parts.append((max(first, first + start - lap), min(last, first + stop - lap)))
        return runs.union(part for part in parts if part[0] < part[1])
