"""For callers who split tokens themselves: the orders in which they may, and learning what the other ranks hold."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal, get_args

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from spcore.attention.mask import Mask
from spcore.attention.planning.balance import balance
from spcore.distributed import runs
from spcore.distributed.agreement import agree, digest
from spcore.distributed.group import Group
from spcore.distributed.layout import Layout
from spcore.distributed.runs import Runs
from spcore.errors import SpcoreError

Order = Literal["contiguous", "zigzag", "balanced"]
Lengths = Sequence[int] | Tensor | None
_groups: dict[Any, Group] = {}


def group_of(group: Any) -> Group:
    """The same `Group` for as long as its process group lives: a new one has to ask the ranks for their hosts."""
    ranks = Group.of(group)
    if ranks.process_group not in _groups:
        for known in [known for known in _groups if known is not None and not _is_alive(known)]:
            del _groups[known]
    return _groups.setdefault(ranks.process_group, ranks)


def _is_alive(process_group: dist.ProcessGroup) -> bool:
    with contextlib.suppress(ValueError, RuntimeError):
        return bool(dist.get_backend(process_group))
    return False


@dataclass(frozen=True)
class Batch:
    """A dense batch has `rows` rows of one sequence each. A ragged one is a single row of sequences of `lengths`."""

    rows: int
    lengths: tuple[int, ...] | None
    order: Order

    @classmethod
    def of(cls, name: str, tensor: Any, lengths: Lengths, order: Order) -> Batch:
        if order not in get_args(Order):
            raise SpcoreError(f"Unknown order {order!r}. Choose from {', '.join(get_args(Order))}.")
        if not isinstance(tensor, Tensor) or tensor.ndim < (2 if lengths is None else 1):
            raise SpcoreError(f"`{name}` must be a tensor: [batch, tokens, ...], or [tokens, ...] with `lengths`.")
        if lengths is None:
            return cls(len(tensor), None, order)
        with contextlib.suppress(TypeError):
            sizes = tuple(map(operator.index, lengths.tolist() if isinstance(lengths, Tensor) else lengths))
            if min(sizes, default=0) >= 0:
                return cls(1, sizes, order)
        raise SpcoreError("`lengths` must be a list or 1-D tensor of integers: the whole length of each sequence.")

    @property
    def dim(self) -> int:
        """The dimension of the caller's tensors that is split."""
        return 1 if self.lengths is None else 0


@dataclass(frozen=True)
class Shards:
    """`lengths` are those of all the batch's sequences, row after row, and `length` is that of a row."""

    layout: Layout
    lengths: tuple[int, ...]
    length: int

    @functools.cached_property
    def _positions(self) -> dict[torch.device, Tensor]:
        return {}

    def positions(self, device: torch.device) -> Tensor:
        """The place of each of this rank's tokens in its own sequence."""
        if device not in self._positions:
            tokens, starts = runs.numbers(self.layout.runs[self.layout.rank]), np.cumsum((0, *self.lengths))
            places = tokens - starts[np.searchsorted(starts, tokens, side="right") - 1]
            self._positions[device] = torch.from_numpy(places).to(device)
        return self._positions[device]


def row_runs(batch: Batch, length: int, ranks: int) -> list[Runs]:
    """The places that each rank gets of a row of `length` tokens."""
    if not length or not batch.rows:
        raise SpcoreError("The batch has no tokens. Pass at least one.")
    lengths = (length,) if batch.lengths is None else batch.lengths
    if sum(lengths) != length:
        raise SpcoreError(
            f"`lengths` add up to {sum(lengths)}, but there are {length} tokens. Pass each sequence's whole length, "
            "over all ranks; for cumulative offsets, that is cu_seqlens.diff()."
        )
    if batch.order == "contiguous":
        return [runs.union([bounds]) for bounds in runs.even_bounds(length, ranks)]
    if batch.order == "balanced":
        return balance([Mask.sequences(lengths, causal=True)], ranks)
    chunks = [
        [(start + first, start + last) for first, last in runs.even_bounds(stop - start, 2 * ranks)]
        for start, stop in pairwise(accumulate(lengths, initial=0))
    ]
    return [runs.union(run for each in chunks for run in (each[rank], each[-1 - rank])) for rank in range(ranks)]


@functools.lru_cache(maxsize=16)
def find_shards(group: Group, batch: Batch, counts: tuple[int, ...]) -> Shards:
    """`counts[rank]` is how many tokens of a row that rank holds. Plans are cached under the layout's identity."""
    length = sum(counts)
    owned = row_runs(batch, length, group.size)
    if batch.order == "contiguous":
        owned = [runs.union([bounds]) for bounds in pairwise(accumulate(counts, initial=0))]
    elif (expected := tuple(map(runs.count, owned))) != counts:
        raise SpcoreError(
            f"The ranks hold {list(counts)} tokens, but order={batch.order!r} gives them {list(expected)}. "
            "Cut the shards with split_tokens, and give it the same `lengths` and `order`."
        )
    offsets = range(0, batch.rows * length, length)
    whole = [runs.union((row + start, row + stop) for row in offsets for start, stop in mine) for mine in owned]
    return Shards(Layout(group, whole), batch.lengths or (length,) * batch.rows, length)


def meet(group: Group, examine: Callable[[], tuple[Batch, int, dict[str, str]]]) -> tuple[Batch, Shards]:
    """One small collective, after which all ranks go on or all raise.

    `examine` checks this rank's arguments, and returns its batch, its count of tokens, and what all must agree on.
    """
    problem = None
    try:
        batch, count, facts = examine()
        facts.update({f"`{name}`": repr(value) for name, value in vars(batch).items()})
    except SpcoreError as error:
        problem, count, facts = error, 0, {}
    counts: tuple[int, ...] = (count,)
    if group.size > 1:
        group.finish_transfers()
        facts = {"the problem": str(problem)} if problem else facts
        mine = torch.tensor([digest(repr(facts)), count, problem is not None], device="cpu")
        fingerprints, counts, problems = zip(*group.all_gather(mine).tolist(), strict=True)
        if len(set(fingerprints)) > 1:
            facts = {"the problem": str(problem)} if any(problems) else facts
            agree(group, facts, what="arguments", remedy="Only the shards' tokens may differ between the ranks.")
    if problem is not None:
        raise problem
    return batch, find_shards(group, batch, counts)
