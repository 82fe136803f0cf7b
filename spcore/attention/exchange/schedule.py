"""One rank's part in a ring: the keys that it sends and receives at each step, and the tiles that it computes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from spcore.attention.mask import Mask
from spcore.attention.tiles import Tile
from spcore.distributed import runs
from spcore.distributed.runs import RowCache, Runs


@dataclass(frozen=True)
class Step:
    """`sent` are local key rows for the block `target`. `keys` are the token numbers that come from `source`.

    The tiles count local query rows and received key rows.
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
            tiles = tuple(tiles[0].blocks(-(-queries // 2), keys))
        areas = [0, *accumulate(tile.area for tile in tiles)]
        middle = min(range(len(areas)), key=lambda index: abs(2 * areas[index] - areas[-1]))
        return replace(self, tiles=tiles[:middle], cache={}), replace(self, tiles=tiles[middle:], cache={})


@dataclass(frozen=True)
class Schedule:
    """The first step is the block's own keys. Steps in which it neither sends nor receives are left out."""

    queries: RowCache
    steps: tuple[Step, ...]


def make_schedule(mask: Mask, queries: Sequence[Runs], keys: Sequence[Runs], block: int) -> Schedule:
    """The schedule of `block` in a ring whose blocks hold these queries and keys."""
    size = len(queries)
    mine = list(_strips(mask, queries[block]))
    touched = runs.union((tile.k_start, tile.k_stop) for _, tile in mine)
    wanted = _wanted_from(mask, queries, keys[block]) if size > 1 else {}
    steps = []
    for distance in range(size):
        target, source = (block + distance) % size, (block - distance) % size
        sent = runs.positions(wanted.get(target, ()), keys[block]) if distance else ()
        received = runs.intersection(touched, keys[source]) if distance else keys[block]
        if sent or received or not distance:
            steps.append(Step(target, RowCache(sent), source, RowCache(received), local_tiles(mine, received)))
    return Schedule(RowCache(queries[block]), tuple(steps))


def tiles_between(mask: Mask, queries: Runs, keys: Runs) -> tuple[Tile, ...]:
    """The mask's tiles between two sets of tokens, in the rows of tensors that hold just those."""
    return local_tiles(_strips(mask, queries), keys)


def local_tiles(strips: Iterable[tuple[int, Tile]], keys: Runs) -> tuple[Tile, ...]:
    if not keys:
        return ()
    stops = [stop for _, stop in keys]
    offsets = [0, *accumulate(stop - start for start, stop in keys)]
    tiles: list[Tile] = []
    for shift, strip in strips:
        for index in range(bisect_right(stops, strip.k_start), len(keys)):
            start, stop = keys[index]
            if start >= strip.k_stop:
                break
            part = strip.clip(strip.q_start, strip.q_stop, start, stop)
            assert part is not None
            part = part.shift(shift, offsets[index] - start)
            last = tiles[-1] if tiles else None
            if last and last.is_full and part.is_full and last.queries == part.queries and last.k_stop == part.k_start:
                tiles[-1] = last._replace(k_stop=part.k_stop)  # separate runs of keys lie side by side here
            else:
                tiles.append(part)
    return tuple(tiles)


def _strips(mask: Mask, queries: Runs) -> Iterator[tuple[int, Tile]]:
    """The mask's tiles cut down to `queries`, each with the shift from token numbers to local rows."""
    offset = 0
    for start, stop in queries:
        first, last = np.searchsorted(mask.table[:, 1], start, side="right"), np.searchsorted(mask.table[:, 0], stop)
        for tile in mask.tiles[first:last]:
            strip = tile.clip(start, stop, tile.k_start, tile.k_stop)
            assert strip is not None
            yield offset - start, strip
        offset += stop - start


def _wanted_from(mask: Mask, queries: Sequence[Runs], keys: Runs) -> dict[int, Runs]:
    """For each block, which of `keys` its tiles touch."""
    blocks, first, last = key_spans(mask, queries)
    starts, stops = np.array(keys, dtype=np.int64).reshape(-1, 2).T
    hit = np.searchsorted(starts, last) > np.searchsorted(stops, first, side="right")
    spans: dict[int, list[tuple[int, int]]] = {}
    for block, start, stop in zip(blocks[hit].tolist(), first[hit].tolist(), last[hit].tolist(), strict=True):
        spans.setdefault(block, []).append((start, stop))
    return {block: runs.intersection(runs.union(found), keys) for block, found in spans.items()}


def key_spans(mask: Mask, queries: Sequence[Runs]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut the mask's tiles where their owner changes; give each part's owner, first key and end of keys."""
    owned = sorted((start, stop, block) for block, mine in enumerate(queries) for start, stop in mine)
    starts, stops, blocks = np.array(owned, dtype=np.int64).reshape(-1, 3).T
    cuts = runs.distinct(np.r_[starts, stops, mask.table[:, 0], mask.table[:, 1]])
    first, last = cuts[:-1], cuts[1:] - 1
    run = np.searchsorted(starts, first, side="right") - 1
    keep = (run >= 0) & (first < stops[run]) & (mask.hi[first] > mask.lo[first])
    return blocks[run[keep]], mask.lo[first[keep]], mask.hi[last[keep]]
