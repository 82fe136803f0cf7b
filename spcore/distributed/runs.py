"""Sets of token numbers, kept as runs, and the indices that pick such sets out of a tensor."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

Runs = tuple[tuple[int, int], ...]
"""A set of token numbers, as sorted, disjoint and half-open `(start, stop)` pairs."""

Rows = slice | Tensor
"""An index into dimension 0 of a tensor: a slice, or an int64 tensor on the same device."""

_runs_of_index = WeakIdKeyDictionary()  # what each tensor from `index` holds, so that nobody has to read it back


# Sets


def span(start: int, stop: int) -> Runs:
    """The numbers `start .. stop`, which may be none."""
    return ((start, stop),) if start < stop else ()


def union(runs: Iterable[tuple[int, int]]) -> Runs:
    """The set of these pairs, which may come in any order, overlap or be empty."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(runs):
        if merged and start <= merged[-1][1]:
            last_start, last_stop = merged[-1]
            merged[-1] = (last_start, max(last_stop, stop))
        elif start < stop:
            merged.append((start, stop))
    return tuple(merged)


def intersection(first: Runs, second: Runs) -> Runs:
    common = []
    i = j = 0
    while i < len(first) and j < len(second):
        first_start, first_stop = first[i]
        second_start, second_stop = second[j]
        start, stop = max(first_start, second_start), min(first_stop, second_stop)
        if start < stop:
            common.append((start, stop))
        if first_stop <= second_stop:
            i += 1
        else:
            j += 1
    return tuple(common)


def count(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)


def even_bounds(total: int, parts: int) -> list[tuple[int, int]]:
    """Cut `range(total)` into consecutive parts whose sizes differ by at most one, the larger first."""
    size, larger_parts = divmod(total, parts)
    edges = [part * size + min(part, larger_parts) for part in range(parts + 1)]
    return list(pairwise(edges))


def even_parts(total: int, parts: int) -> list[Runs]:
    """`even_bounds`, with each part as a set."""
    return [span(start, stop) for start, stop in even_bounds(total, parts)]


def positions(part: Runs, whole: Runs) -> Runs:
    """Where the members of `part` stand among those of `whole`, which holds them all.

    These are their rows in a tensor that holds `whole`: `(11, 13)` stands at `(3, 5)` among `(0, 2), (10, 20)`.
    """
    found = []
    run = 0
    members_before_run = 0
    for start, stop in part:
        while whole[run][1] <= start:
            members_before_run += whole[run][1] - whole[run][0]
            run += 1
        first = members_before_run + start - whole[run][0]
        found.append((first, first + stop - start))
    return union(found)


# To and from arrays


def numbers(runs: Runs) -> np.ndarray:
    """The members, in order, as int64."""
    starts, stops = np.array(runs, dtype=np.int64).reshape(-1, 2).T
    sizes = stops - starts
    members_before = sizes.cumsum() - sizes
    # Within a run, a member and its place in the result differ by a constant.
    return np.repeat(starts - members_before, sizes) + np.arange(sizes.sum())


def from_numbers(members: np.ndarray) -> Runs:
    """The inverse of `numbers`. The members must be sorted and distinct."""
    if len(members) == 0:
        return ()
    before_gaps = np.flatnonzero(np.diff(members) != 1)
    starts = members[np.r_[0, before_gaps + 1]]
    stops = members[np.r_[before_gaps, -1]] + 1
    return tuple(zip(starts.tolist(), stops.tolist(), strict=True))


def distinct(values: np.ndarray) -> np.ndarray:
    """`np.unique`, at a fraction of its cost for a few integers."""
    ordered = np.sort(values)
    is_new = ordered[1:] != ordered[:-1]
    return np.concatenate([ordered[:1], ordered[1:][is_new]])


# Indexing tensors


def rows(runs: Runs, device: torch.device) -> Rows:
    """An index for the members: a slice where one will do."""
    if len(runs) > 1:
        return index(runs, device)
    return slice(*runs[0]) if runs else slice(0, 0)


def index(runs: Runs, device: torch.device) -> Tensor:
    """The members as a tensor, uploaded without waiting for the device."""
    # Plans outlive calls: an index made during inference must still serve a later backward pass.
    with torch.inference_mode(False):
        tensor = torch.from_numpy(numbers(runs)).to(device, non_blocking=True)
    _runs_of_index[tensor] = runs
    return tensor


def from_rows(rows: Rows, total: int) -> Runs | None:
    """The runs that `rows` picks out of `total` rows; None if only the device knows."""
    if isinstance(rows, Tensor):
        return _runs_of_index.get(rows)
    start, stop, step = rows.indices(total)
    return ((start, stop),) if step == 1 else None


def take(tensor: Tensor, index: Rows) -> Tensor:
    """`tensor[index]`: a view for a slice, and otherwise a copy."""
    return tensor[index] if isinstance(index, slice) else tensor.index_select(0, index)


def put_rows(tensor: Tensor, index: Rows, values: Tensor) -> None:
    """`tensor[index] = values`, of any dtype."""
    tensor[index] = values if isinstance(index, slice) else values.to(tensor.dtype)


def add_rows(tensor: Tensor, index: Rows, values: Tensor) -> None:
    """`tensor[index] += values`, of any dtype. A row that the index repeats gets each of its values."""
    if isinstance(index, slice):
        tensor[index].add_(values)
    else:
        tensor.index_add_(0, index, values.to(tensor.dtype))


class RowCache:
    """Runs with their index, made once for each device, so that layers after the first upload nothing."""

    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self.count = count(runs)
        self._numbers: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Rows:
        """An index for the members: a slice where one will do."""
        if len(self.runs) > 1:
            return self.numbers(device)
        return rows(self.runs, device)

    def numbers(self, device: torch.device) -> Tensor:
        """The members as a tensor."""
        if device not in self._numbers:
            self._numbers[device] = index(self.runs, device)
        return self._numbers[device]
