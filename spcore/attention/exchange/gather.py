"""The ring in one step: a rank gathers all the keys that its queries see, and the kernel runs once on them.

Where only the ends of a few documents or a window's halo travel, merging a ring's steps costs more than waiting for
the keys. They are kept for the backward pass, so the planner allows this only while they are few.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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

_Rows = dict[int, list[slice]]  # by peer


class Gather:
    """One message to each peer holds all that it needs of `k` and `v`: some backends take no more in a batch."""

    def __init__(self, group: Group, mask: Mask, owned: Sequence[Runs]) -> None:
        spans = defaultdict(list)
        for rank, first, stop in zip(*(column.tolist() for column in key_spans(mask, owned)), strict=True):
            spans[rank].append((first, stop))
        me, peers = group.rank, [rank for rank in range(group.size) if rank != group.rank]
        held = runs.union([*spans[me], *owned[me]])
        self.group, self.rows = group, runs.count(held)
        # Each peer's runs of tokens, as rows of this rank's own keys and of its gathered ones.
        self.sent = {peer: _rows(runs.intersection(runs.union(spans[peer]), owned[me]), owned[me]) for peer in peers}
        self.received = {peer: _rows(runs.intersection(runs.union(spans[me]), owned[peer]), held) for peer in peers}
        self.own = RowCache(runs.positions(owned[me], held))
        step = Step(me, RowCache(()), me, RowCache(held), tiles_between(mask, owned[me], held))
        self.schedule = Schedule(RowCache(owned[me]), (step,))

    def __call__(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's `k` and `v` -> those of the schedule's one step. A differentiable collective."""
        connect(self.group, k.device)
        return _Gather.apply(self, k, v)


def _rows(part: Runs, whole: Runs) -> list[slice]:
    """A slice for each run, even where two lie side by side in `whole`: both ranks must cut the message alike."""
    return [slice(*runs.positions((run,), whole)[0]) for run in part]


def _start(
    group: Group, tensors: Sequence[Tensor], sent: _Rows, received: _Rows
) -> Callable[[], Iterator[tuple[int, slice, Tensor]]]:
    """Start sending the `sent` rows of the tensors. The result waits, and yields (tensor's index, rows, values)."""
    widths = [tensor.shape[1:].numel() for tensor in tensors]
    sends = {
        peer: torch.cat([tensor[span].ravel() for span in spans for tensor in tensors])
        for peer, spans in sent.items()
        if spans
    }
    sizes = {
        peer: [(span.stop - span.start) * width for span in spans for width in widths]
        for peer, spans in received.items()
    }
    messages = {peer: tensors[0].new_empty(sum(sizes[peer])) for peer, spans in received.items() if spans}
    transfer = group.transfer(sends, messages)

    def finish() -> Iterator[tuple[int, slice, Tensor]]:
        transfer.wait()
        for peer, message in messages.items():
            places = product(received[peer], range(len(tensors)))
            for (span, index), values in zip(places, message.split(sizes[peer]), strict=True):
                yield index, span, values.view(-1, *tensors[index].shape[1:])

    return finish


class _Gather(Collective):
    @staticmethod
    def forward(ctx: Any, gather: Gather, *own: Tensor) -> tuple[Tensor, ...]:
        ctx.gather = gather
        gathered = tuple(tensor.new_empty(gather.rows, *tensor.shape[1:]) for tensor in own)
        arrivals = _start(gather.group, own, gather.sent, gather.received)
        for whole, tensor in zip(gathered, own, strict=True):
            runs.put_rows(whole, gather.own.on(tensor.device), tensor)
        for index, span, values in arrivals():
            gathered[index][span] = values
        return gathered

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gather: Gather = ctx.gather
        # These are copies, so the sums may be made in place.
        own = [grad.index_select(0, gather.own.numbers(grad.device)) for grad in grads]
        arrivals = _start(gather.group, grads, gather.received, gather.sent)
        totals = [Sum(grad) for grad in own]
        for total, grad in zip(totals, own, strict=True):
            total.add(slice(None), grad)
        for index, span, values in arrivals():
            totals[index].add(span, values)
        return None, *(total.result() for total in totals)
