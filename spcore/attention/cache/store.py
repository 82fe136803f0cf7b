"""Cached tokens, sharded round-robin: position `p` of every batch row lives on rank `p % ranks`.

So the ranks stay level however the cache grows, inside a sliding window too, and a range of positions is a range of
each rank's entries. A position counts all tokens of a batch row, an entry counts this rank's alone, and a slot is a
place in the buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from spcore.distributed import runs
from spcore.distributed.collectives import connect
from spcore.distributed.layout import Layout

Numbers = TypeVar("Numbers", int, np.ndarray, Tensor)

# The buffer has spare slots, so that a decoding step seldom copies it: one for so many entries, or else the least.
_ENTRIES_PER_SPARE = 32
_LEAST_SPARE_ON_CPU = 16
_LEAST_SPARE_ON_DEVICE = 128


class Store:
    """This rank's entries for the positions `start .. stop` of every batch row. Each entry is `[heads, size]`.

    Attributes:
        buffer: `[heads, batch, capacity, size]`.
        flat: A view of the buffer as `[batch * capacity, heads, size]`, which kernels read.
        capacity: The number of slots for each batch row.
        arrangement: Stores that differ in this have different `ranges`. None if each batch row has its own entries.
    """

    arrangement: Hashable = None

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank = rank
        self.ranks = ranks
        self.start = 0
        self.stop = 0
        self._set_buffer(torch.empty(0, 0, 0, 0))
        self._base = 0  # the entry in the buffer's first slot

    def __getstate__(self) -> dict[str, Any]:
        """Leave `flat` out: not every way of copying keeps a view and its base together."""
        return {name: value for name, value in vars(self).items() if name != "flat"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_buffer(self.buffer)

    def before(self, position: Numbers) -> Numbers:
        """How many of the positions before `position` are this rank's."""
        return (position - self.rank + self.ranks - 1) // self.ranks

    @property
    def live(self) -> Tensor:
        """The entries, without the spare slots: `[batch, heads, entries, size]`."""
        return self.buffer[:, :, self._slots(self.start, self.stop)].transpose(0, 1)

    def slot(self, row: Numbers, position: Numbers) -> Numbers:
        """Where in `flat` this rank's first entry at or after a position of a batch row is."""
        return row * self.capacity + self.before(position) - self._base

    def ranges(self, row: np.ndarray, lo: np.ndarray, hi: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """The slots for the positions `lo .. hi` of these batch rows, as one or more ranges for each."""
        return [(self.slot(row, lo), np.where(hi > lo, self.slot(row, hi), 0))]

    @property
    def numbering(self) -> tuple[object, ...]:
        """Stores on one rank that agree in this have the same `numbers`."""
        return self.buffer.shape[1:3], self.buffer.device, self._base, self.start, self.stop

    def numbers(self, length: int) -> Tensor:
        """The token number of each slot of `flat`, if batch rows have `length` tokens; -1 for a spare slot."""
        _, batch_size, capacity, _ = self.buffer.shape
        device = self.buffer.device
        positions = (torch.arange(capacity, device=device) + self._base) * self.ranks + self.rank
        row_starts = torch.arange(batch_size, device=device)[:, None] * length
        is_live = (self.start <= positions) & (positions < self.stop)
        return torch.where(is_live, positions + row_starts, -1).flatten()

    def append(self, local: Tensor, layout: Layout, batch_size: int, keep_from: int = 0) -> Callable[[], None]:
        """Start to take in the shard's new tokens `[n, heads, size]`. A collective, which the returned function ends.

        A layout of one rank means that every rank holds all the new tokens. Positions before `keep_from` are dropped.
        """
        past = self.stop
        count = layout.total // batch_size
        self.start = max(self.start, keep_from)
        self._reserve(local, batch_size, past + count)
        self.stop = past + count

        if layout.size > 1:
            return self._start_all_to_all(local.detach(), layout, past)
        if count > 1:
            self._copy_own_tokens(local.detach().unflatten(0, (batch_size, count)), past)
        elif past % self.ranks == self.rank and past >= self.start:  # a decoding step, in as few ops as can be
            self.buffer.select(2, self.before(past) - self._base).copy_(local.detach().transpose(0, 1))
        return _nothing_to_wait_for

    def forget(self, position: int) -> None:
        """Drop the positions before this one, and free their slots once that is worth a copy."""
        self.start = max(self.start, position)
        dropped = self.before(self.start) - self._base
        if dropped > _spare_slots(self.buffer, self.capacity):
            self._reallocate(self.flat, self.buffer.shape[1], self.stop)

    def select_rows(self, rows: Tensor) -> None:
        """Keep these batch rows, in this order, as beam search asks."""
        rows = rows.to(self.buffer.device, non_blocking=rows.is_cpu)
        if self.buffer.is_cpu:
            self._set_buffer(self.buffer.index_select(1, rows))
        else:  # keep the order in memory that `_new_buffer` gives
            self._set_buffer(self.buffer.permute(1, 2, 0, 3).index_select(0, rows).permute(2, 0, 1, 3))

    def _copy_own_tokens(self, new: Tensor, past: int) -> None:
        """Store this rank's share of all new tokens, `[batch, count, heads, size]`."""
        first_kept = max(past, self.start)
        first_own = first_kept + (self.rank - first_kept) % self.ranks
        own = new[:, first_own - past :: self.ranks]
        self.buffer[:, :, self._slots(first_kept, self.stop)] = own.permute(2, 0, 1, 3)

    def _start_all_to_all(self, local: Tensor, layout: Layout, past: int) -> Callable[[], None]:
        """Send each of the shard's tokens to the rank that stores it."""
        sends: dict[int, Tensor] = {}
        slots: dict[int, np.ndarray] = {}  # for the tokens that come from each rank
        for rank, owned in enumerate(layout.runs):
            rows, offsets = np.divmod(runs.numbers(owned), self.stop - past)
            positions = past + offsets
            homes = np.where(positions >= self.start, positions % self.ranks, -1)  # -1: dropped
            comes_here = homes == self.rank
            slots[rank] = self.slot(rows[comes_here], positions[comes_here])
            if rank == self.rank:
                sends = {home: local[_index(np.flatnonzero(homes == home), local)] for home in range(self.ranks)}

        own = sends.pop(self.rank)
        arrivals = {rank: own.new_empty(len(slots[rank]), *own.shape[1:]) for rank in sends}
        connect(layout.group, local.device)
        transfer = layout.group.transfer(sends, arrivals)

        def finish() -> None:
            transfer.wait()
            for rank, entries in {**arrivals, self.rank: own}.items():
                self.flat[_index(slots[rank], local)] = entries

        return finish

    def _set_buffer(self, buffer: Tensor) -> None:
        heads, batch_size, capacity, size = buffer.shape
        head_stride, _, entry_stride, _ = buffer.stride()
        self.buffer = buffer
        self.capacity = capacity
        self.entry_shape = (heads, size)
        self.flat = buffer.as_strided((batch_size * capacity, heads, size), (entry_stride, head_stride, 1))

    def _slots(self, start: int, stop: int) -> slice:
        """The slots, within a batch row, of this rank's entries for these positions."""
        return slice(self.before(start) - self._base, self.before(stop) - self._base)

    def _reserve(self, like: Tensor, batch_size: int, stop: int) -> None:
        """Make sure that the buffer can take entries like these, for the positions up to `stop`."""
        is_too_small = self.before(stop) - self._base > self.capacity
        if not self.stop or self._is_read_only or is_too_small or self.buffer.dtype != like.dtype:
            self._reallocate(like, batch_size, stop)

    @property
    def _is_read_only(self) -> bool:
        return self.buffer.is_inference() and not torch.is_inference_mode_enabled()

    @property
    def _first_in_buffer(self) -> int:
        return self.start

    def _reallocate(self, like: Tensor, batch_size: int, stop: int) -> None:
        first = self._first_in_buffer
        kept = self.buffer[:, :, self._slots(first, self.stop)] if first < self.stop else None
        self._base = self.before(first)
        needed = self.before(stop) - self._base
        self._set_buffer(_new_buffer(like, batch_size, needed + _spare_slots(like, needed)))
        if kept is not None:
            self.buffer[:, :, : kept.shape[2]] = kept


def _nothing_to_wait_for() -> None:
    pass


def _spare_slots(like: Tensor, entries: int) -> int:
    least = _LEAST_SPARE_ON_CPU if like.is_cpu else _LEAST_SPARE_ON_DEVICE
    return max(entries // _ENTRIES_PER_SPARE, least)


def _new_buffer(like: Tensor, batch_size: int, capacity: int) -> Tensor:
    """`[heads, batch, capacity, size]`. A CPU reads fastest head by head; fused ops take a token's heads together."""
    _, heads, size = like.shape
    if like.is_cpu:
        return like.new_zeros(heads, batch_size, capacity, size)
    return like.new_zeros(batch_size, capacity, heads, size).permute(2, 0, 1, 3)


def _index(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(values).to(like.device, non_blocking=True)
