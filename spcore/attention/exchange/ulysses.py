"""Ulysses' all-to-all inside a block of ranks: each member gets all of the block's tokens for some of the heads."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from spcore.attention.exchange.ring import pack, unpack
from spcore.distributed import runs
from spcore.distributed.group import Group, Transfer
from spcore.distributed.runs import RowCache, Runs

_NO_HEADS = slice(0, 0)

# A tensor `[tokens, heads, size]`, with the name of the field of `Heads` that selects from its heads.
Part = tuple[Tensor, str]


class Heads(NamedTuple):
    """A chunk of heads that one kernel call can take: each of its KV heads serves equally many query heads.

    Consecutive chunks may share a KV head. The first of them fetches it, and the last returns its gradient.

    Attributes:
        query: its query heads.
        fetched: the KV heads that arrive with it.
        returned: the KV heads whose gradients leave with it.
    """

    query: slice
    fetched: slice
    returned: slice

    @property
    def fetches_keys(self) -> bool:
        return self.fetched.stop > 0

    @property
    def returns_keys(self) -> bool:
        return self.returned.stop > 0


@lru_cache(maxsize=256)
def assign_heads(heads: int, kv_heads: int, members: int, chunks: int, share: bool) -> tuple[tuple[Heads, ...], ...]:
    """Each member's chunks of heads. Members may get unequally many query heads, each with just the KV head it uses.

    Args:
        heads: the layer's query heads.
        kv_heads: its KV heads.
        members: the ranks in a block.
        chunks: how many chunks to aim at for each member.
        share: whether a member with too few KV heads for that may have chunks that share one.
    """
    per_kv_head = heads // kv_heads
    return tuple(
        _chunks_of(start, stop, per_kv_head, chunks, share) for start, stop in runs.even_bounds(heads, members)
    )


def _chunks_of(start: int, stop: int, per_kv_head: int, chunks: int, share: bool) -> tuple[Heads, ...]:
    """The chunks of a member that has the query heads `start .. stop`."""
    # The KV heads whose query heads are all here are cut into even chunks. Another at either end is a chunk alone.
    first_whole = math.ceil(start / per_kv_head)
    end_of_whole = stop // per_kv_head
    kv_cuts = [first_whole, end_of_whole]
    if first_whole < end_of_whole:
        kv_cuts += [first_whole + offset for offset, _ in runs.even_bounds(end_of_whole - first_whole, chunks)]
    inner_cuts = [kv_head * per_kv_head for kv_head in kv_cuts if start < kv_head * per_kv_head < stop]
    stretches = list(pairwise(sorted({start, stop, *inner_cuts})))

    result = []
    for first, end in stretches:
        kv_heads = slice(first // per_kv_head, math.ceil(end / per_kv_head))
        sharing_chunks = 1
        if share and kv_heads.stop - kv_heads.start == 1:
            sharing_chunks = max(min(chunks // len(stretches), end - first), 1)
        for low, high in runs.even_bounds(end - first, sharing_chunks):
            fetched = kv_heads if low == 0 else _NO_HEADS
            returned = kv_heads if first + high == end else _NO_HEADS
            result.append(Heads(slice(first + low, first + high), fetched, returned))
    return tuple(result)


class Block:
    """The ranks that pool their tokens. Their rows arrive rank by rank, and the kernels need them in token order.

    Attributes:
        ranks: the members, which are consecutive ranks of the group, this one among them.
        counts: how many tokens each holds.
    """

    def __init__(self, group: Group, owned: Sequence[Runs], size: int) -> None:
        self.group = group
        first_rank = group.rank // size * size
        self.ranks = range(first_rank, first_rank + size)
        members_tokens = [owned[rank] for rank in self.ranks]
        self.counts = [runs.count(tokens) for tokens in members_tokens]

        # For each run of tokens, member after member: its rows in token order, and its rows in rank order.
        pooled_tokens = runs.union(chain(*members_tokens))
        token_rows: list[tuple[int, int]] = []
        for tokens in members_tokens:
            token_rows += runs.positions(tokens, pooled_tokens)
        rank_rows = pairwise(accumulate((stop - start for start, stop in token_rows), initial=0))
        in_token_order = sorted(zip(token_rows, rank_rows, strict=True))
        self._orders_agree = token_rows == sorted(token_rows)
        self._to_rank_order = RowCache(tuple(token_rows))
        self._to_token_order = RowCache(tuple(rows for _, rows in in_token_order))

    def by_token(self, by_rank: Tensor) -> Tensor:
        """The block's rows, from rank order into token order."""
        if self._orders_agree:
            return by_rank
        return by_rank.index_select(0, self._to_token_order.numbers(by_rank.device))

    def by_rank(self, by_token: Tensor) -> Tensor:
        """The inverse of `by_token`."""
        if self._orders_agree:
            return by_token
        return by_token.index_select(0, self._to_rank_order.numbers(by_token.device))


class _Shares(NamedTuple):
    """The heads of one tensor that each member of the block has in one round.

    Attributes:
        slices: each member's heads.
        counts: their number.
        is_even: all have equally many, equally far apart, and none overlap. One strided view then shows them all.
    """

    slices: tuple[slice, ...]
    counts: tuple[int, ...]
    is_even: bool

    @classmethod
    def of(cls, slices: tuple[slice, ...]) -> _Shares:
        counts = tuple(heads.stop - heads.start for heads in slices)
        distances = {after.start - before.start for before, after in pairwise(slices)}
        is_even = len(set(counts)) == 1 and len(distances) == 1 and min(distances) >= counts[0]
        return cls(slices, counts, is_even)

    def by_member(self, tensor: Tensor) -> Tensor:
        """`[tokens, heads, size]` -> a view `[members, tokens, a member's heads, size]`, if the shares are even."""
        first, second = self.slices[:2]
        tokens, _, size = tensor.shape
        head_stride = tensor.stride(1)
        strides = ((second.start - first.start) * head_stride, *tensor.stride())
        offset = tensor.storage_offset() + first.start * head_stride
        return tensor.as_strided((len(self.slices), tokens, self.counts[0], size), strides, offset)


class Exchange:
    """Moves one chunk of heads in each round. Each method starts an all-to-all, and returns a function that waits.

    A message has a row for each token. It holds that token's heads of all the parts, side by side.

    Attributes:
        mine: this rank's chunks.
        rounds: the chunks' numbers. A member with fewer chunks than others takes part in the last rounds without heads.
    """

    def __init__(self, block: Block, heads: int, kv_heads: int, chunks: int) -> None:
        self.block = block
        self.group = block.group
        self._member = block.ranks.index(self.group.rank)
        is_whole_group = len(block.ranks) == self.group.size
        # Under a ring, each chunk's keys travel, so chunks that shared them would send them again and again.
        assigned = assign_heads(heads, kv_heads, len(block.ranks), chunks, share=is_whole_group)
        self.mine = assigned[self._member]
        self.rounds = range(max(map(len, assigned)))

        self._shares: list[dict[str, _Shares]] = []  # by round, and by field of `Heads`
        for members_chunks in zip_longest(*assigned, fillvalue=Heads(_NO_HEADS, _NO_HEADS, _NO_HEADS)):
            shares = {}
            for name in Heads._fields:
                shares[name] = _Shares.of(tuple(getattr(chunk, name) for chunk in members_chunks))
            self._shares.append(shares)
        # In these rounds every rank of the group sends to every other, so one collective can replace the transfers.
        self._full_rounds = min(map(len, assigned)) if is_whole_group and all(block.counts) else 0

    def to_heads(self, chunk: int, parts: Sequence[Part]) -> Callable[[], list[Tensor]]:
        """From this rank's tokens with all heads, to all the block's tokens with this rank's heads of the chunk.

        Waiting gives a tensor for each part, or an empty list if this rank has no heads in this round.
        """
        shared, widths = self._describe(chunk, parts)
        like = parts[0][0]
        tokens = self.block.counts[self._member]
        own_width = widths[self._member]
        sent_sizes = [tokens * width for width in widths]
        if all(shares.is_even for _, shares in shared):
            sent = torch.cat([shares.by_member(tensor).flatten(2) for tensor, shares in shared], dim=2)
        else:
            sent = like.new_empty(sum(sent_sizes))
            for member, message in enumerate(sent.split(sent_sizes)):
                their_heads = [tensor[:, shares.slices[member]].flatten(1) for tensor, shares in shared]
                torch.cat(their_heads, dim=1, out=message.view(tokens, widths[member]))
        received = like.new_empty(sum(self.block.counts), own_width)
        received_sizes = [count * own_width for count in self.block.counts]
        transfer = self._start(chunk, sent, sent_sizes, received, received_sizes)
        row_shapes = [torch.Size((shares.counts[self._member], tensor.shape[2])) for tensor, shares in shared]

        def wait() -> list[Tensor]:
            transfer.wait()
            if own_width == 0:
                return []
            return unpack(self.block.by_token(received), row_shapes)

        return wait

    def to_tokens(self, chunk: int, results: Sequence[Tensor], parts: Sequence[Part]) -> Callable[[], None]:
        """The way back. Waiting writes the members' `results` for this rank's tokens into the tensors of `parts`.

        `results` are shaped as `to_heads` gives them. A query head is overwritten. A KV head is added to, since
        several members may have had it.
        """
        shared, widths = self._describe(chunk, parts)
        like = parts[0][0]
        tokens = self.block.counts[self._member]
        sent = self.block.by_rank(pack(results)) if results else like.new_empty(0)
        sent_sizes = [count * widths[self._member] for count in self.block.counts]
        received_sizes = [tokens * width for width in widths]
        received = like.new_empty(sum(received_sizes))
        transfer = self._start(chunk, sent, sent_sizes, received, received_sizes)

        def wait() -> None:
            transfer.wait()
            if all(shares.is_even for _, shares in shared):
                targets = [shares.by_member(tensor) for tensor, shares in shared]
                _store(received.view(len(widths), tokens, widths[0]), targets, parts)
                return
            for member, message in enumerate(received.split(received_sizes)):
                targets = [tensor[:, shares.slices[member]] for tensor, shares in shared]
                _store(message.view(tokens, widths[member]), targets, parts)

        return wait

    def _describe(self, chunk: int, parts: Sequence[Part]) -> tuple[list[tuple[Tensor, _Shares]], list[int]]:
        """Each tensor with its shares, and for each member the number of values in a row of its heads."""
        shared = [(tensor, self._shares[chunk][name]) for tensor, name in parts]
        head_sizes = [tensor.shape[2] for tensor, _ in shared]
        counts_by_member = zip(*(shares.counts for _, shares in shared), strict=True)
        widths = [sum(map(operator.mul, head_counts, head_sizes)) for head_counts in counts_by_member]
        return shared, widths

    def _start(
        self, chunk: int, sent: Tensor, sent_sizes: list[int], received: Tensor, received_sizes: list[int]
    ) -> Transfer:
        sent = sent.contiguous().view(-1)
        received = received.view(-1)
        if chunk < self._full_rounds and self.group.has_all_to_all(sent.device):
            return self.group.all_to_all(sent, sent_sizes, received, received_sizes)
        sends = dict(zip(self.block.ranks, sent.split(sent_sizes), strict=True))
        receives = dict(zip(self.block.ranks, received.split(received_sizes), strict=True))
        own_message = sends.pop(self.group.rank)
        own_buffer = receives.pop(self.group.rank)
        transfer = self.group.transfer(sends, receives)
        own_buffer.copy_(own_message)
        return transfer


def _store(message: Tensor, targets: Sequence[Tensor], parts: Sequence[Part]) -> None:
    """Write a message `[..., values]` into `targets`, which are views `[..., heads, size]` of the parts' tensors."""
    pieces = message.split([target.shape[-2:].numel() for target in targets], dim=-1)
    for (_, name), target, values in zip(parts, targets, pieces, strict=True):
        if target.numel() == 0:
            continue
        if name == "query":
            target.copy_(values.view(target.shape))
        else:
            target.add_(values.view(target.shape))
