"""Chooses which rank holds which tokens, so that both the token counts and the attention work are even.

The ranks are halved again and again. Each time, the tokens at hand are laid in a circle, and one half takes an arc
with its share of the tokens. Sliding the arc round the circle, its work averages the fair share, so somewhere it
equals it. One causal document comes out as zigzag, and at most two documents are cut in each halving.

Throughout, `work` is cumulative, as in `Mask.work`: the tokens `a .. b` have the work `work[b] - work[a]`.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from spcore.attention.mask import K_START, K_STOP, Q_START, Q_STOP, Mask
from spcore.distributed import runs
from spcore.distributed.runs import Runs

_TOLERANCE = 0.005  # of a share of work, in one halving
_SAMPLES = 128  # starts of an arc that are tried at first
_SUBDIVISIONS = 32  # of an interval of starts, in each round of the search that follows
_POLISHED_SHARE = 1024  # with fewer tokens a rank, scattering them would cost more than the imbalance
_POLISHED_EXCESS = 0.035  # over the mean work, from which single tokens are swapped
_MOST_EXCESS = 0.045  # over the mean, in work and in tokens


def balance(
    masks: Sequence[Mask], ranks: int, *, merge: int = 1, slack: float = 0.0, token_cost: float = 0.0
) -> list[Runs]:
    """The tokens of each rank. Without `slack`, their counts are even, bar the rare case in `_move_cheap_tokens`.

    Args:
        masks: one for each kind of layer. Their work adds up.
        ranks: the size of the group.
        merge: cut only at multiples of this.
        slack: the fraction by which the busiest rank may exceed the mean cost, to keep sequences whole.
        token_cost: with `slack`, what a token costs besides the keys that it sees, counted in keys.
    """
    # Below, a "token" is `merge` consecutive ones.
    total = len(masks[0]) // merge
    if ranks == 1 or total < 2 * ranks:
        owned = runs.even_parts(total, ranks)
    else:
        work = masks[0].work
        for mask in masks[1:]:
            work = work + mask.work
        work = work[::merge]
        if slack:
            owned = _balance_with_slack(masks, work, ranks, merge, slack, token_cost * merge * len(masks))
        else:
            shares = _token_shares(total, ranks)
            owned = _halve(runs.span(0, total), shares, work, [_edges(masks, merge)], slack=0.0)
            if min(shares) >= _POLISHED_SHARE:
                owned = _polish(owned, work)
    return [tuple((start * merge, stop * merge) for start, stop in tokens) for tokens in owned]


def _token_shares(total: int, ranks: int) -> list[int]:
    return [stop - start for start, stop in runs.even_bounds(total, ranks)]


def _balance_with_slack(
    masks: Sequence[Mask], work: np.ndarray, ranks: int, merge: int, slack: float, token_cost: float
) -> list[Runs]:
    """Keep all sequences whole if that is even enough. Otherwise halve, and move each cut to an edge near it."""
    edges = _edges(masks, merge)
    whole = _assign_whole_sequences(edges, work, ranks, slack, token_cost)
    if whole is not None:
        return whole
    # A sequence that has to be cut may still be cut between the windows of one of the masks.
    window_edges = [_edges([mask], merge) for mask in masks] if len(masks) > 1 else []
    total = len(masks[0]) // merge
    return _halve(runs.span(0, total), _token_shares(total, ranks), work, [*window_edges, edges], slack / 4)


def _edges(masks: Sequence[Mask], merge: int) -> np.ndarray:
    """The places, both ends included, that no query looks across: the bounds of independent sequences."""
    table = np.concatenate([mask.table for mask in masks])
    # The tokens that each tile touches, as queries or keys, rounded outwards.
    starts = np.minimum(table[:, Q_START], table[:, K_START]) // merge
    stops = (np.maximum(table[:, Q_STOP], table[:, K_STOP]) + merge - 1) // merge
    order = np.argsort(starts, kind="stable")
    starts = starts[order]
    furthest_stops = np.maximum.accumulate(stops[order])
    is_edge = starts[1:] >= furthest_stops[:-1]
    return runs.distinct(np.r_[0, starts[1:][is_edge], len(masks[0]) // merge])


def _assign_whole_sequences(
    edges: np.ndarray, work: np.ndarray, ranks: int, slack: float, token_cost: float
) -> list[Runs] | None:
    """Give each sequence, the dearest first, to the least loaded rank. None if that comes out too uneven."""
    sequences = list(pairwise(edges.tolist()))
    costs = np.diff(work[edges]) + token_cost * np.diff(edges)
    loads = [(0.0, rank) for rank in range(ranks)]  # a heap
    owned: list[list[tuple[int, int]]] = [[] for _ in range(ranks)]
    for sequence in np.argsort(-costs, kind="stable").tolist():
        load, rank = loads[0]
        owned[rank].append(sequences[sequence])
        heapq.heapreplace(loads, (load + costs[sequence], rank))
    highest_load, _ = max(loads)
    if highest_load > (1 + slack) * costs.sum() / ranks or not all(owned):
        return None
    return [runs.union(tokens) for tokens in owned]


def _halve(tokens: Runs, shares: list[int], work: np.ndarray, edges: Sequence[np.ndarray], slack: float) -> list[Runs]:
    """Divide `tokens` among ranks that should get `shares` of them each, and equal work.

    `edges` are sets of good places to cut, the best last. A cut may move to one by `slack` of the first half's tokens.
    """
    if len(shares) == 1:
        return [tokens]
    middle = len(shares) // 2
    circle = _Circle(tokens, work)
    arc_size = round(circle.size * sum(shares[:middle]) / sum(shares))
    arc_work = circle.work * middle / len(shares)
    start = _find_arc(circle, arc_size, arc_work, edges[-1])
    stop = start + arc_size
    if slack:
        reach = int(slack * arc_size)
        for places in edges:
            start = circle.snap(start, places, reach)
            stop = circle.snap(stop, places, reach)
    first_half = _halve(circle.arc(start, stop), shares[:middle], work, edges, slack)
    second_half = _halve(circle.arc(stop, start + circle.size), shares[middle:], work, edges, slack)
    return first_half + second_half


def _find_arc(circle: _Circle, size: int, target: float, edges: np.ndarray) -> int:
    """Where an arc of `size` tokens starts if it holds `target` work, preferring one that cuts few, short sequences."""
    samples = np.arange(_SAMPLES + 1) * circle.size // _SAMPLES
    starts = runs.distinct(np.concatenate([samples, circle.run_places]))
    errors = circle.arc_work(starts, size) - target
    if abs(errors[0]) <= _TOLERANCE * target:
        return 0  # this arc makes only one new cut
    crossings = np.flatnonzero(errors[:-1] * errors[1:] <= 0)
    if len(crossings) == 0:
        if circle.size > _SAMPLES:  # the samples stepped over a narrow peak
            starts = np.arange(circle.size)
            errors = circle.arc_work(starts, size) - target
        return int(starts[np.abs(errors).argmin()] % circle.size)

    # The error changes its sign between each `low` and its `high`. Narrow all these intervals down at once.
    low, high = starts[crossings], starts[crossings + 1]
    low_error, high_error = errors[crossings], errors[crossings + 1]
    low_sign = np.sign(low_error)
    interval = np.arange(len(crossings))
    while (high - low).max() > 1:
        grid = low[:, None] + (high - low)[:, None] * np.arange(_SUBDIVISIONS + 1) // _SUBDIVISIONS
        errors = circle.arc_work(grid, size) - target
        has_crossed = errors * low_sign[:, None] <= 0
        after = np.maximum(has_crossed.argmax(1), 1)
        low, high = grid[interval, after - 1], grid[interval, after]
        low_error, high_error = errors[interval, after - 1], errors[interval, after]

    candidates = np.where(np.abs(low_error) <= np.abs(high_error), low, high)
    travelling_keys = circle.cut_depth(_both_ends(candidates, size), edges).sum(0)
    return int(candidates[travelling_keys.argmin()] % circle.size)


def _both_ends(starts: np.ndarray, size: int) -> np.ndarray:
    """`[2, *starts.shape]`: the starts and the stops of arcs, to be looked up in one call."""
    return np.add.outer(np.array([0, size]), starts)


def _polish(owned: list[Runs], work: np.ndarray) -> list[Runs]:
    """Even out the work token by token, if the arcs have left it uneven.

    They are too coarse only where one token is a few percent of a rank's work: a long document among tiny ones.
    """
    loads = np.array([sum(work[stop] - work[start] for start, stop in tokens) for tokens in owned])
    limit = (1 + _POLISHED_EXCESS) * loads.mean()
    if loads.max() <= limit:
        return owned
    costs = np.diff(work)
    owners = np.empty(len(costs), dtype=np.int64)
    for rank, tokens in enumerate(owned):
        owners[runs.numbers(tokens)] = rank
    _swap_dear_tokens(owners, loads, costs, limit)
    _move_cheap_tokens(owners, loads, costs)
    return [runs.from_numbers(np.flatnonzero(owners == rank)) for rank in range(len(owned))]


def _swap_dear_tokens(owners: np.ndarray, loads: np.ndarray, costs: np.ndarray, limit: float) -> None:
    """Swap the busiest rank's dearest token for the one that evens the work best. Updates `owners` and `loads`."""
    for _ in range(len(loads)):
        busiest = loads.argmax()
        if loads[busiest] <= limit:
            return
        dearest = np.where(owners == busiest, costs, -1).argmax()
        # For a swap with each token: the work that changes hands, and the higher of the two loads afterwards.
        moved_work = costs[dearest] - costs
        higher_load = np.maximum(loads[busiest] - moved_work, loads[owners] + moved_work)
        partner = higher_load.argmin()
        if higher_load[partner] >= loads[busiest]:
            return
        other_rank = owners[partner]
        loads[busiest] -= moved_work[partner]
        loads[other_rank] += moved_work[partner]
        owners[dearest] = other_rank
        owners[partner] = busiest


def _move_cheap_tokens(owners: np.ndarray, loads: np.ndarray, costs: np.ndarray) -> None:
    """If the dear tokens are all alike, no swap helps. Then cheap ones leave, at the price of even token counts."""
    by_load = np.argsort(loads, kind="stable")
    for pair in range(len(loads) // 2):
        idle, busy = by_load[pair], by_load[-1 - pair]
        excess = loads[busy] - (1 + _MOST_EXCESS) * loads.mean()
        if excess > 0:
            tokens = np.flatnonzero(owners == busy)
            most_to_move = int(_MOST_EXCESS * len(tokens))
            cheapest = tokens[np.argsort(costs[tokens], kind="stable")[:most_to_move]]
            enough = np.searchsorted(costs[cheapest].cumsum(), excess) + 1
            owners[cheapest[:enough]] = idle


class _Circle:
    """Runs of tokens, joined end to end. A place counts tokens from the first, and wraps round.

    Attributes:
        size: the number of tokens.
        work: their work.
        run_places: the place of each run's first token.
    """

    def __init__(self, tokens: Runs, work: np.ndarray) -> None:
        self._runs = tokens
        self._cumulative_work = work
        self._run_starts, run_stops = np.array(tokens).T
        run_sizes = run_stops - self._run_starts
        run_work = work[run_stops] - work[self._run_starts]
        self.size = int(run_sizes.sum())
        self.work = int(run_work.sum())
        self.run_places = run_sizes.cumsum() - run_sizes
        # For each run: what turns a place into its token, and that token's cumulative work into the circle's.
        self._token_shifts = self._run_starts - self.run_places
        self._work_shifts = run_work.cumsum() - run_work - work[self._run_starts]

    def arc(self, start: int, stop: int) -> Runs:
        """The tokens at the places `start .. stop`, which may lie in any of the first three laps."""
        parts = []
        for (run_start, run_stop), run_place in zip(self._runs, self.run_places.tolist(), strict=True):
            for lap in range(3):
                shift = run_start - (run_place + lap * self.size)
                first, last = max(run_start, start + shift), min(run_stop, stop + shift)
                if first < last:
                    parts.append((first, last))
        return runs.union(parts)

    def arc_work(self, starts: np.ndarray, size: int) -> np.ndarray:
        """The work of the arc of `size` tokens from each of these places."""
        places = _both_ends(starts, size)
        run, token = self._locate(places)
        laps = places // self.size
        before_start, before_stop = laps * self.work + self._work_shifts[run] + self._cumulative_work[token]
        return before_stop - before_start

    def cut_depth(self, places: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """How far into its sequence a new cut would fall: about the keys that it makes travel."""
        run, token = self._locate(places)
        sequence_start = edges[np.searchsorted(edges, token, side="right") - 1]
        is_cut_already = token == self._run_starts[run]
        return np.where(is_cut_already, 0, token - sequence_start)

    def snap(self, place: int, edges: np.ndarray, reach: int) -> int:
        """Move a cut to the nearest of `edges` that is within `reach`, and in the same run."""
        run, token = self._locate(np.array(place))
        run_start, run_stop = self._runs[int(run)]
        is_near = (edges >= max(run_start, token - reach)) & (edges <= min(run_stop, token + reach))
        moves = edges[is_near] - token
        if len(moves) == 0:
            return place
        return place + int(moves[np.abs(moves).argmin()])

    def _locate(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The run and the token at each place."""
        places = places % self.size
        run = self.run_places[1:].searchsorted(places, side="right")
        return run, places + self._token_shifts[run]
