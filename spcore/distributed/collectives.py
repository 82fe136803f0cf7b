"""Differentiable exchanges. Each one's backward pass is its true adjoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from spcore.distributed import runs
from spcore.distributed.group import Group
from spcore.distributed.runs import RowCache, Runs
from spcore.distributed.selective import hidden_from_checkpoint

Columns = Sequence[slice | Tensor]
_connected: WeakKeyDictionary[Group, set[torch.device]] = WeakKeyDictionary()


def connect(group: Group, device: torch.device) -> None:
    """Every rank calls this before transfers in which some may take no part.

    A device's backend sets itself up in its first call on a group, which all ranks must join. Control messages do not
    see to that where they travel on the host.
    """
    if device.type != "cpu" and device not in _connected.setdefault(group, set()):
        group.all_reduce_(torch.zeros(1, dtype=torch.int32, device=device))
        _connected[group].add(device)


class Route:
    """Brings each rank the rows that it wants from the ranks that own them, in token order.

    With `columns`, a rank gets only its own part of dimension 1. `push` is the adjoint of `pull`: it sums rows
    back into their owners. A rank that owns nothing has one dummy row, which is never sent.
    """

    def __init__(self, group: Group, owned: Sequence[Runs], wanted: Sequence[Runs]) -> None:
        self.group = group
        mine, want = owned[group.rank], wanted[group.rank]
        self.local_rows, self.wanted_rows = max(runs.count(mine), 1), runs.count(want)
        self.sources = [RowCache(runs.positions(runs.intersection(mine, other), mine)) for other in wanted]
        self.places = [RowCache(runs.positions(runs.intersection(other, want), want)) for other in owned]

    def pull(self, local: Tensor, columns: Columns | None = None) -> Tensor:
        me, device = self.group.rank, local.device
        connect(self.group, device)
        sends = {peer: runs.take(local, source.on(device)) for peer, source in enumerate(self.sources)}
        if columns is not None:
            sends = {peer: part[:, _on(device, columns[peer])] for peer, part in sends.items()}
        own = sends.pop(me)
        result = local.new_empty(self.wanted_rows, *own.shape[1:])
        places = {peer: place.on(device) for peer, place in enumerate(self.places)}
        receives = {
            peer: result[place] if isinstance(place, slice) else own.new_empty(len(place), *own.shape[1:])
            for peer, place in places.items()
            if peer != me
        }
        transfer = self.group.transfer(sends, receives)
        result[places[me]] = own
        transfer.wait()
        for peer, part in receives.items():
            if not isinstance(places[peer], slice):
                result[places[peer]] = part
        return result

    def push(self, wanted: Tensor, columns: Columns | None = None, width: int = 0) -> Tensor:
        me, device = self.group.rank, wanted.device
        connect(self.group, device)
        sends = {peer: runs.take(wanted, place.on(device)) for peer, place in enumerate(self.places)}
        tail = wanted.shape[1:] if columns is None else (width, *wanted.shape[2:])
        shapes = [tail] * self.group.size if columns is None else [(_size(c, width), *tail[1:]) for c in columns]
        own = sends.pop(me)
        parts = {p: wanted.new_empty(source.count, *shapes[p]) for p, source in enumerate(self.sources) if p != me}
        self.group.transfer(sends, parts).wait()
        parts[me] = own
        exact = torch.promote_types(wanted.dtype, torch.float32) if wanted.is_floating_point() else wanted.dtype
        result = wanted.new_zeros(self.local_rows, *tail, dtype=exact)
        for peer, source in enumerate(self.sources):
            part = parts.pop(peer)
            if columns is None:
                runs.add_rows(result, source.on(device), part)
            elif isinstance(index := _on(device, columns[peer]), slice):
                runs.add_rows(result[:, index], source.on(device), part)
            else:
                spread = result.new_zeros(len(part), *tail).index_add_(1, index, part.to(exact))
                runs.add_rows(result, source.on(device), spread)
        return result.to(wanted.dtype)


def _on(device: torch.device, columns: slice | Tensor) -> slice | Tensor:
    """Indexing with a host tensor would wait for the device."""
    return columns if isinstance(columns, slice) else columns.to(device, non_blocking=columns.is_cpu)


def _size(columns: slice | Tensor, width: int) -> int:
    return len(range(width)[columns]) if isinstance(columns, slice) else len(columns)


class Collective(torch.autograd.Function):
    """An operation whose backward pass communicates, and so must be in every rank's graph or in none."""


class _Move(Collective):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, route: Route, columns: Columns | None, width: int, pulling: bool) -> Tensor:
        ctx.adjoint = (route, columns, width, not pulling)
        with hidden_from_checkpoint():
            return route.pull(tensor, columns) if pulling else route.push(tensor, columns, width)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Move.apply(grad, *ctx.adjoint), None, None, None, None


def pull(local: Tensor, route: Route, columns: Columns | None = None) -> Tensor:
    return _Move.apply(local, route, columns, 0 if columns is None else local.shape[1], True)


def push(wanted: Tensor, route: Route, columns: Columns | None = None, width: int = 0) -> Tensor:
    return _Move.apply(wanted, route, columns, width, False)


class _Sum(Collective):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        with hidden_from_checkpoint():
            return group.all_reduce_(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.group), None


def sum_over_ranks(tensor: Tensor, group: Group) -> Tensor:
    return tensor if group.size == 1 else _Sum.apply(tensor, group)


def mean_over_ranks(tensor: Tensor, group: Group) -> Tensor:
    """The mean, summed in at least float32."""
    exact = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return (sum_over_ranks(exact, group) / group.size).to(tensor.dtype)


class _Scatter(Collective):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, tokens: Tensor, route: Route) -> Tensor:
        ctx.route = route
        return whole.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return pull(grad / ctx.route.group.size, ctx.route), None, None


def scatter(whole: Tensor, tokens: Tensor, gathering: Route) -> Tensor:
    """This rank's `tokens` of a tensor that all hold. On every rank, that tensor gets the mean of their gradients."""
    return _Scatter.apply(whole, tokens, gathering)
