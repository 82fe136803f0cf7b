"""Groups tiles into the calls of a variable-length op, with few calls and few copies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from spcore import Tile, TileBatch
from spcore_cuda.tensors import upload

FEW_QUERIES = 64  # a decoding step has more than one, since the engine turns a KV head's query heads into rows
_OWN_CALL_ROWS = 1024  # copying so many rows next to others takes longer than another launch


@dataclass(frozen=True)
class Call:
    """A batch, with its longest sequences, and its offsets on the device once an op asks for them."""

    batch: TileBatch
    device: torch.device
    max_queries: int
    max_keys: int

    @classmethod
    def of(cls, batch: TileBatch, device: torch.device) -> Call:
        def longest(offsets: tuple[int, ...]) -> int:
            return max(stop - start for start, stop in pairwise(offsets))

        return cls(batch, device, longest(batch.q_offsets), longest(batch.k_offsets))

    @cached_property
    def q_offsets(self) -> Tensor:
        return upload(self.batch.q_offsets, self.device)

    @cached_property
    def k_offsets(self) -> Tensor:
        return upload(self.batch.k_offsets, self.device)

    @property
    def is_causal(self) -> bool:
        return (self.batch.left, self.batch.right) == (None, 0)

    @property
    def is_one_full_tile(self) -> bool:
        return len(self.batch.tiles) == 1 and self.batch.tiles[0].is_full

    @property
    def bounds(self) -> tuple[int, int]:
        """FlashAttention's two maxima, which are only bounds, and are raised to avoid two traps.

        With a maximum of one query, the op reorders its statistics. And it takes the maximum of keys for "no limit" on
        the right, which would cut into a tile that has more queries than keys.
        """
        return max(self.max_queries, 2), max(self.max_keys, self.max_queries)

    def window(self, *, unlimited: int | None) -> dict[str, int | None]:
        """The band as FlashAttention's arguments. Its versions differ in how they write "no limit"."""
        left, right = (unlimited if limit is None else limit for limit in (self.batch.left, self.batch.right))
        return {"window_size_left": left, "window_size_right": right}

    @cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """Each query's sequence, and its position in it."""
        rows = torch.arange(self.batch.q_offsets[-1], dtype=torch.int32, device=self.device)
        sequence = torch.searchsorted(self.q_offsets, rows, right=True) - 1
        return sequence, (rows - self.q_offsets[sequence]).long()


def pack(tiles: Iterable[Tile], device: torch.device, max_tiles: int) -> list[Call]:
    """Long stretches of adjacent tiles are read where they lie, and the short ones are gathered."""
    batches: list[TileBatch] = []
    short: list[Tile] = []
    for batch in TileBatch.pack(tiles, device, max_tiles=max_tiles):
        if isinstance(batch.queries, slice) and isinstance(batch.keys, slice):
            batches.append(batch)
            continue
        for stretch in _stretches(batch.tiles):
            queries = stretch[-1].q_stop - stretch[0].q_start
            keys = stretch[-1].k_stop - stretch[0].k_start
            if max(queries, keys) >= _OWN_CALL_ROWS:
                batches += TileBatch.pack(stretch, device)
            else:
                short += stretch
    batches += TileBatch.pack(short, device, max_tiles=max_tiles)
    return [Call.of(batch, device) for batch in batches]


def _stretches(tiles: Sequence[Tile]) -> Iterator[list[Tile]]:
    """Groups of tiles in which each one's queries and keys directly follow those of the one before."""
    stretch = [tiles[0]]
    for before, tile in pairwise(tiles):
        if (before.q_stop, before.k_stop) != (tile.q_start, tile.k_start):
            yield stretch
            stretch = []
        stretch.append(tile)
    yield stretch


def reads_a_cache(tiles: Sequence[Tile]) -> bool:
    """Whether these are the tiles of a decoding step: few queries each, on keys of their own."""
    have_few_queries = all(tile.is_full and tile.shape[0] <= FEW_QUERIES for tile in tiles)
    are_squares = all(tile.shape[0] == tile.shape[1] for tile in tiles)  # the windows of an image, say
    if not have_few_queries or are_squares:
        return False
    return all(before.k_stop <= tile.k_start for before, tile in pairwise(tiles))


def pack_in_place(tiles: Iterable[Tile], device: torch.device, max_tiles: int) -> list[Call]:
    """For a forward pass over a cache: no key is copied, and sequences without queries step over the spare slots."""
    return [Call.of(batch, device) for batch in TileBatch.pack(tiles, device, max_tiles=max_tiles, key_gaps=True)]
