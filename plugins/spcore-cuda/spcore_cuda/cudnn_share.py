"""Decides which tiles go to cuDNN, and in what shapes.

cuDNN is the faster op, but it takes one full or causal tile a call, and spends about 0.1 s on each new shape. So its
shapes come from a grid: queries are padded up to it, and the keys of a rectangle are rounded down. A tile goes to it
only if that saves more than the padding, the call and the copies cost.

Costs are counted in cuDNN's time for one (query, key) pair of one head, forward and backward.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from spcore import Rates, Tile

# Measured on an H200, in bfloat16 with heads of 128.
RATES = Rates(flops=325e12, dense_flops=552e12, dense_call_seconds=2.3e-4)
_FLOPS_A_PAIR = 14 * 128
FLASH_PAIR = RATES.dense_flops / RATES.flops  # what a pair costs in FlashAttention
CALL = RATES.dense_call_seconds * RATES.dense_flops / _FLOPS_A_PAIR  # what one more call of cuDNN costs
COPIED_ROW = 63.0  # reading and writing one head of one token, at 2.5 TB/s
_MOST_ELEMENTS = 1 << 29  # of a call's queries, so that offsets fit 32 bits, in a wider buffer too


class Grid(NamedTuple):
    """Sizes that are multiples of `least_step`, with at most `per_octave` of them between two powers of two."""

    least_step: int
    per_octave: int

    def down(self, size: int) -> int:
        return size - size % self._step(size)

    def up(self, size: int) -> int:
        return size + -size % self._step(size)

    def _step(self, size: int) -> int:
        return max(self.least_step, _power_of_two_within(size) // self.per_octave)


# A rectangle has two sides that vary, so each needs a coarser grid for the shapes to stay few.
CAUSAL_SIDES = Grid(least_step=256, per_octave=32)
RECTANGLE_QUERIES = Grid(least_step=256, per_octave=8)
RECTANGLE_KEYS = Grid(least_step=1024, per_octave=4)


def padded_shape(tile: Tile) -> tuple[int, int]:
    """The queries and keys of the call for a full or square causal tile."""
    queries, keys = tile.shape
    if tile.is_causal:
        return CAUSAL_SIDES.up(queries), CAUSAL_SIDES.up(queries)
    return RECTANGLE_QUERIES.up(queries), keys


@dataclass(frozen=True)
class Sizes:
    """The sizes of the tensors in one call of the kernel."""

    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_size: int

    def copies(self, rows: int, of_queries: float = 0, of_keys: float = 0) -> float:
        """The cost of copying `rows` tokens of so many tensors with query heads, and so many with KV heads."""
        return COPIED_ROW * rows * (of_queries * self.heads + of_keys * self.kv_heads)


@dataclass
class _Division:
    """Tiles as they are being divided: cuDNN's, those that it leaves, and the cost that this saves."""

    taken: list[Tile] = field(default_factory=list)
    left: list[Tile] = field(default_factory=list)
    saved: float = 0.0

    def take_if_cheaper(self, piece: Tile, rest: Tile, sizes: Sizes) -> bool:
        """Give cuDNN this piece of `rest` if that saves time. Returns whether it does."""
        saving = _saving(piece, sizes, merges=piece != rest)
        if saving > 0:
            self.taken.append(piece)
            self.saved += saving
        return saving > 0


def divide(tiles: Iterable[Tile], sizes: Sizes) -> tuple[list[Tile], list[Tile]]:
    """cuDNN's tiles, and what they leave of the given ones."""
    tiles = list(tiles)
    longest = _power_of_two_within(_MOST_ELEMENTS // (sizes.heads * sizes.head_size))
    division = _Division()
    for tile in tiles:
        is_dense = tile.is_full or (tile.left, tile.right) == (None, 0)
        most_saved = sizes.heads * tile.area * (FLASH_PAIR - 1)
        if not is_dense or most_saved <= CALL:
            division.left.append(tile)
            continue
        for q_start in range(tile.q_start, tile.q_stop, longest):
            strip = tile.clip(q_start, q_start + longest, tile.k_start, tile.k_stop)
            assert strip is not None
            rest = _take_from_strip(division, strip, sizes, longest)
            if rest is not None:
                division.left.append(rest)

    # Several calls' results have to be put together: the output and three gradients are zeroed and filled.
    assembly = 0.0
    if len(division.taken) + len(division.left) > 1:
        assembly = sizes.copies(sizes.queries, of_queries=3) + sizes.copies(sizes.keys, of_keys=3)
    if division.saved > assembly:
        return division.taken, division.left
    return [], tiles


def _take_from_strip(division: _Division, strip: Tile, sizes: Sizes, longest: int) -> Tile | None:
    """Give cuDNN rectangles from the left of a full or causal tile, then its causal square. Returns what is left."""
    # The keys before `shared_stop` are seen by all these queries, and those after it make a causal square.
    shared_stop = strip.k_stop if strip.is_full else strip.k_stop - strip.shape[0]
    rest = strip
    for piece in _rectangles(strip, shared_stop, longest):
        if not division.take_if_cheaper(piece, rest, sizes):
            break
        remainder = rest.clip(rest.q_start, rest.q_stop, piece.k_stop, rest.k_stop)
        if remainder is None:
            return None
        rest = remainder
    if rest.right == 0 and division.take_if_cheaper(rest._replace(k_start=shared_stop), rest, sizes):
        return rest.clip(rest.q_start, rest.q_stop, rest.k_start, shared_stop)
    return rest


def _rectangles(strip: Tile, k_stop: int, longest: int) -> Iterator[Tile]:
    """Full tiles on the grid, from the strip's first key towards `k_stop`, each as wide as can be."""
    k_start = strip.k_start
    while k_stop - k_start >= RECTANGLE_KEYS.least_step:
        keys = min(RECTANGLE_KEYS.down(k_stop - k_start), longest)
        yield Tile(strip.q_start, strip.q_stop, k_start, k_start + keys)
        k_start += keys


def _saving(piece: Tile, sizes: Sizes, *, merges: bool) -> float:
    """What cuDNN saves over flash. `merges`: the piece leaves some of its queries' keys to another call."""
    queries, keys = padded_shape(piece)
    pairs = queries * (queries + 1) // 2 if piece.is_causal else queries * keys
    cost = sizes.heads * pairs + CALL
    # Padding is free where the tensor goes on, and otherwise takes a copy for each pass.
    if piece.q_start + queries > sizes.queries:
        cost += sizes.copies(queries, of_queries=4)
    if piece.k_start + keys > sizes.keys:
        cost += sizes.copies(keys, of_keys=4)
    if merges:
        cost += sizes.copies(queries, of_queries=5)
    return sizes.heads * piece.area * FLASH_PAIR - cost


def _power_of_two_within(size: int) -> int:
    return 1 << (size.bit_length() - 1)
