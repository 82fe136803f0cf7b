"""Packs tiles into the ragged batches that fused variable-length attention ops take."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch

from spcore.attention.tiles import Tile
from spcore.distributed import runs
from spcore.distributed.runs import Rows, Runs

Band = tuple[int | None, int | None]  # a tile's `left` and `right`
_COPIED_ROWS = 1 << 17  # tiles may share keys, so an unbounded copy could grow with the square of the length
_OPEN_DRAFTS = 8  # a tile may join only the latest batches of its band, which keeps the packing linear


@dataclass(frozen=True)
class TileBatch:
    """The arguments for one call of a variable-length attention op, in which each tile is a sequence.

    The call is made on `q[queries]`, `k[keys]` and `v[keys]`. Get batches from `pack`, and keep them in `Work.cache`.

    Attributes:
        tiles: The tiles that the call computes, in the order of its sequences.
        queries: Their rows of `q`: a slice where they lie side by side, else an index on the device. No row repeats.
        keys: Their rows of `k` and `v`, likewise. Rows may repeat.
        q_offsets: Where each sequence starts in `q[queries]`, and where the last one ends, as in `cu_seqlens_q`.
        k_offsets: The same in `k[keys]`.
        left: The limit on earlier keys for every sequence, as in `Tile`.
        right: The limit on later keys, likewise.
    """

    tiles: tuple[Tile, ...]
    queries: Rows
    keys: Rows
    q_offsets: tuple[int, ...]
    k_offsets: tuple[int, ...]
    left: int | None
    right: int | None

    @staticmethod
    def pack(
        tiles: Iterable[Tile],
        device: torch.device,
        *,
        max_tiles: int = sys.maxsize,
        max_rows: int = sys.maxsize,
        key_gaps: bool = False,
    ) -> list[TileBatch]:
        """Few batches that together cover each visible pair of `tiles` once. Tiles may be joined or cut for that.

        Args:
            tiles: Those of a `Work`.
            device: Where the indices go.
            max_tiles: The most sequences in a batch.
            max_rows: The most queries, and the most keys, in a batch.
            key_gaps: Make `keys` always a slice, so that a cache is read where it lies. The unused keys between two
                tiles then become a sequence without queries. It is in the offsets and counts towards the limits, but
                is not in the batch's `tiles`.
        """
        pieces = _cut_to(max_rows, _joined(sorted(tiles, key=_rectangle)))
        # The narrowest bands come first: a document shorter than a window can join the windowed ones.
        bands = sorted({(tile.left, tile.right) for tile in pieces}, key=lambda band: (band.count(None), str(band)))
        drafts: list[_Draft] = []
        open_drafts: dict[Band, list[_Draft]] = {band: [] for band in bands}
        for tile in pieces:
            band = next(band for band in bands if _shows_the_same(band, tile))
            candidates = open_drafts[band]
            draft = next((draft for draft in candidates if draft.can_take(tile, max_tiles, max_rows)), None)
            if draft is None:
                draft = _GappedDraft(band) if key_gaps else _Draft(band)
                drafts.append(draft)
                candidates.append(draft)
                del candidates[:-_OPEN_DRAFTS]
            draft.add(tile)
        return [draft.finish(device) for draft in drafts]


@dataclass
class _Draft:
    """A batch that is still growing.

    Attributes:
        queries: the number of its query rows.
        keys: the number of its key rows.
        is_adjacent: each tile starts where the one before it stops, so the call will need no copy.
    """

    band: Band
    tiles: list[Tile] = field(default_factory=list)
    queries: int = 0
    keys: int = 0
    is_adjacent: bool = True

    def can_take(self, tile: Tile, max_tiles: int, max_rows: int) -> bool:
        repeats_no_query = self.tiles[-1].q_stop <= tile.q_start
        queries, keys = tile.shape
        rows = max(self.queries + queries, self.keys + keys)
        row_limit = max_rows if self._stays_adjacent(tile) else min(max_rows, _COPIED_ROWS)
        return repeats_no_query and len(self.tiles) < max_tiles and rows <= row_limit

    def add(self, tile: Tile) -> None:
        if self.tiles:
            self.is_adjacent = self._stays_adjacent(tile)
        self.tiles.append(tile)
        queries, keys = tile.shape
        self.queries += queries
        self.keys += keys

    def finish(self, device: torch.device) -> TileBatch:
        queries = self._query_rows(device)
        keys = _rows(tuple((tile.k_start, tile.k_stop) for tile in self.tiles), device)
        q_offsets = (0, *accumulate(tile.shape[0] for tile in self.tiles))
        k_offsets = (0, *accumulate(tile.shape[1] for tile in self.tiles))
        return TileBatch(tuple(self.tiles), queries, keys, q_offsets, k_offsets, *self.band)

    def _query_rows(self, device: torch.device) -> Rows:
        return _rows(tuple((tile.q_start, tile.q_stop) for tile in self.tiles), device)

    def _stays_adjacent(self, tile: Tile) -> bool:
        last = self.tiles[-1]
        return self.is_adjacent and last.q_stop == tile.q_start and last.k_stop == tile.k_start


class _GappedDraft(_Draft):
    """A batch whose keys are one slice, with the gaps between its tiles' keys as further sequences."""

    def can_take(self, tile: Tile, max_tiles: int, max_rows: int) -> bool:
        first, last = self.tiles[0], self.tiles[-1]
        is_in_order = last.q_stop <= tile.q_start and last.k_stop <= tile.k_start
        rows = max(self.queries + tile.shape[0], tile.k_stop - first.k_start)
        most_sequences = 2 * len(self.tiles) + 1  # with a gap after each tile so far
        return is_in_order and most_sequences <= max_tiles and rows <= max_rows

    def finish(self, device: torch.device) -> TileBatch:
        keys = slice(self.tiles[0].k_start, self.tiles[-1].k_stop)
        q_offsets, k_offsets = [0], [0]
        for tile in self.tiles:
            follows_a_gap = tile.k_start - keys.start > k_offsets[-1]
            if follows_a_gap:
                q_offsets.append(q_offsets[-1])
                k_offsets.append(tile.k_start - keys.start)
            q_offsets.append(q_offsets[-1] + tile.shape[0])
            k_offsets.append(tile.k_stop - keys.start)
        queries = self._query_rows(device)
        return TileBatch(tuple(self.tiles), queries, keys, tuple(q_offsets), tuple(k_offsets), *self.band)


def _rectangle(tile: Tile) -> tuple[int, int, int, int]:
    return tile.q_start, tile.q_stop, tile.k_start, tile.k_stop


def _joined(tiles: list[Tile]) -> list[Tile]:
    """Rejoin a band that the mask cut in two, such as a window's opening triangle and the rest, to spare a copy."""
    joined: list[Tile] = []
    for tile in tiles:
        whole = _join(joined[-1], tile) if joined else None
        if whole is None:
            joined.append(tile)
        else:
            joined[-1] = whole
    return joined


def _join(upper: Tile, lower: Tile) -> Tile | None:
    """The lower tile's band, continued over the upper one's queries, if that shows just what the two do."""
    if upper.q_stop != lower.q_start or upper.k_start > lower.k_start:
        return None
    whole = lower._replace(q_start=upper.q_start, k_start=upper.k_start)
    for part in (upper, lower):
        if whole.clip(part.q_start, part.q_stop, whole.k_start, whole.k_stop) != part:
            return None
    return whole


def _cut_to(max_rows: int, tiles: list[Tile]) -> list[Tile]:
    pieces: list[Tile] = []
    for tile in tiles:
        if max(tile.shape) <= max_rows:
            pieces.append(tile)
        else:
            pieces.extend(tile.blocks(max_rows, max_rows))
    return pieces


def _shows_the_same(band: Band, tile: Tile) -> bool:
    """Whether `band`, laid over the tile's rectangle, shows just what the tile's own band does."""
    left, right = band
    queries, keys = tile.shape
    return _is_same_limit(left, tile.left, keys) and _is_same_limit(right, tile.right, queries)


def _is_same_limit(limit: int | None, own_limit: int | None, side: int) -> bool:
    if limit is None or own_limit is not None:
        return limit == own_limit
    return limit >= side - 1  # it reaches past the corner, and so hides nothing


def _rows(spans: Runs, device: torch.device) -> Rows:
    if all(stop == next_start for (_, stop), (next_start, _) in pairwise(spans)):
        return slice(spans[0][0], spans[-1][1])
    return runs.index(spans, device)
