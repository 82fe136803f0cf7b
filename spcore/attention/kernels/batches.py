"""Packs tiles into the ragged batches that fused variable-length attention ops take."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch

from spcore.attention.tiles import Tile
from spcore.distributed import runs
from spcore.distributed.runs import Rows, Runs

Band = tuple[int | None, int | None]
_COPIED_ROWS = 1 << 17  # tiles may share keys, so an unbounded copy could grow with the square of the length


@dataclass(frozen=True)
class TileBatch:
    """One ragged call on `q[queries]`, `k[keys]` and `v[keys]`, in which each tile is a sequence.

    queries, keys: a slice where the tiles lie side by side, else an index on the device. No query repeats.
    q_offsets, k_offsets: where each sequence starts, and the last one ends. See `pack` for those of `key_gaps`.
    left, right: the band of every sequence, as in `Tile`.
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
        """Few batches that cover `tiles` once, each with at most `max_tiles` tiles and `max_rows` queries or keys.

        With `key_gaps`, `keys` is always a slice, so a cache is read where it lies. The unused keys between two tiles
        become a sequence without queries, which is in the offsets and counts towards the limits, but is not in `tiles`.
        """
        pieces = [piece for tile in _joined(sorted(tiles, key=lambda t: t[:4])) for piece in _within(tile, max_rows)]
        # The narrowest bands come first: a document shorter than a window can join the windowed ones.
        bands = sorted({tile[4:] for tile in pieces}, key=lambda band: (band.count(None), str(band)))
        drafts: list[_Draft] = []
        growing: dict[Band, list[_Draft]] = {band: [] for band in bands}
        for tile in pieces:
            band = next(band for band in bands if _obeys(tile, band))
            draft = next((draft for draft in growing[band] if draft.takes(tile, max_tiles, max_rows)), None)
            if draft is None:
                draft = _GappedDraft(band) if key_gaps else _Draft(band)
                drafts.append(draft)
                growing[band] = [*growing[band][-7:], draft]  # a short memory keeps the packing linear
            draft.add(tile)
        return [draft.finish(device) for draft in drafts]


@dataclass
class _Draft:
    band: Band
    tiles: list[Tile] = field(default_factory=list)
    queries: int = 0
    keys: int = 0
    adjacent: bool = True

    def takes(self, tile: Tile, max_tiles: int, max_rows: int) -> bool:
        rows = max(self.queries + tile.shape[0], self.keys + tile.shape[1])
        limit = max_rows if self._stays_adjacent(tile) else min(max_rows, _COPIED_ROWS)
        return self.tiles[-1].q_stop <= tile.q_start and len(self.tiles) < max_tiles and rows <= limit

    def add(self, tile: Tile) -> None:
        self.adjacent = not self.tiles or self._stays_adjacent(tile)
        self.tiles.append(tile)
        self.queries += tile.shape[0]
        self.keys += tile.shape[1]

    def finish(self, device: torch.device) -> TileBatch:
        return TileBatch(
            tuple(self.tiles),
            _rows(tuple((tile.q_start, tile.q_stop) for tile in self.tiles), device),
            _rows(tuple((tile.k_start, tile.k_stop) for tile in self.tiles), device),
            (0, *accumulate(tile.shape[0] for tile in self.tiles)),
            (0, *accumulate(tile.shape[1] for tile in self.tiles)),
            *self.band,
        )

    def _stays_adjacent(self, tile: Tile) -> bool:
        last = self.tiles[-1]
        return self.adjacent and (last.q_stop, last.k_stop) == (tile.q_start, tile.k_start)


class _GappedDraft(_Draft):
    def takes(self, tile: Tile, max_tiles: int, max_rows: int) -> bool:
        first, last = self.tiles[0], self.tiles[-1]
        rows = max(self.queries + tile.shape[0], tile.k_stop - first.k_start)
        in_order = last.q_stop <= tile.q_start and last.k_stop <= tile.k_start
        return in_order and 2 * len(self.tiles) < max_tiles and rows <= max_rows

    def finish(self, device: torch.device) -> TileBatch:
        keys = slice(self.tiles[0].k_start, self.tiles[-1].k_stop)
        q_offsets, k_offsets = [0], [0]
        for tile in self.tiles:
            if tile.k_start - keys.start > k_offsets[-1]:
                q_offsets.append(q_offsets[-1])
                k_offsets.append(tile.k_start - keys.start)
            q_offsets.append(q_offsets[-1] + tile.shape[0])
            k_offsets.append(tile.k_stop - keys.start)
        queries = _rows(tuple((tile.q_start, tile.q_stop) for tile in self.tiles), device)
        return TileBatch(tuple(self.tiles), queries, keys, tuple(q_offsets), tuple(k_offsets), *self.band)


def _joined(tiles: list[Tile]) -> list[Tile]:
    """Rejoin a band that the mask cut in two, such as a window's opening triangle and the rest, to spare a copy."""
    joined: list[Tile] = []
    for tile in tiles:
        last = joined[-1] if joined else None
        if last is not None and last.q_stop == tile.q_start and last.k_start <= tile.k_start:
            whole = tile._replace(q_start=last.q_start, k_start=last.k_start)
            if all(whole.clip(part.q_start, part.q_stop, whole.k_start, whole.k_stop) == part for part in (last, tile)):
                joined[-1] = whole
                continue
        joined.append(tile)
    return joined


def _within(tile: Tile, rows: int) -> Iterator[Tile]:
    return iter([tile]) if max(tile.shape) <= rows else tile.blocks(rows, rows)


def _obeys(tile: Tile, band: Band) -> bool:
    """Whether the band shows just what the tile's own does. A limit that reaches past the corner hides nothing."""
    queries, keys = tile.shape
    return all(
        limit == own or (own is None and limit is not None and limit >= reach - 1)
        for limit, own, reach in zip(band, tile[4:], (keys, queries), strict=True)
    )


def _rows(spans: Runs, device: torch.device) -> Rows:
    if all(first[1] == second[0] for first, second in pairwise(spans)):
        return slice(spans[0][0], spans[-1][1])
    return runs.index(spans, device)
