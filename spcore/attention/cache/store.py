"""Cached tokens, dealt round-robin: position `p` of every batch row lives on rank `p % ranks`.

So the ranks stay level however the cache grows, inside a sliding window too, and a range of positions is a range of
each rank's entries.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcore.distributed import runs
from spcore.distributed.collectives import connect
from spcore.distributed.layout import Layout

_SPARE = 32  # room for one more entry in this many, so that a decoding step seldom copies the store
_LEAST_SPARE_ON_HOST, _LEAST_SPARE_ON_DEVICE = 16, 128  # entries


class Store:
    """This rank's entries for positions `start .. stop`. Each entry is `[heads, size]`.

    buffer: `[heads, rows, capacity, size]`. flat: a view of it as `[rows * capacity, heads, size]`.
    """

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        self.start = self.stop = 0
        self._keep(torch.empty(0, 0, 0, 0))
        self._base = 0  # the entry in the buffer's first slot

    def __getstate__(self) -> dict[str, Any]:
        """Not every way of copying keeps a view and its base together."""
        return {name: value for name, value in vars(self).items() if name != "flat"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._keep(self.buffer)

    def before(self, position: Any) -> Any:
        """How many of the positions before `position` are this rank's."""
        return (position - self.rank + self.ranks - 1) // self.ranks

    @property
    def live(self) -> Tensor:
        """`[rows, heads, entries, size]`."""
        return self.buffer[:, :, self._slots(self.start, self.stop)].transpose(0, 1)

    def slot(self, row: Any, position: Any) -> Any:
        """Where in `flat` this rank's first entry at or after a position is."""
        return row * self.capacity + self.before(position) - self._base

    def numbers(self, length: int) -> Tensor:
        """The token number of each slot of `flat`, in rows of `length`; -1 for a spare slot."""
        _, rows, capacity, _ = self.buffer.shape
        positions = (torch.arange(capacity, device=self.buffer.device) + self._base) * self.ranks + self.rank
        offsets = torch.arange(rows, device=self.buffer.device)[:, None] * length
        return torch.where((self.start <= positions) & (positions < self.stop), positions + offsets, -1).flatten()

    def append(self, local: Tensor, layout: Layout, rows: int, keep_from: int = 0) -> Callable[[], None]:
        """Take in new tokens `[layout.rows, heads, size]`, sending each to its rank. A collective, which the
        returned function ends.

        A layout of one rank means that every rank holds all the new tokens. Positions before `keep_from` are dropped.
        """
        count, past = layout.total // rows, self.stop
        self.start = max(self.start, keep_from)
        self._reserve(local, rows, past + count)
        self.stop, first = past + count, max(past, self.start)
        if layout.size == 1 and count == 1:
            if past % self.ranks == self.rank and past >= self.start:
                self.buffer.select(2, self.before(past) - self._base).copy_(local.detach().transpose(0, 1))
            return lambda: None
        local = local.detach()
        if layout.size == 1:
            mine = local.unflatten(0, (rows, count))[:, first - past + (self.rank - first) % self.ranks :: self.ranks]
            self.buffer[:, :, self._slots(first, self.stop)] = mine.permute(2, 0, 1, 3)
            return lambda: None
        tokens = [np.divmod(runs.numbers(theirs), count) for theirs in layout.runs]
        homes = [np.where(new + past >= first, (new + past) % self.ranks, -1) for _, new in tokens]
        sends = {rank: local[_index(np.flatnonzero(homes[self.rank] == rank), local)] for rank in range(self.ranks)}
        own = sends.pop(self.rank)
        arrivals = {rank: own.new_empty(int((homes[rank] == self.rank).sum()), *own.shape[1:]) for rank in sends}
        connect(layout.group, local.device)
        transfer = layout.group.transfer(sends, arrivals)

        def finish() -> None:
            transfer.wait()
            for rank, entries in {**arrivals, self.rank: own}.items():
                row, new = (column[homes[rank] == self.rank] for column in tokens[rank])
                self.flat[_index(self.slot(row, new + past), local)] = entries

        return finish

    def forget(self, position: int) -> None:
        """Drop the positions before this one, and free their room once that is worth a copy."""
        self.start = max(self.start, position)
        if self.before(self.start) - self._base > _spare(self.buffer, self.capacity):
            self._reallocate(self.flat, self.buffer.shape[1], self.stop)

    def select_rows(self, rows: Tensor) -> None:
        rows = rows.to(self.buffer.device, non_blocking=rows.is_cpu)
        if self.buffer.is_cpu:
            self._keep(self.buffer.index_select(1, rows))
        else:  # in the order that `_zeros` gives
            self._keep(self.buffer.permute(1, 2, 0, 3).index_select(0, rows).permute(2, 0, 1, 3))

    def _keep(self, buffer: Tensor) -> None:
        heads, rows, self.capacity, size = buffer.shape
        head_stride, _, entry_stride, _ = buffer.stride()
        self.buffer = buffer
        self.flat = buffer.as_strided((rows * self.capacity, heads, size), (entry_stride, head_stride, 1))

    def _slots(self, start: int, stop: int) -> slice:
        return slice(self.before(start) - self._base, self.before(stop) - self._base)

    def _reserve(self, like: Tensor, rows: int, stop: int) -> None:
        frozen = self.buffer.is_inference() and not torch.is_inference_mode_enabled()
        if not self.stop or frozen or self.buffer.dtype != like.dtype or self.before(stop) - self._base > self.capacity:
            self._reallocate(like, rows, stop)

    def _reallocate(self, like: Tensor, rows: int, stop: int) -> None:
        kept = self.buffer[:, :, self._slots(self.start, self.stop)] if self.start < self.stop else None
        self._base = self.before(self.start)
        needed = self.before(stop) - self._base
        self._keep(_zeros(like, rows, needed + _spare(like, needed)))
        if kept is not None:
            self.buffer[:, :, : kept.shape[2]] = kept


def _spare(like: Tensor, entries: int) -> int:
    return max(entries // _SPARE, _LEAST_SPARE_ON_HOST if like.is_cpu else _LEAST_SPARE_ON_DEVICE)


def _zeros(like: Tensor, rows: int, capacity: int) -> Tensor:
    """`[heads, rows, capacity, size]`. A CPU reads fastest head by head; fused ops take a token's heads together."""
    _, heads, size = like.shape
    if like.is_cpu:
        return like.new_zeros(heads, rows, capacity, size)
    return like.new_zeros(rows, capacity, heads, size).permute(2, 0, 1, 3)


def _index(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(values).to(like.device, non_blocking=True)
