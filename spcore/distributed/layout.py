"""Which rank holds which tokens."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from spcore.distributed import collectives, runs
from spcore.distributed.collectives import Columns, Route
from spcore.distributed.group import Group
from spcore.distributed.runs import RowCache, Runs


class Layout:
    """An assignment of tokens `0 .. total` to ranks. Token `s` of batch row `b` has the number `b * S + s`.

    `runs[rank]` lists a rank's tokens as sorted `(start, stop)` pairs, and its shard holds them in that order on
    dimension 0. A rank without tokens holds one dummy row, so that it runs the same code and collectives as the
    others; nothing reads that row. The methods that move data are differentiable collectives: every rank calls
    them, and uses their result, in the same order.
    """

    def __init__(self, group: Group, owned: Sequence[Runs]) -> None:
        self.group = group
        self.runs = tuple(owned)
        self.rank, self.size = group.rank, group.size
        self.counts = tuple(runs.count(mine) for mine in self.runs)
        self.total = sum(self.counts)
        self._mine = RowCache(self.runs[self.rank] or ((0, 1),))

    @classmethod
    def contiguous(cls, group: Group, total: int) -> Layout:
        return cls(group, [runs.union([bounds]) for bounds in runs.even_bounds(total, group.size)])

    @property
    def rows(self) -> int:
        """The length of this rank's shard, a dummy row included."""
        return self._mine.count

    def tokens(self, device: torch.device) -> Tensor:
        """The token number of each row of this rank's shard."""
        return self._mine.numbers(device)

    def split(self, whole: Tensor) -> Tensor:
        """`[total, ...]` -> `[rows, ...]`: a copy, so that the whole tensor can be freed. No traffic."""
        return whole if self.size == 1 else whole.index_select(0, self.tokens(whole.device))

    def gather(self, local: Tensor) -> Tensor:
        """`[rows, ...]` -> `[total, ...]`, on every rank."""
        return local if self.size == 1 else collectives.pull(local, self.everything)

    def fetch(self, local: Tensor, wanted: Sequence[Runs]) -> Tensor:
        """`[rows, ...]` -> the tokens `wanted[rank]`, in order. Every rank passes the wishes of all ranks."""
        return collectives.pull(local, Route(self.group, self.runs, wanted))

    def tokens_to_columns(self, local: Tensor, columns: Columns) -> Tensor:
        """`[rows, C, ...]` -> `[total, len(columns[rank]), ...]`. Ranks' columns may overlap, or be empty."""
        return collectives.pull(local, self.everything, columns)

    def columns_to_tokens(self, whole: Tensor, columns: Columns, width: int) -> Tensor:
        """`[total, len(columns[rank]), ...]` -> `[rows, width, ...]`. Overlapping columns are summed."""
        return collectives.push(whole, self.everything, columns, width)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of a tensor of one shape over the ranks."""
        return collectives.sum_over_ranks(tensor, self.group)

    def merged(self, factor: int) -> Layout:
        """The layout after each `factor` consecutive tokens have become one."""
        return Layout(self.group, [tuple((a // factor, b // factor) for a, b in mine) for mine in self.runs])

    @cached_property
    def everything(self) -> Route:
        return Route(self.group, self.runs, [runs.union([(0, self.total)])] * self.size)
