"""Ulysses' exchange inside a block of ranks: each gets all of the block's tokens for some of the heads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from spcore.attention.ring import pack, unpack
from spcore.distributed import runs
from spcore.distributed.group import Group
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
    """The ranks that pool their tokens, and where each one's rows stand among the pooled ones."""

    def __init__(self, group: Group, owned: Sequence[Runs], size: int) -> None:
        self.group = group
        first = group.rank // size * size
        self.ranks = range(first, first + size)
        pooled = runs.union(run for rank in self.ranks for run in owned[rank])
        self.rows = runs.count(pooled)
        self.places = {rank: RowCache(runs.positions(owned[rank], pooled)) for rank in self.ranks}


class Exchange:
    """Moves one chunk of heads at a time. Each method starts its transfer and returns the function that ends it.

    `parts` pair a tensor `[rows, heads, size]` with the field of `Heads` that selects from it.
    """

    def __init__(self, block: Block, heads: int, kv_heads: int, chunks: int) -> None:
        self.block, self.group = block, block.group
        # Under a ring, each chunk's keys travel, so chunks that shared them would send them again and again.
        dealt = deal_heads(heads, kv_heads, len(block.ranks), chunks, share=len(block.ranks) == self.group.size)
        self.dealt = dict(zip(block.ranks, dealt, strict=True))
        self.mine = self.dealt[self.group.rank]
        self.rounds = range(max(map(len, self.dealt.values())))

    def to_heads(self, chunk: int, parts: Sequence[tuple[Tensor, str]]) -> Callable[[], list[Tensor]]:
        me, like = self.group.rank, parts[0][0]
        sends = {rank: pack(self._select(parts, rank, chunk)) for rank in self._takers(chunk)}
        if me not in sends:
            transfer = self.group.transfer(sends, {})

            def finish_sending() -> list[Tensor]:
                transfer.wait()
                return []

            return finish_sending
        own = sends.pop(me)
        pooled = own.new_empty(self.block.rows, own.shape[1])
        places = {rank: place.on(like.device) for rank, place in self.block.places.items()}
        receives = {
            rank: pooled[place] if isinstance(place, slice) else own.new_empty(len(place), own.shape[1])
            for rank, place in places.items()
            if rank != me
        }
        transfer = self.group.transfer(sends, receives)
        pooled[places[me]] = own
        shapes = [part.shape[1:] for part in self._select(parts, me, chunk)]

        def finish() -> list[Tensor]:
            transfer.wait()
            while receives:
                rank, rows = receives.popitem()
                if not isinstance(places[rank], slice):
                    pooled[places[rank]] = rows
            return unpack(pooled, shapes)

        return finish

    def to_tokens(
        self, chunk: int, pooled: Sequence[Tensor], parts: Sequence[tuple[Tensor, str]]
    ) -> Callable[[], None]:
        """Add the `pooled` tensors into `parts` on the tokens' owners; a KV head may get several members' sums."""
        me, like = self.group.rank, parts[0][0]
        places = self.block.places.items() if pooled else ()
        sends = {rank: pack([runs.take(t, place.on(like.device)) for t in pooled]) for rank, place in places}
        targets = {rank: self._select(parts, rank, chunk) for rank in self._takers(chunk)}
        widths = {rank: sum(view.shape[1:].numel() for view in views) for rank, views in targets.items()}
        receives = {rank: like.new_empty(len(like), width) for rank, width in widths.items() if rank != me}
        own = {me: sends.pop(me)} if pooled else {}
        transfer = self.group.transfer(sends, receives)

        def finish() -> None:
            transfer.wait()
            for rank, views in targets.items():
                arrived = own.pop(rank) if rank == me else receives.pop(rank)
                torch._foreach_add_(views, unpack(arrived, [view.shape[1:] for view in views]))

        return finish

    def _takers(self, chunk: int) -> list[int]:
        return [rank for rank, chunks in self.dealt.items() if chunk < len(chunks)]

    def _select(self, parts: Sequence[tuple[Tensor, str]], rank: int, chunk: int) -> list[Tensor]:
        return [tensor[:, getattr(self.dealt[rank][chunk], kind)] for tensor, kind in parts]
