"""A store that holds once what the prompts of several batch rows have in common, at the same positions."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcore.attention.cache.store import Numbers, Store
from spcore.distributed import runs
from spcore.distributed.collectives import Route, pull
from spcore.distributed.layout import Layout

# The columns of `SharedPrompts.branches`.
_FIRST_ENTRY, _STOP_ENTRY, _TO_SLOTS = range(3)


@dataclass(frozen=True)
class SharedPrompts:
    """Where the prompts' distinct tokens are stored. As in any store, position `p` is on rank `p % ranks`.

    Attributes:
        route: Brings each rank the nodes that it stores. A node at several positions is stored for each.
        places: For each of this rank's stored tokens, its row among those nodes.
        positions: For each of those, its position.
        branches: `[batch, depth, 3]`. A branch is a range of a batch row's entries whose slots are consecutive: the
            first entry, the one after the last, and what to add to get the slots. Rows with fewer have empty ones.
        length: Of the prompts.
        keep_from: The first position that a later query may see.
    """

    route: Route
    places: np.ndarray
    positions: np.ndarray
    branches: np.ndarray
    length: int
    keep_from: int

    @classmethod
    def of(cls, nodes: np.ndarray, layout: Layout, keep_from: int) -> SharedPrompts:
        """`nodes [batch, length]` are equal for tokens with the same keys, and `layout` says who holds those."""
        group = layout.group
        batch_size, length = nodes.shape
        kept = np.arange(min(keep_from, length - 1), length)
        names = (nodes[:, kept] * length + kept).ravel()
        _, firsts, kinds = np.unique(names, return_index=True, return_inverse=True)

        # Number them rank by rank, and there in the order of the batch.
        positions = kept[firsts % len(kept)]
        homes = positions % group.size
        order = np.lexsort((firsts, homes))
        bounds = np.searchsorted(homes[order], np.arange(group.size + 1)).tolist()
        stored_nodes = names[firsts[order]] // length
        wanted = [runs.distinct(stored_nodes[start:stop]) for start, stop in pairwise(bounds)]
        route = Route(group, layout.runs, [runs.from_numbers(theirs) for theirs in wanted])
        own = slice(bounds[group.rank], bounds[group.rank + 1])

        is_own = kept % group.size == group.rank
        slots = np.argsort(order)[kinds].reshape(batch_size, -1)[:, is_own] - own.start
        branches = _branches(slots, kept[is_own] // group.size)
        places = np.searchsorted(wanted[group.rank], stored_nodes[own])
        return cls(route, places, positions[order][own], branches, length, keep_from)


def _branches(slots: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """From `slots [batch, len(entries)]`."""
    by_row = []
    for shifts in slots - entries:
        starts = np.flatnonzero(np.diff(shifts, prepend=shifts[:1] - 1))
        lasts = np.r_[starts[1:], len(entries)][: len(starts)] - 1
        by_row.append(np.stack([entries[starts], entries[lasts] + 1, shifts[starts]], axis=1))
    branches = np.zeros((len(by_row), max(map(len, by_row)), 3), dtype=np.int64)
    for row, found in enumerate(by_row):
        branches[row, : len(found)] = found
    return branches


class SharedStore(Store):
    """`flat` begins with the prompts' distinct entries. `buffer` follows, and has only the positions from `fork` on."""

    def __init__(self, prompts: SharedPrompts, local: Tensor) -> None:
        """`local [n, heads, size]` has this rank's nodes. A collective."""
        places = torch.from_numpy(prompts.places).to(local.device, non_blocking=True)
        self._prompt = pull(local.detach(), prompts.route).index_select(0, places)
        self._positions = prompts.positions
        self._set_branches(prompts.branches)
        self.rank, self.ranks = prompts.route.group.rank, prompts.route.group.size
        self.start = prompts.keep_from
        self.fork = self.stop = prompts.length
        self._reallocate(local, len(prompts.branches), self.stop)

    def __getstate__(self) -> dict[str, Any]:
        """Both are views of `flat`, which `__setstate__` makes anew."""
        return {**super().__getstate__(), "_prompt": self._prompt.clone(), "buffer": self.buffer.clone()}

    @property
    def live(self) -> Tensor:
        """The batch rows have no entries of their own to show, so all are in one: `[1, heads, entries, size]`."""
        is_live = (self.start <= self._positions) & (self._positions < min(self.fork, self.stop))
        prompt = self._prompt[torch.from_numpy(is_live).to(self._prompt.device)]
        later = self.buffer[:, :, self._slots(self._first_in_buffer, max(self.stop, self._first_in_buffer))]
        return torch.cat([prompt.transpose(0, 1), later.flatten(1, 2)], dim=1)[None]

    def slot(self, row: Numbers, position: Numbers) -> Numbers:
        """For positions from `fork` on."""
        return super().slot(row, position) + len(self._prompt)

    def ranges(self, row: np.ndarray, lo: np.ndarray, hi: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        first_entries, stop_entries = self.before(lo), self.before(np.minimum(hi, self.fork))
        ranges = []
        for branch in self._branches[row].transpose(1, 2, 0):
            first = np.maximum(first_entries, branch[_FIRST_ENTRY]) + branch[_TO_SLOTS]
            stop = np.minimum(stop_entries, branch[_STOP_ENTRY]) + branch[_TO_SLOTS]
            ranges.append((first, np.where(stop > first, stop, first)))
        return [*ranges, *super().ranges(row, np.maximum(lo, self.fork), hi)]

    def numbers(self, length: int) -> Tensor:
        """An entry of the prompts has its number in the first batch row, whichever rows it serves."""
        positions = torch.from_numpy(self._positions).to(self.flat.device, non_blocking=True)
        return torch.cat([positions, super().numbers(length)])

    def append(self, local: Tensor, layout: Layout, batch_size: int, keep_from: int = 0) -> Callable[[], None]:
        if self.stop < self.fork:  # it has been cropped, and the rows go their own ways from there
            self.fork = self.stop
            if not self.stop:
                self._prompt, self._positions = local.detach()[:0], self._positions[:0]
                self._set_branches(np.zeros((batch_size, 0, 3), dtype=np.int64))
            self._reallocate(local, batch_size, self.stop)
        return super().append(local, layout, batch_size, keep_from)

    def select_rows(self, rows: Tensor) -> None:
        self._set_branches(self._branches[rows.cpu().numpy()])
        selected = self.buffer.index_select(1, rows.to(self.buffer.device, non_blocking=rows.is_cpu))
        if selected.shape == self.buffer.shape and not self._is_read_only:
            self.buffer.copy_(selected)  # a step of beam search leaves the prompts where they are
        else:
            self._set_buffer(selected)

    @property
    def _first_in_buffer(self) -> int:
        return max(self.start, self.fork)

    def _set_branches(self, branches: np.ndarray) -> None:
        self._branches = branches
        self.arrangement: Hashable = (len(self._prompt), branches.tobytes())

    def _set_buffer(self, buffer: Tensor) -> None:
        """Copies it, and the prompts, into one tensor. That is ordered in memory as a plain store's buffer is."""
        heads, batch_size, capacity, size = buffer.shape
        shared = len(self._prompt)
        slots = shared + batch_size * capacity
        if buffer.is_cpu:
            flat = buffer.new_empty(heads, slots, size).transpose(0, 1)
        else:
            flat = buffer.new_empty(slots, heads, size)
        flat[:shared] = self._prompt
        self.flat = flat
        self._prompt = flat[:shared]
        self.buffer = flat[shared:].unflatten(0, (batch_size, capacity)).permute(2, 0, 1, 3).copy_(buffer)
        self.capacity = capacity
        self.entry_shape = (heads, size)
