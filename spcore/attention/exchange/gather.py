"""The ring in one step: a rank gathers all the keys that its queries see, and the kernel runs once on them.

Where only the ends of a few documents or a window's halo travel, merging a ring's steps costs more than waiting for
the keys. They are kept for the backward pass, so the planner allows this only while they are few.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from spcore.attention.exchange.schedule import Schedule, Step, key_spans, tiles_between
from spcore.attention.kernels.merge import Sum
from spcore.attention.mask import Mask
from spcore.distributed import runs
from spcore.distributed.collectives import Collective, connect
from spcore.distributed.group import Group
from spcore.distributed.runs import RowCache, Runs

_RowsByPeer = dict[int, list[slice]]


class Gather:
    """The plan for gathering keys. The gathered tensors hold a rank's own keys and the fetched ones, in token order.

    Attributes:
        rows: the length of the gathered tensors.
        own: the rows of the gathered tensors that hold this rank's keys.
        sent: for each peer, the rows of this rank's keys that it needs.
        received: for each peer, the rows of the gathered tensors that come from it.
        schedule: the one step, on the gathered keys.
    """

    def __init__(self, group: Group, mask: Mask, owned: Sequence[Runs]) -> None:
        rank = group.rank
        seen_by = key_spans(mask, owned).by_owner()
        own_tokens = owned[rank]
        seen_tokens = seen_by.get(rank, ())
        gathered_tokens = runs.union([*seen_tokens, *own_tokens])

        self.group = group
        self.rows = runs.count(gathered_tokens)
        self.own = RowCache(runs.positions(own_tokens, gathered_tokens))
        self.sent: _RowsByPeer = {}
        self.received: _RowsByPeer = {}
        for peer in range(group.size):
            if peer != rank:
                self.sent[peer] = _rows(runs.intersection(seen_by.get(peer, ()), own_tokens), own_tokens)
                self.received[peer] = _rows(runs.intersection(seen_tokens, owned[peer]), gathered_tokens)
        tiles = tiles_between(mask, own_tokens, gathered_tokens)
        step = Step(target=rank, sent=RowCache(()), source=rank, keys=RowCache(gathered_tokens), tiles=tiles)
        self.schedule = Schedule(RowCache(own_tokens), (step,))

    def __call__(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's `k` and `v` -> those of the schedule's one step. A differentiable collective."""
        connect(self.group, k.device)
        return _Gather.apply(self, k, v)


def _rows(part: Runs, whole: Runs) -> list[slice]:
    """A slice for each run, even where two lie side by side in `whole`: both ranks must cut the message alike."""
    return [slice(*runs.positions((run,), whole)[0]) for run in part]


class _Messages:
    """Starts sending the `sent` rows of some tensors, and receiving what belongs in the `received` rows.

    A peer gets one flat message, since some backends take no more in a batch. It holds, for each slice of rows in
    turn, the values of each tensor.
    """

    def __init__(self, group: Group, tensors: Sequence[Tensor], sent: _RowsByPeer, received: _RowsByPeer) -> None:
        self._row_shapes = [tensor.shape[1:] for tensor in tensors]
        self._received = received
        outgoing = {}
        for peer, slices in sent.items():
            if slices:
                outgoing[peer] = torch.cat([tensor[rows].ravel() for rows, tensor in product(slices, tensors)])
        widths = [shape.numel() for shape in self._row_shapes]
        self._sizes = {}
        self._incoming = {}
        for peer, slices in received.items():
            if slices:
                self._sizes[peer] = [(rows.stop - rows.start) * width for rows, width in product(slices, widths)]
                self._incoming[peer] = tensors[0].new_empty(sum(self._sizes[peer]))
        self._transfer = group.transfer(outgoing, self._incoming)

    def wait(self) -> Iterator[tuple[int, slice, Tensor]]:
        """Yield all that has arrived: which of the tensors it belongs to, in which rows, and the values."""
        self._transfer.wait()
        for peer, message in self._incoming.items():
            places = product(self._received[peer], range(len(self._row_shapes)))
            for (rows, which), values in zip(places, message.split(self._sizes[peer]), strict=True):
                yield which, rows, values.view(-1, *self._row_shapes[which])


class _Gather(Collective):
    @staticmethod
    def forward(ctx: Any, gather: Gather, *own: Tensor) -> tuple[Tensor, ...]:
        ctx.gather = gather
        gathered = tuple(tensor.new_empty(gather.rows, *tensor.shape[1:]) for tensor in own)
        messages = _Messages(gather.group, own, gather.sent, gather.received)
        for whole, tensor in zip(gathered, own, strict=True):
            runs.put_rows(whole, gather.own.on(tensor.device), tensor)
        for which, rows, values in messages.wait():
            gathered[which][rows] = values
        return gathered

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gather: Gather = ctx.gather
        # These are copies, so the sums may be made in place.
        own_grads = [grad.index_select(0, gather.own.numbers(grad.device)) for grad in grads]
        messages = _Messages(gather.group, grads, sent=gather.received, received=gather.sent)
        totals = [Sum(grad) for grad in own_grads]
        for total, grad in zip(totals, own_grads, strict=True):
            total.add(slice(None), grad)
        for which, rows, values in messages.wait():
            totals[which].add(rows, values)
        return None, *(total.result() for total in totals)
