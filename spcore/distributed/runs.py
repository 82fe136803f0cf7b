"""Sets of token numbers, as sorted and disjoint half-open runs."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

Runs = tuple[tuple[int, int], ...]
Rows = slice | Tensor
_index_runs = WeakIdKeyDictionary()  # what each tensor from `index` holds, so that nobody has to read it back


def union(runs: Iterable[tuple[int, int]]) -> Runs:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(runs):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], stop))
        elif start < stop:
            merged.append((start, stop))
    return tuple(merged)


def intersection(first: Runs, second: Runs) -> Runs:
    common, i, j = [], 0, 0
    while i < len(first) and j < len(second):
        start, stop = max(first[i][0], second[j][0]), min(first[i][1], second[j][1])
        if start < stop:
            common.append((start, stop))
        if first[i][1] <= second[j][1]:
            i += 1
        else:
            j += 1
    return tuple(common)


def count(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)


def even_bounds(total: int, parts: int) -> list[tuple[int, int]]:
    """Cut `range(total)` into consecutive parts whose sizes differ by at most one, the larger first."""
    size, extra = divmod(total, parts)
    return list(pairwise(part * size + min(part, extra) for part in range(parts + 1)))


def numbers(runs: Runs) -> np.ndarray:
    """The members, in order."""
    starts, stops = np.array(runs, dtype=np.int64).reshape(-1, 2).T
    sizes = stops - starts
    return np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())


def distinct(values: np.ndarray) -> np.ndarray:
    """`np.unique`, at a fraction of its cost for a few integers."""
    ordered = np.sort(values)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def from_numbers(members: np.ndarray) -> Runs:
    """The inverse of `numbers`."""
    if not len(members):
        return ()
    breaks = np.flatnonzero(np.diff(members) != 1)
    starts, lasts = members[np.r_[0, breaks + 1]], members[np.r_[breaks, -1]]
    return tuple(zip(starts.tolist(), (lasts + 1).tolist(), strict=True))


def positions(part: Runs, whole: Runs) -> Runs:
    """Where the members of `part` stand among those of `whole`, which holds them all."""
    found, index, offset = [], 0, 0
    for start, stop in part:
        while whole[index][1] <= start:
            offset += whole[index][1] - whole[index][0]
            index += 1
        first = offset + start - whole[index][0]
        found.append((first, first + stop - start))
    return union(found)


def rows(runs: Runs, device: torch.device) -> Rows:
    """An index for the members: a slice where one will do."""
    if len(runs) <= 1:
        return slice(*runs[0]) if runs else slice(0, 0)
    return index(runs, device)


def index(runs: Runs, device: torch.device) -> Tensor:
    """The members, uploaded without waiting for the device."""
    # Plans outlive calls: an index made during inference must still serve a later backward pass.
    with torch.inference_mode(False):
        tensor = torch.from_numpy(numbers(runs)).to(device, non_blocking=True)
    _index_runs[tensor] = runs
    return tensor


def behind(rows: Rows, total: int) -> Runs | None:
    """The runs that `rows` picks out of `total`; None if only the device knows."""
    if isinstance(rows, Tensor):
        return _index_runs.get(rows)
    start, stop, step = rows.indices(total)
    return ((start, stop),) if step == 1 else None


def take(tensor: Tensor, index: Rows) -> Tensor:
    return tensor[index] if isinstance(index, slice) else tensor.index_select(0, index)


def put_rows(tensor: Tensor, index: Rows, values: Tensor) -> None:
    tensor[index] = values if isinstance(index, slice) else values.to(tensor.dtype)


def add_rows(tensor: Tensor, index: Rows, values: Tensor) -> None:
    if isinstance(index, slice):
        tensor[index].add_(values)
    else:
        tensor.index_add_(0, index, values.to(tensor.dtype))


class RowCache:
    """`rows`, made once for each device, so that layers after the first copy nothing from the host."""

    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self.count = count(runs)
        self._numbers: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Rows:
        if len(self.runs) > 1:
            return self.numbers(device)
        return rows(self.runs, device)

    def numbers(self, device: torch.device) -> Tensor:
        if device not in self._numbers:
            self._numbers[device] = index(self.runs, device)
        return self._numbers[device]
