"""For callers who shard tokens themselves: the orders in which they may, and learning what the other ranks hold."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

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
_groups: dict[dist.ProcessGroup | None, Group] = {}


def group_of(group: dist.ProcessGroup | DeviceMesh | None) -> Group:
    """The same `Group` for as long as its process group lives: a new one has to ask the ranks for their nodes."""
    ranks = Group.of(group)
    if ranks.process_group not in _groups:
        for process_group in list(_groups):
            if process_group is not None and not _is_alive(process_group):
                del _groups[process_group]
        _groups[ranks.process_group] = ranks
    return _groups[ranks.process_group]


def _is_alive(process_group: dist.ProcessGroup) -> bool:
    try:
        return bool(dist.get_backend(process_group))
    except (ValueError, RuntimeError):
        return False


@dataclass(frozen=True)
class Batch:
    """The form of a caller's batch. A dense one has a sequence in each row, and a ragged one has a single row.

    Attributes:
        batch_size: the number of rows.
        lengths: those of a ragged batch's sequences. None for a dense batch.
        order: how each row's tokens are assigned to the ranks.
    """

    batch_size: int
    lengths: tuple[int, ...] | None
    order: Order

    @classmethod
    def of(cls, name: str, tensor: object, lengths: Lengths, order: Order) -> Batch:
        """Check a caller's arguments. `name` is that of the parameter which got `tensor`."""
        if order not in get_args(Order):
            raise SpcoreError(f"Unknown order {order!r}. Choose from {', '.join(get_args(Order))}.")
        least_dims = 2 if lengths is None else 1
        if not isinstance(tensor, Tensor) or tensor.ndim < least_dims:
            raise SpcoreError(f"`{name}` must be a tensor: [batch, tokens, ...], or [tokens, ...] with `lengths`.")
        if lengths is None:
            return cls(len(tensor), None, order)
        return cls(1, _checked_lengths(lengths), order)

    @property
    def is_dense(self) -> bool:
        return self.lengths is None

    @property
    def token_dim(self) -> int:
        """The dimension of the caller's tensors that is split."""
        return 1 if self.lengths is None else 0


def _checked_lengths(lengths: Sequence[int] | Tensor) -> tuple[int, ...]:
    given = lengths.tolist() if isinstance(lengths, Tensor) else lengths
    try:
        sizes = tuple(map(operator.index, given))
    except TypeError:
        sizes = None
    if sizes is None or min(sizes, default=0) < 0:
        raise SpcoreError("`lengths` must be a list or 1-D tensor of integers: the whole length of each sequence.")
    return sizes


@dataclass(frozen=True)
class Shards:
    """What all the ranks hold of a batch.

    Attributes:
        layout: which rank holds which tokens, with the rows laid end to end.
        lengths: those of all the sequences, row after row.
        row_length: the number of tokens in a row, over all ranks.
    """

    layout: Layout
    lengths: tuple[int, ...]
    row_length: int
    _positions: dict[torch.device, Tensor] = field(default_factory=dict, compare=False)

    def positions(self, device: torch.device) -> Tensor:
        """The position of each of this rank's tokens in its own sequence."""
        if device not in self._positions:
            tokens = runs.numbers(self.layout.runs[self.layout.rank])
            sequence_starts = np.cumsum((0, *self.lengths))
            sequence = np.searchsorted(sequence_starts, tokens, side="right") - 1
            self._positions[device] = torch.from_numpy(tokens - sequence_starts[sequence]).to(device)
        return self._positions[device]


def row_runs(batch: Batch, row_length: int, ranks: int) -> list[Runs]:
    """The tokens that each rank gets of one row."""
    if row_length == 0 or batch.batch_size == 0:
        raise SpcoreError("The batch has no tokens. Pass at least one.")
    lengths = (row_length,) if batch.lengths is None else batch.lengths
    if sum(lengths) != row_length:
        raise SpcoreError(
            f"`lengths` add up to {sum(lengths)}, but there are {row_length} tokens. Pass each sequence's whole "
            "length, over all ranks; for cumulative offsets, that is cu_seqlens.diff()."
        )
    if batch.order == "contiguous":
        return runs.even_parts(row_length, ranks)
    if batch.order == "balanced":
        return balance([Mask.sequences(lengths, causal=True)], ranks)
    return _zigzag(lengths, ranks)


def _zigzag(lengths: Sequence[int], ranks: int) -> list[Runs]:
    """Cut each sequence into two chunks for each rank, and give rank `r` the `r`-th from each end."""
    owned: list[list[tuple[int, int]]] = [[] for _ in range(ranks)]
    offset = 0
    for length in lengths:
        chunks = [(offset + start, offset + stop) for start, stop in runs.even_bounds(length, 2 * ranks)]
        for rank in range(ranks):
            owned[rank] += [chunks[rank], chunks[-1 - rank]]
        offset += length
    return [runs.union(tokens) for tokens in owned]


@functools.lru_cache(maxsize=16)
def find_shards(group: Group, batch: Batch, counts: tuple[int, ...]) -> Shards:
    """The shards in which each rank holds `counts[rank]` tokens of every row.

    Equal arguments must give the same object, because plans are cached under the layout's identity.
    """
    row_length = sum(counts)
    in_a_row = row_runs(batch, row_length, group.size)
    if batch.order == "contiguous":  # such shards may have any sizes
        in_a_row = [runs.span(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]
    expected = [runs.count(tokens) for tokens in in_a_row]
    if expected != list(counts):
        raise SpcoreError(
            f"The ranks hold {list(counts)} tokens, but order={batch.order!r} gives them {expected}. "
            "Cut the shards with split_tokens, and give it the same `lengths` and `order`."
        )
    owned = [_in_every_row(tokens, batch.batch_size, row_length) for tokens in in_a_row]
    lengths = (row_length,) * batch.batch_size if batch.lengths is None else batch.lengths
    return Shards(Layout(group, owned), lengths, row_length)


def _in_every_row(tokens: Runs, batch_size: int, row_length: int) -> Runs:
    repeated = []
    for offset in range(0, batch_size * row_length, row_length):
        repeated += [(offset + start, offset + stop) for start, stop in tokens]
    return runs.union(repeated)


class Examined(NamedTuple):
    """What a rank has found in its own arguments.

    Attributes:
        batch: their form.
        tokens: how many of each row this rank holds.
        facts: all else that must be equal on the ranks, as for `agree`.
    """

    batch: Batch
    tokens: int
    facts: dict[str, str]


def agree_on_shards(group: Group, examine: Callable[[], Examined]) -> tuple[Batch, Shards]:
    """One small all-gather, after which all ranks go on or all raise.

    `examine` checks this rank's arguments. Its `SpcoreError` waits until the ranks have compared, so that none of them
    is left alone in a collective.
    """
    problem = None
    try:
        batch, tokens, facts = examine()
        facts.update({f"`{name}`": repr(value) for name, value in vars(batch).items()})
    except SpcoreError as error:
        problem = error
        tokens = 0
        facts = {"the problem": str(error)}
    counts = _compare(group, facts, tokens, problem) if group.size > 1 else (tokens,)
    if problem is not None:  # then all ranks have the same one
        raise problem
    return batch, find_shards(group, batch, counts)


def _compare(group: Group, facts: dict[str, str], tokens: int, problem: SpcoreError | None) -> tuple[int, ...]:
    """Every rank's count of tokens. Raises on all unless their facts are equal."""
    group.finish_transfers()
    messages = group.all_gather_ints([digest(repr(facts)), tokens, problem is not None])
    hashes, counts, has_problem = zip(*messages, strict=True)
    if len(set(hashes)) > 1:
        # `agree` words the error. A rank with a problem has no other facts, and listing those as missing would bury it.
        if any(has_problem):
            facts = {"the problem": str(problem)}
        agree(group, facts, what="arguments", remedy="Only the shards' tokens may differ between the ranks.")
    return counts
