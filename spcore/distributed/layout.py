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

_DUMMY_ROW: Runs = ((0, 1),)  # a copy of token 0


class Layout:
    """An assignment of the tokens `0 .. total` to ranks, and the collectives that move tensors between its shards.

    Token `s` of batch row `b` has the number `b * length + s`. A rank's shard holds its tokens in ascending order on
    dimension 0. A rank without tokens holds one dummy row, so that it runs the same code and collectives as the
    others; nothing reads that row.

    The methods that move data are differentiable collectives: every rank calls them, and uses their results, in the
    same order. A plugin gets a layout as `shard.layout`, or makes one with `contiguous`.

    Attributes:
        group: The ranks. Pass it to `contiguous`.
        rank: This rank's number in the group.
        size: The number of ranks.
        runs: For each rank, its tokens as sorted, half-open `(start, stop)` pairs.
        counts: For each rank, the number of its tokens. A dummy row is not counted.
        total: The number of tokens on all ranks together.
    """

    def __init__(self, group: Group, owned: Sequence[Runs]) -> None:
        self.group = group
        self.rank = group.rank
        self.size = group.size
        self.runs = tuple(owned)
        self.counts = tuple(runs.count(tokens) for tokens in self.runs)
        self.total = sum(self.counts)
        self._shard = RowCache(self.runs[self.rank] or _DUMMY_ROW)

    @classmethod
    def contiguous(cls, group: Group, total: int) -> Layout:
        """A layout that gives each rank one stretch of tokens. Their sizes differ by at most one, the larger first.

        Args:
            group: The `group` of another layout.
            total: The number of tokens.
        """
        return cls(group, runs.even_parts(total, group.size))

    @property
    def rows(self) -> int:
        """The length of this rank's shard: its number of tokens, or 1 for a dummy row. Not a batch size."""
        return self._shard.count

    def tokens(self, device: torch.device) -> Tensor:
        """The token number of each row of this rank's shard, as int64 `[rows]`. It is cached: do not write to it."""
        return self._shard.numbers(device)

    def split(self, whole: Tensor) -> Tensor:
        """This rank's shard: `[total, ...]` -> `[rows, ...]`, with no communication.

        With several ranks the result is a copy, so that the whole tensor can be freed.
        """
        return whole if self.size == 1 else whole.index_select(0, self.tokens(whole.device))

    def gather(self, local: Tensor) -> Tensor:
        """An all-gather: `[rows, ...]` -> `[total, ...]` in token order, on every rank."""
        return local if self.size == 1 else collectives.pull(local, self.everything)

    def fetch(self, local: Tensor, wanted: Sequence[Runs]) -> Tensor:
        """Bring each rank the tokens that it asks for, such as a halo.

        Args:
            local: This rank's shard, `[rows, ...]`.
            wanted: For each rank, the tokens that it is to get, in the form of `runs`. The same on all ranks.

        Returns:
            The tokens `wanted[rank]`, in ascending order on dimension 0.
        """
        return collectives.pull(local, Route(self.group, self.runs, wanted))

    def tokens_to_columns(self, local: Tensor, columns: Columns) -> Tensor:
        """An all-to-all, after which each rank has all the tokens for some of the heads or channels.

        Args:
            local: This rank's shard, `[rows, width, ...]`.
            columns: For each rank, its part of dimension 1, as a slice or a tensor of indices. Parts may overlap, or
                be empty. The same on all ranks.

        Returns:
            `[total, this rank's columns, ...]`, in token order.
        """
        return collectives.pull(local, self.everything, columns)

    def columns_to_tokens(self, whole: Tensor, columns: Columns, width: int) -> Tensor:
        """The all-to-all back from `tokens_to_columns`. Where the ranks' columns overlap, their values are summed.

        Args:
            whole: `[total, this rank's columns, ...]`.
            columns: As for `tokens_to_columns`.
            width: The size of dimension 1 in the result.

        Returns:
            This rank's shard, `[rows, width, ...]`.
        """
        return collectives.push(whole, self.everything, columns, width)

    def sum(self, tensor: Tensor) -> Tensor:
        """An all-reduce: the sum over the ranks of a tensor that has the same shape on each."""
        return collectives.sum_over_ranks(tensor, self.group)

    def moved_to(self, other: Layout, local: Tensor) -> Tensor:
        """Internal. An all-to-all, from this rank's shard to its shard under another layout of the same tokens."""
        return local if other.runs == self.runs else self.fetch(local, other.runs_with_dummies)

    @cached_property
    def runs_with_dummies(self) -> tuple[Runs, ...]:
        """Internal. For each rank, the tokens that its shard's rows stand for."""
        return tuple(tokens or _DUMMY_ROW for tokens in self.runs)

    def merged(self, factor: int) -> Layout:
        """Internal. The layout after each `factor` consecutive tokens have become one."""
        owned = []
        for tokens in self.runs:
            owned.append(tuple((start // factor, stop // factor) for start, stop in tokens))
        return Layout(self.group, owned)

    @cached_property
    def everything(self) -> Route:
        """Internal. The route that brings every rank all the tokens."""
        all_tokens = runs.span(0, self.total)
        return Route(self.group, self.runs, [all_tokens] * self.size)
