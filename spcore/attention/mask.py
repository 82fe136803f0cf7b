"""Masks as a range of keys for each query, in token numbers over the whole batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcore.attention.tiles import Tile
from spcore.errors import SpcoreError

# f(head, query, key), on index tensors that broadcast against each other
Pointwise = Callable[[Tensor, Tensor, Tensor], Tensor]
_SCAN_ELEMENTS = 1 << 22
_CACHED_ELEMENTS = 1 << 15


@dataclass(frozen=True, eq=False)
class Mask:
    """Query `i` sees the keys `lo[i] .. hi[i]` (half-open), or none if that range is empty.

    Within the ranges, `allow(head, query, key)` may hide more, and `bias(head, query, key)` is added to the scores.
    Both are evaluated tile by tile, on token numbers, and take no gradient.
    """

    lo: np.ndarray
    hi: np.ndarray
    allow: Pointwise | None = None
    bias: Pointwise | None = None

    @classmethod
    def sequences(cls, lengths: Sequence[int] | np.ndarray, *, causal: bool, window: int | None = None) -> Mask:
        """Sequences that follow each other and never see each other. A `window` limits the past."""
        sizes = np.asarray(lengths, dtype=np.int64)
        stops = sizes.cumsum()
        lo, after = np.repeat(stops - sizes, sizes), np.arange(1, sizes.sum() + 1)
        return cls(
            lo if window is None else np.maximum(lo, after - window), after if causal else np.repeat(stops, sizes)
        )

    @classmethod
    def dense(cls, mask: Tensor, rows: int, length: int) -> Mask:
        """From a bool or additive `[rows or 1, heads or 1, length or 1, length]`, as sdpa reads it.

        The lowest finite value hides a key, as minus infinity does. A mask that is only ranges becomes only ranges.
        """
        if (
            mask.ndim != 4
            or mask.shape[0] not in (1, rows)
            or mask.shape[2] not in (1, length)
            or mask.shape[3] != length
        ):
            raise SpcoreError(
                f"The attention mask has shape {list(mask.shape)}. Pass [{rows}, 1 or heads, {length}, {length}]."
            )
        if mask.requires_grad and torch.is_grad_enabled():
            raise SpcoreError("spcore computes no gradient for an attention mask. Pass mask.detach().")
        if mask.dtype != torch.bool and not mask.is_floating_point():
            raise SpcoreError(f"A dense attention mask must be bool or additive float, not {mask.dtype}. Convert it.")
        mask = mask.expand(rows, -1, length, -1)
        lowest = 0.0 if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        firsts, lasts, holes, values = [], [], False, False
        for row in range(rows):
            for strip in mask[row].split(max(_SCAN_ELEMENTS // (mask.shape[1] * length), 1), dim=1):
                visible = strip > lowest
                seen = visible.any(0).to(torch.uint8)
                first = seen.argmax(-1)
                last = torch.where(seen.any(-1).bool(), length - seen.flip(-1).argmax(-1), first)
                holes = holes or bool((visible.sum(-1) != last - first).any())
                values = values or (mask.dtype != torch.bool and bool((visible & (strip != 0)).any()))
                firsts.append(first + row * length)
                lasts.append(last + row * length)

        def entry(head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return mask[query // length, head if mask.shape[1] > 1 else 0, query % length, key % length]

        return cls(
            torch.cat(firsts).cpu().numpy(),
            torch.cat(lasts).cpu().numpy(),
            (lambda head, query, key: entry(head, query, key) > lowest) if holes else None,
            entry if values else None,
        )

    def __len__(self) -> int:
        return len(self.lo)

    def __and__(self, other: Mask) -> Mask:
        return Mask(
            np.maximum(self.lo, other.lo),
            np.minimum(self.hi, other.hi),
            _combine(self.allow, other.allow, torch.logical_and),
            _combine(self.bias, other.bias, torch.add),
        )

    def with_bias(self, bias: Pointwise) -> Mask:
        return replace(self, bias=_combine(self.bias, bias, torch.add))

    def with_keys(self, valid: Tensor) -> Mask:
        """Hide the keys where the bool `valid[token]` is false. Padding at a range's ends only shrinks it."""
        flags = valid.cpu().numpy()
        if flags.all():
            return self
        kept = np.r_[np.flatnonzero(flags), len(flags)]
        before = np.r_[0, flags.cumsum()]
        first, last = before[self.lo], before[np.maximum(self.hi, self.lo)]
        lo = kept[first]
        hi = np.where(last > first, kept[last - 1] + 1, lo)
        valid = valid.clone()  # the caller may reuse the buffer before the backward pass
        holes = (lambda head, query, key: valid[key]) if (hi - lo != last - first).any() else None
        return Mask(lo, hi, _combine(self.allow, holes, torch.logical_and), self.bias)

    @cached_property
    def widths(self) -> np.ndarray:
        """How many keys are in each query's range."""
        widths = self.hi - self.lo
        return np.maximum(widths, 0, out=widths)

    @cached_property
    def work(self) -> np.ndarray:
        """The sum of the widths before each token, and before the end."""
        work = np.zeros(len(self) + 1, dtype=np.int64)
        rest = work[1:]  # filled in place: planning's time goes mostly into fresh memory
        np.maximum(np.subtract(self.hi, self.lo, out=rest), 0, out=rest).cumsum(out=rest)
        return work

    @cached_property
    def tiles(self) -> tuple[Tile, ...]:
        """The ranges, exactly, as tiles in query order: one for each stretch in which both ends move evenly."""
        if not len(self):
            return ()
        seen, d_lo, d_hi = self.hi > self.lo, _steps(self.lo), _steps(self.hi)
        even = ((d_lo | d_hi) <= 1) & seen[1:] & seen[:-1]
        slope = d_lo * 2 + d_hi
        cut = ~even & (seen[1:] | seen[:-1])
        cut[1:] |= even[1:] & even[:-1] & (slope[1:] != slope[:-1])
        edges = np.flatnonzero(cut)
        first, last = np.r_[0, edges + 1], np.r_[edges, len(self) - 1]
        first, last = first[seen[first]], last[seen[first]]
        columns = (first, last + 1, self.lo[first], self.lo[last], self.hi[first], self.hi[last])
        return tuple(
            Tile(q0, q1, lo0, hi1, None if lo0 == lo1 else hi1 - lo1 - 1, None if hi0 == hi1 else 0)
            for q0, q1, lo0, lo1, hi0, hi1 in zip(*(column.tolist() for column in columns), strict=True)
        )

    @cached_property
    def table(self) -> np.ndarray:
        """The tiles as `[tiles, 6]`, with -1 for None."""
        rows = [(*t[:4], -1 if t.left is None else t.left, -1 if t.right is None else t.right) for t in self.tiles]
        return np.array(rows, dtype=np.int64).reshape(-1, 6)

    @cached_property
    def nearest_config(self) -> dict[str, Any]:
        """The `masking` and `window` of the `AttentionConfig` that comes nearest. Kernels go by the tiles."""
        left, right = self.table[:, 4:].max(0, initial=-1).tolist()
        if self.allow is not None:
            return {"masking": "asymmetric"}
        if left >= 0:
            return {"masking": "local", "window": left + 1}
        return {"masking": "causal" if right >= 0 else "none"}

    @cached_property
    def key(self) -> tuple[int, bytes]:
        """Equal for masks with the same ranges; plans are cached under it."""
        return len(self), self.table.tobytes()


def _steps(ends: np.ndarray) -> np.ndarray:
    """A byte for each step from one query's end to the next one's: 0, 1, or 2 for any other."""
    steps = np.empty(len(ends) - 1, dtype=np.uint8)
    for start in range(0, len(steps), _CACHED_ELEMENTS):
        some, into = ends[start : start + _CACHED_ELEMENTS + 1], steps[start : start + _CACHED_ELEMENTS]
        into[:] = part = np.subtract(some[1:], some[:-1], dtype=np.int64)
        into[part.view(np.uint64) > 1] = 2  # a step back becomes large
    return steps


def _combine(first: Pointwise | None, second: Pointwise | None, how: Callable[..., Tensor]) -> Pointwise | None:
    if first is None or second is None:
        return first or second
    return lambda head, query, key: how(first(head, query, key), second(head, query, key))
