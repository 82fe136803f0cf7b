"""Masks as a range of keys for each query, in token numbers over the whole batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spcore.attention.bias import Index, LearnedBias, distance_index
from spcore.attention.tiles import Tile
from spcore.errors import SpcoreError

Pointwise = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A function `f(head, query, key)` of three index tensors that broadcast against each other."""

# The columns of `Mask.table`.
Q_START, Q_STOP, K_START, K_STOP, LEFT, RIGHT = range(6)

_SCAN_ELEMENTS = 1 << 22  # of a dense mask, read at a time
_CACHED_ELEMENTS = 1 << 15  # so many int64 stay in a CPU's cache
_ONE_TABLE = "A mask can have only one learned bias. Join the tables into one."


@dataclass(frozen=True, eq=False)
class Mask:
    """Which keys each query sees, as a range of keys for each query. It takes memory linear in the length.

    A mask covers the whole batch, on all ranks. Token `s` of batch row `b` has the number `b * length + s`. Build one
    with `sequences` or `dense`, and refine it with `with_keys`, `with_bias`, `with_learned_bias` and `&`. In `a & b`, a
    query sees the keys that it sees in both, and the biases add up. `len(mask)` is the number of tokens.

    Attributes:
        lo: For each query, its first key, as an int64 NumPy array.
        hi: For each query, the key after its last. A query with `hi <= lo` sees nothing, and its output is zero.
        allow: `allow(head, query, key)` is false for further pairs to hide within the ranges. It is called tile by
            tile, on tensors of head and token numbers that broadcast against each other.
        bias: `bias(head, query, key)` is added to the scores. It is called like `allow`, and takes no gradient.
        learned_bias: A further term of the scores, which does take one. `with_learned_bias` sets it.
    """

    lo: np.ndarray
    hi: np.ndarray
    allow: Pointwise | None = None
    bias: Pointwise | None = None
    learned_bias: LearnedBias | None = None

    @classmethod
    def sequences(cls, lengths: Sequence[int] | np.ndarray, *, causal: bool, window: int | None = None) -> Mask:
        """The mask of sequences that follow each other and never see each other.

        Args:
            lengths: Those of the batch rows, packed documents or images, in order.
            causal: Whether a query sees only the keys up to its own.
            window: If given, a query sees at most this many keys up to its own. Later keys are not limited by it.
        """
        sizes = np.asarray(lengths, dtype=np.int64)
        stops = sizes.cumsum()
        after_query = np.arange(1, sizes.sum() + 1)
        lo = np.repeat(stops - sizes, sizes)
        if window is not None:
            lo = np.maximum(lo, after_query - window)
        hi = after_query if causal else np.repeat(stops, sizes)
        return cls(lo, hi)

    @classmethod
    def dense(cls, mask: Tensor, rows: int, length: int) -> Mask:
        """The mask that a 4-D tensor stands for, as `scaled_dot_product_attention` reads it.

        The result has `allow` and `bias` only if ranges cannot express the tensor. Reading it waits for the device.

        Args:
            mask: `[rows or 1, heads or 1, length or 1, length]`. Either bool, and true for what is visible, or
                additive. There the lowest finite value hides a key, as minus infinity does.
            rows: The batch size.
            length: The number of tokens in a batch row.
        """
        _check_dense(mask, rows, length)
        mask = mask.expand(rows, -1, length, -1)
        hidden_value = 0.0 if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        found = _scan_dense(mask, hidden_value)

        def entry(head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return mask[query // length, head if mask.shape[1] > 1 else 0, query % length, key % length]

        def is_visible(head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return entry(head, query, key) > hidden_value

        allow = is_visible if found.has_holes else None
        bias = entry if found.has_bias else None
        return cls(found.lo, found.hi, allow, bias)

    def __len__(self) -> int:
        return len(self.lo)

    def __and__(self, other: Mask) -> Mask:
        if self.learned_bias is not None and other.learned_bias is not None:
            raise SpcoreError(_ONE_TABLE)
        return Mask(
            np.maximum(self.lo, other.lo),
            np.minimum(self.hi, other.hi),
            _combine(self.allow, other.allow, torch.logical_and),
            _combine(self.bias, other.bias, torch.add),
            self.learned_bias or other.learned_bias,
        )

    def with_bias(self, bias: Pointwise) -> Mask:
        """This mask with `bias(head, query, key)` added to its scores, on top of any bias that it has."""
        return replace(self, bias=_combine(self.bias, bias, torch.add))

    def with_learned_bias(self, table: Tensor, index: Index | None = None) -> Mask:
        """This mask with `table[head, index(query, key)]` added to its scores. The table takes its gradient.

        Call it inside the layer, where FSDP2 has gathered the weights and a checkpoint can follow them.

        Args:
            table: `[heads, entries]`, equal on all ranks.
            index: Gives the int64 column for tensors of token numbers that broadcast against each other. Without it,
                the bias goes by distance: the middle one of an odd number of columns is for `key == query`, the next
                for `key == query + 1`, and the first and last serve all keys beyond them too. That is much faster,
                since distant tiles need no look-up.
        """
        if self.learned_bias is not None:
            raise SpcoreError(_ONE_TABLE)
        if table.ndim != 2 or not table.numel() or not table.is_floating_point():
            raise SpcoreError(f"The bias table is {table.dtype} {list(table.shape)}. Pass floats, [heads, entries].")
        entries = table.shape[1]
        if index is None and entries % 2 == 0:
            raise SpcoreError(f"A bias by distance has {entries} entries, and so no middle one. Pass an odd number.")
        wide_table = table.to(torch.promote_types(table.dtype, torch.float32)).contiguous()
        bias = LearnedBias(wide_table, index or distance_index(entries), by_distance=index is None)
        biased = replace(self, learned_bias=bias)
        # Each layer makes such a mask, and they need not all cut the same ranges into tiles again.
        vars(biased).update(tiles=self.tiles, table=self.table, key=self.key, nearest_config=self.nearest_config)
        return biased

    def with_keys(self, valid: Tensor) -> Mask:
        """This mask without the keys where `valid`, a bool for each token, is false.

        Padding at the ends of a range only shrinks it. A gap inside a range gives the result an `allow`.
        """
        flags = valid.cpu().numpy()
        if flags.all():
            return self
        # Number the valid keys alone, and find each range in those numbers.
        valid_before = np.r_[0, flags.cumsum()]
        first = valid_before[self.lo]
        stop = valid_before[np.maximum(self.hi, self.lo)]
        # Go back to token numbers. The extra entry serves ranges after the last valid key.
        valid_tokens = np.r_[np.flatnonzero(flags), len(flags)]
        lo = valid_tokens[first]
        hi = np.where(stop > first, valid_tokens[stop - 1] + 1, lo)
        has_gaps = (hi - lo != stop - first).any()
        if not has_gaps:
            return replace(self, lo=lo, hi=hi)
        valid = valid.clone()  # the caller may reuse the buffer before the backward pass
        allow = _combine(self.allow, lambda head, query, key: valid[key], torch.logical_and)
        return replace(self, lo=lo, hi=hi, allow=allow)

    @property
    def parts(self) -> tuple[Mask, ...]:
        """Internal. The masks with one range for each query, of which this one is the union. See `BranchedMask`."""
        return (self,)

    @cached_property
    def widths(self) -> np.ndarray:
        """How many keys are in each query's range."""
        widths = self.hi - self.lo
        return np.maximum(widths, 0, out=widths)

    @cached_property
    def work(self) -> np.ndarray:
        """Internal. `work[i]` is the sum of the widths of the queries before `i`, for `i` up to `len(mask)`."""
        work = np.zeros(len(self) + 1, dtype=np.int64)
        sums = work[1:]  # filled in place: planning's time goes mostly into fresh memory
        np.subtract(self.hi, self.lo, out=sums)
        np.maximum(sums, 0, out=sums)
        sums.cumsum(out=sums)
        return work

    @cached_property
    def tiles(self) -> tuple[Tile, ...]:
        """The ranges, exactly, as tiles in query order. A query that sees nothing is in no tile."""
        if len(self) == 0:
            return ()
        first, last = self._tile_queries()
        columns = (first, last + 1, self.lo[first], self.lo[last], self.hi[first], self.hi[last])
        tiles = []
        for q_start, q_stop, first_lo, last_lo, first_hi, last_hi in np.stack(columns, axis=1).tolist():
            # An end that stays put is the rectangle's edge. One that moves with the query is the band's.
            left = None if first_lo == last_lo else last_hi - last_lo - 1
            right = None if first_hi == last_hi else 0
            tiles.append(Tile(q_start, q_stop, first_lo, last_hi, left, right))
        return tuple(tiles)

    def _tile_queries(self) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last query of each tile.

        From one query of a tile to the next, each end of the range either always stays, or always moves by one.
        """
        sees_keys = self.hi > self.lo
        # These have an entry for each step from a query to the next.
        lo_steps, hi_steps = _steps(self.lo), _steps(self.hi)
        is_regular = ((lo_steps | hi_steps) <= 1) & sees_keys[1:] & sees_keys[:-1]
        kind = lo_steps * 2 + hi_steps
        # Cut at an irregular step, unless both sides see nothing, and where one kind of regular step follows another.
        is_cut = ~is_regular & (sees_keys[1:] | sees_keys[:-1])
        is_cut[1:] |= is_regular[1:] & is_regular[:-1] & (kind[1:] != kind[:-1])

        before_cuts = np.flatnonzero(is_cut)
        first = np.r_[0, before_cuts + 1]
        last = np.r_[before_cuts, len(self) - 1]
        is_tile = sees_keys[first]
        return first[is_tile], last[is_tile]

    @cached_property
    def table(self) -> np.ndarray:
        """Internal. The tiles as `[tiles, 6]`, with -1 for None."""
        rows = []
        for q_start, q_stop, k_start, k_stop, left, right in self.tiles:
            rows.append(
                (q_start, q_stop, k_start, k_stop, -1 if left is None else left, -1 if right is None else right)
            )
        return np.array(rows, dtype=np.int64).reshape(-1, 6)

    @cached_property
    def nearest_config(self) -> dict[str, Any]:
        """Internal. The `masking` and `window` of the `AttentionConfig` that comes nearest. Kernels go by the tiles."""
        if self.allow is not None:
            return {"masking": "asymmetric"}
        left, right = self.table[:, LEFT:].max(0, initial=-1).tolist()
        if left >= 0:
            return {"masking": "local", "window": left + 1}
        return {"masking": "causal" if right >= 0 else "none"}

    @cached_property
    def key(self) -> tuple[int, bytes]:
        """Internal. Equal for masks with the same ranges; plans are cached under it."""
        return len(self), self.table.tobytes()


def _check_dense(mask: Tensor, rows: int, length: int) -> None:
    fits = mask.ndim == 4 and mask.shape[0] in (1, rows) and mask.shape[2] in (1, length) and mask.shape[3] == length
    if not fits:
        raise SpcoreError(
            f"The attention mask has shape {list(mask.shape)}. Pass [{rows}, 1 or heads, {length}, {length}]."
        )
    check_mask_values(mask)


def check_mask_values(mask: Tensor) -> None:
    """What any dense mask must be, whatever its shape."""
    if mask.requires_grad and torch.is_grad_enabled():
        raise SpcoreError("spcore computes no gradient for an attention mask. Pass mask.detach().")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise SpcoreError(f"A dense attention mask must be bool or additive float, not {mask.dtype}. Convert it.")


class _Scan(NamedTuple):
    """The ranges of a dense mask, whether it hides keys inside them, and whether it adds a non-zero bias to any."""

    lo: np.ndarray
    hi: np.ndarray
    has_holes: bool
    has_bias: bool


def _scan_dense(mask: Tensor, hidden_value: float) -> _Scan:
    """Read `[batch size, heads, length, length]` a strip of queries at a time, so that no temporary is that large."""
    batch_size, heads, _, length = mask.shape
    queries_at_once = max(_SCAN_ELEMENTS // (heads * length), 1)
    starts, stops = [], []
    has_holes = has_bias = False
    for row in range(batch_size):
        for strip in mask[row].split(queries_at_once, dim=1):
            visible = strip > hidden_value
            in_any_head = visible.any(0).to(torch.uint8)  # argmax takes no bools
            start = in_any_head.argmax(-1)
            stop = torch.where(in_any_head.any(-1).bool(), length - in_any_head.flip(-1).argmax(-1), start)
            if not has_holes:
                has_holes = bool((visible.sum(-1) != stop - start).any())
            if not has_bias and mask.dtype != torch.bool:
                has_bias = bool((visible & (strip != 0)).any())
            starts.append(start + row * length)
            stops.append(stop + row * length)
    return _Scan(torch.cat(starts).cpu().numpy(), torch.cat(stops).cpu().numpy(), has_holes, has_bias)


def _steps(ends: np.ndarray) -> np.ndarray:
    """A byte for each step from one query's end of range to the next one's: 0, 1, or 2 for any other."""
    steps = np.empty(len(ends) - 1, dtype=np.uint8)
    for start in range(0, len(steps), _CACHED_ELEMENTS):
        some_ends = ends[start : start + _CACHED_ELEMENTS + 1]
        some_steps = steps[start : start + _CACHED_ELEMENTS]
        differences = np.subtract(some_ends[1:], some_ends[:-1], dtype=np.int64)
        some_steps[:] = differences
        some_steps[differences.view(np.uint64) > 1] = 2  # unsigned, a step back is large too
    return steps


def _combine(
    first: Pointwise | None, second: Pointwise | None, how: Callable[[Tensor, Tensor], Tensor]
) -> Pointwise | None:
    if first is None:
        return second
    if second is None:
        return first
    return lambda head, query, key: how(first(head, query, key), second(head, query, key))
