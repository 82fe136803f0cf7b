"""One rank's part in a ring: the keys that it sends and receives at each step, and the tiles that it computes.

The ring runs between blocks. A block is one rank, or the ranks that have pooled their tokens through Ulysses. Keys do
not pass round from hand to hand: at distance `d`, each block sends straight to the one `d` places on, and only the
keys that the mask shows to that block's queries.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from spcore.attention.mask import Q_START, Q_STOP, Mask
from spcore.attention.tiles import Tile
from spcore.distributed import runs
from spcore.distributed.runs import RowCache, Runs


@dataclass(frozen=True)
class Step:
    """One step of a ring.

    Attributes:
        target: the block that this one sends to.
        sent: the rows of the local keys that go there.
        source: the block that this one receives from.
        keys: the token numbers of the keys that come from there.
        tiles: what to compute, in rows of the local queries and of the received keys.
        cache: the kernel's, for `Work.cache`.
    """

    target: int
    sent: RowCache
    source: int
    keys: RowCache
    tiles: tuple[Tile, ...]
    cache: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def halves(self) -> tuple[Step, Step]:
        """The same step in two, with about half of the area each. Either may have no tiles."""
        tiles = self.tiles
        if len(tiles) == 1:
            queries, keys = tiles[0].shape
            tiles = tuple(tiles[0].blocks((queries + 1) // 2, keys))
        area_before = [0, *accumulate(tile.area for tile in tiles)]
        whole_area = area_before[-1]
        middle = min(range(len(area_before)), key=lambda index: abs(2 * area_before[index] - whole_area))
        return replace(self, tiles=tiles[:middle], cache={}), replace(self, tiles=tiles[middle:], cache={})


@dataclass(frozen=True)
class Schedule:
    """All the steps of one block.

    Attributes:
        queries: the token numbers of its queries.
        steps: the first is on its own keys. Steps in which it neither sends nor receives are left out.
    """

    queries: RowCache
    steps: tuple[Step, ...]


class _Strip(NamedTuple):
    """A tile of the mask, cut down to one run of queries. Adding `query_shift` turns those into local rows."""

    tile: Tile
    query_shift: int


def make_schedule(mask: Mask, queries: Sequence[Runs], keys: Sequence[Runs], block: int) -> Schedule:
    """The schedule of `block`, in a ring whose blocks hold these queries and keys."""
    blocks = len(queries)
    own_keys = keys[block]
    strips = list(_strips(mask, queries[block]))
    steps = [Step(block, RowCache(()), block, RowCache(own_keys), _local_tiles(strips, own_keys))]
    if blocks > 1:
        seen_keys = runs.union((tile.k_start, tile.k_stop) for tile, _ in strips)
        wanted_by = _wanted_keys(mask, queries, own_keys)
        for distance in range(1, blocks):
            target = (block + distance) % blocks
            source = (block - distance) % blocks
            sent = runs.positions(wanted_by.get(target, ()), own_keys)
            received = runs.intersection(seen_keys, keys[source])
            if sent or received:
                steps.append(Step(target, RowCache(sent), source, RowCache(received), _local_tiles(strips, received)))
    return Schedule(RowCache(queries[block]), tuple(steps))


def tiles_between(mask: Mask, queries: Runs, keys: Runs) -> tuple[Tile, ...]:
    """The mask's tiles between two sets of tokens, in the rows of tensors that hold just those."""
    return _local_tiles(_strips(mask, queries), keys)


def _strips(mask: Mask, queries: Runs) -> Iterator[_Strip]:
    for part in mask.parts:
        yield from _strips_of_part(part, queries)


def _strips_of_part(mask: Mask, queries: Runs) -> Iterator[_Strip]:
    first_row = 0
    for start, stop in queries:
        first_tile = np.searchsorted(mask.table[:, Q_STOP], start, side="right")
        end_of_tiles = np.searchsorted(mask.table[:, Q_START], stop)
        for tile in mask.tiles[first_tile:end_of_tiles]:
            part = tile.clip(start, stop, tile.k_start, tile.k_stop)
            assert part is not None
            yield _Strip(part, first_row - start)
        first_row += stop - start


def _local_tiles(strips: Iterable[_Strip], keys: Runs) -> tuple[Tile, ...]:
    """Cut the strips down to `keys`, and number them by local rows."""
    if not keys:
        return ()
    run_stops = [stop for _, stop in keys]
    first_rows = [0, *accumulate(stop - start for start, stop in keys)]
    tiles: list[Tile] = []
    for strip, query_shift in strips:
        for run in range(bisect_right(run_stops, strip.k_start), len(keys)):
            start, stop = keys[run]
            if start >= strip.k_stop:
                break
            part = strip.clip(strip.q_start, strip.q_stop, start, stop)
            assert part is not None
            part = part.shift(query_shift, first_rows[run] - start)
            if tiles and _form_one_full_tile(tiles[-1], part):  # separate runs of keys lie side by side here
                tiles[-1] = tiles[-1]._replace(k_stop=part.k_stop)
            else:
                tiles.append(part)
    return tuple(tiles)


def _form_one_full_tile(first: Tile, second: Tile) -> bool:
    return first.is_full and second.is_full and first.queries == second.queries and first.k_stop == second.k_start


def _wanted_keys(mask: Mask, queries: Sequence[Runs], keys: Runs) -> dict[int, Runs]:
    """For each block, which of `keys` its queries see."""
    spans = key_spans(mask, queries)
    run_starts, run_stops = np.array(keys, dtype=np.int64).reshape(-1, 2).T
    # A span meets the keys if more of their runs start before its end than have stopped by its start.
    meets_keys = np.searchsorted(run_starts, spans.stops) > np.searchsorted(run_stops, spans.starts, side="right")
    near = KeySpans(spans.owners[meets_keys], spans.starts[meets_keys], spans.stops[meets_keys])
    return {block: runs.intersection(seen, keys) for block, seen in near.by_owner().items()}


class KeySpans(NamedTuple):
    """Ranges of keys, which may overlap: some queries of `owners[i]` see the keys `starts[i] .. stops[i]`."""

    owners: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def by_owner(self) -> dict[int, Runs]:
        """The keys that each owner sees. One that sees none is left out."""
        spans = defaultdict(list)
        for owner, start, stop in zip(self.owners.tolist(), self.starts.tolist(), self.stops.tolist(), strict=True):
            spans[owner].append((start, stop))
        return {owner: runs.union(theirs) for owner, theirs in spans.items()}


def key_spans(mask: Mask, queries: Sequence[Runs]) -> KeySpans:
    """The keys of the mask's tiles, once these are cut wherever the owner of their queries changes."""
    by_part = [_key_spans_of_part(part, queries) for part in mask.parts]
    return KeySpans(*map(np.concatenate, zip(*by_part, strict=True)))


def _key_spans_of_part(mask: Mask, queries: Sequence[Runs]) -> KeySpans:
    run_starts, run_stops, run_owners = run_table(queries)
    cuts = runs.distinct(np.r_[run_starts, run_stops, mask.table[:, Q_START], mask.table[:, Q_STOP]])
    first_query, last_query = cuts[:-1], cuts[1:] - 1
    run = np.searchsorted(run_starts, first_query, side="right") - 1
    has_owner = (run >= 0) & (first_query < run_stops[run])
    keep = has_owner & (mask.hi[first_query] > mask.lo[first_query])
    return KeySpans(run_owners[run[keep]], mask.lo[first_query[keep]], mask.hi[last_query[keep]])


def run_table(owned: Sequence[Runs]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All the owners' runs in token order: their starts, their stops and their owners."""
    table: list[tuple[int, int, int]] = []
    for owner, tokens in enumerate(owned):
        table.extend((start, stop, owner) for start, stop in tokens)
    starts, stops, owners = np.array(sorted(table), dtype=np.int64).reshape(-1, 3).T
    return starts, stops, owners
