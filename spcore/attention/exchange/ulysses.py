"""Ulysses' exchange inside a block of ranks: each gets all of the block's tokens for some of the heads."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from spcore.attention.exchange.ring import pack, unpack
from spcore.distributed import runs
from spcore.distributed.group import Group, Transfer
from spcore.distributed.runs import RowCache, Runs

_NONE = slice(0, 0)


class Heads(NamedTuple):
    """A chunk of heads that one kernel call can take: each of its KV heads serves equally many query heads.

    Chunks that share a KV head fetch it with the first of them, and return its gradient with the last.
    """

    query: slice
    fetched: slice
    returned: slice


@lru_cache(maxsize=256)
def deal_heads(heads: int, kv_heads: int, members: int, chunks: int, share: bool) -> tuple[tuple[Heads, ...], ...]:
    """Each member's chunks. Query heads are dealt unevenly if need be, each with just the KV head that it uses.

    With `share`, a member with too few KV heads cuts their query heads into chunks.
    """
    group = heads // kv_heads
    dealt = []
    for start, stop in runs.even_bounds(heads, members):
        first, last = -(-start // group), stop // group  # the KV heads whose query heads are all here
        whole = [(first + a) * group for a, _ in runs.even_bounds(last - first, chunks)] if first < last else []
        cuts = sorted({start, stop, *(cut for cut in (*whole, first * group, last * group) if start < cut < stop)})
        mine = []
        for a, b in pairwise(cuts):
            kv = slice(a // group, -(-b // group))
            parts = min(chunks // (len(cuts) - 1), b - a) if share and kv.stop - kv.start == 1 else 1
            for low, high in runs.even_bounds(b - a, max(parts, 1)):
                mine.append(Heads(slice(a + low, a + high), _NONE if low else kv, kv if a + high == b else _NONE))
        dealt.append(tuple(mine))
    return tuple(dealt)


class Block:
    """The ranks that pool their tokens. Their rows arrive rank by rank, and the kernels need them in token order."""

    def __init__(self, group: Group, owned: Sequence[Runs], size: int) -> None:
        self.group = group
        first = group.rank // size * size
        self.ranks = range(first, first + size)
        self.counts = [runs.count(owned[rank]) for rank in self.ranks]
        pooled = runs.union(run for rank in self.ranks for run in owned[rank])
        places = [run for rank in self.ranks for run in runs.positions(owned[rank], pooled)]
        arrivals = pairwise(accumulate((stop - start for start, stop in places), initial=0))
        self._in_order = places == sorted(places)
        self._places = RowCache(tuple(places))
        self._sources = RowCache(tuple(arrival for _, arrival in sorted(zip(places, arrivals, strict=True))))

    def by_token(self, by_rank: Tensor) -> Tensor:
        return by_rank if self._in_order else by_rank.index_select(0, self._sources.numbers(by_rank.device))

    def by_rank(self, by_token: Tensor) -> Tensor:
        return by_token if self._in_order else by_token.index_select(0, self._places.numbers(by_token.device))


class _Shares(NamedTuple):
    """The heads of one tensor that each member of the block has in one round."""

    slices: tuple[slice, ...]
    counts: tuple[int, ...]
    is_even: bool  # equally many for all members, equally far apart, and none of them twice

    @classmethod
    def of(cls, slices: tuple[slice, ...]) -> _Shares:
        counts = tuple(heads.stop - heads.start for heads in slices)
        steps = {after.start - before.start for before, after in pairwise(slices)}
        return cls(slices, counts, len(set(counts)) == len(steps) == 1 and min(steps) >= counts[0])

    def stacked(self, tensor: Tensor) -> Tensor:
        """`[rows, heads, size]` -> a view `[members, rows, count, size]`, if the shares are even."""
        first, second, *_ = self.slices
        rows, _, size = tensor.shape
        strides = ((second.start - first.start) * tensor.stride(1), *tensor.stride())
        offset = tensor.storage_offset() + first.start * tensor.stride(1)
        return tensor.as_strided((len(self.slices), rows, self.counts[0], size), strides, offset)


class Exchange:
    """Moves one chunk of heads at a time. Each method starts an all-to-all and returns the function that ends it.

    `parts` pair a tensor `[rows, heads, size]` with the field of `Heads` that selects from it. A message holds the
    sender's rows, each with its heads of all the parts side by side.
    """

    def __init__(self, block: Block, heads: int, kv_heads: int, chunks: int) -> None:
        self.block, self.group = block, block.group
        is_whole_group = len(block.ranks) == self.group.size
        # Under a ring, each chunk's keys travel, so chunks that shared them would send them again and again.
        dealt = deal_heads(heads, kv_heads, len(block.ranks), chunks, share=is_whole_group)
        self._me = block.ranks.index(self.group.rank)
        self.mine = dealt[self._me]
        self.rounds = range(max(map(len, dealt)))
        self._shares = [
            {kind: _Shares.of(tuple(getattr(heads, kind) for heads in members)) for kind in Heads._fields}
            for members in zip_longest(*dealt, fillvalue=Heads(_NONE, _NONE, _NONE))
        ]
        # In these rounds every rank of the group sends to every other, so one collective can replace the transfers.
        self._full_rounds = min(map(len, dealt)) if is_whole_group and all(block.counts) else 0

    def to_heads(self, chunk: int, parts: Sequence[tuple[Tensor, str]]) -> Callable[[], list[Tensor]]:
        """Gives this rank's heads of each part, for all the block's tokens; nothing if it has no heads this round."""
        pairs, widths = self._describe(chunk, parts)
        like, rows, width = parts[0][0], self.block.counts[self._me], widths[self._me]
        sizes = [rows * theirs for theirs in widths]
        if all(shares.is_even for _, shares in pairs):
            sent = torch.cat([shares.stacked(tensor).flatten(2) for tensor, shares in pairs], dim=2)
        else:
            sent = like.new_empty(sum(sizes))
            for member, message in enumerate(sent.split(sizes)):
                heads = [tensor[:, shares.slices[member]].flatten(1) for tensor, shares in pairs]
                torch.cat(heads, dim=1, out=message.view(rows, widths[member]))
        received = like.new_empty(sum(self.block.counts), width)
        transfer = self._start(chunk, sent, sizes, received, [count * width for count in self.block.counts])
        shapes = [torch.Size((shares.counts[self._me], tensor.shape[2])) for tensor, shares in pairs]

        def finish() -> list[Tensor]:
            transfer.wait()
            return unpack(self.block.by_token(received), shapes) if width else []

        return finish

    def to_tokens(
        self, chunk: int, pooled: Sequence[Tensor], parts: Sequence[tuple[Tensor, str]]
    ) -> Callable[[], None]:
        """Put the `pooled` tensors into `parts` on the tokens' owners. A KV head adds up what several members send."""
        pairs, widths = self._describe(chunk, parts)
        like, rows = parts[0][0], self.block.counts[self._me]
        sent = self.block.by_rank(pack(pooled)) if pooled else like.new_empty(0)
        sizes = [rows * width for width in widths]
        received = like.new_empty(sum(sizes))
        transfer = self._start(chunk, sent, [count * widths[self._me] for count in self.block.counts], received, sizes)

        def store(targets: list[Tensor], message: Tensor) -> None:
            arrived = message.split([target.shape[-2:].numel() for target in targets], dim=-1)
            for (_, kind), target, values in zip(parts, targets, arrived, strict=True):
                if target.numel():
                    write = target.copy_ if kind == "query" else target.add_
                    write(values.view(target.shape))

        def finish() -> None:
            transfer.wait()
            if all(shares.is_even for _, shares in pairs):
                store([shares.stacked(tensor) for tensor, shares in pairs], received.view(len(widths), rows, widths[0]))
                return
            for member, message in enumerate(received.split(sizes)):
                targets = [tensor[:, shares.slices[member]] for tensor, shares in pairs]
                store(targets, message.view(rows, widths[member]))

        return finish

    def _describe(
        self, chunk: int, parts: Sequence[tuple[Tensor, str]]
    ) -> tuple[list[tuple[Tensor, _Shares]], list[int]]:
        """Each tensor with its shares, and the number of values in a row of each member's message."""
        pairs = [(tensor, self._shares[chunk][kind]) for tensor, kind in parts]
        sizes = [tensor.shape[2] for tensor, _ in pairs]
        by_member = zip(*(shares.counts for _, shares in pairs), strict=True)
        return pairs, [sum(map(operator.mul, counts, sizes)) for counts in by_member]

    def _start(
        self, chunk: int, sent: Tensor, sent_sizes: list[int], received: Tensor, received_sizes: list[int]
    ) -> Transfer:
        sent, received = sent.contiguous().view(-1), received.view(-1)
        if chunk < self._full_rounds and self.group.has_all_to_all(sent.device):
            return self.group.all_to_all(sent, sent_sizes, received, received_sizes)
        sends = dict(zip(self.block.ranks, sent.split(sent_sizes), strict=True))
        receives = dict(zip(self.block.ranks, received.split(received_sizes), strict=True))
        own, place = sends.pop(self.group.rank), receives.pop(self.group.rank)
        transfer = self.group.transfer(sends, receives)
        place.copy_(own)
        return transfer
