"""Differentiable collectives. Each one's backward pass is its true adjoint."""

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
"""For each rank, its part of dimension 1 (heads or channels): a slice, or a tensor of indices."""

_connected_devices: WeakKeyDictionary[Group, set[torch.device]] = WeakKeyDictionary()


def connect(group: Group, device: torch.device) -> None:
    """Set up the device's backend, once. Every rank calls this before transfers in which some may take no part.

    A backend sets itself up in its first call on a group, which all ranks must join. Control messages do not see to
    that where they travel on the CPU.
    """
    if device.type == "cpu":
        return
    connected = _connected_devices.setdefault(group, set())
    if device not in connected:
        group.all_reduce_(torch.zeros(1, dtype=torch.int32, device=device))
        connected.add(device)


class Route:
    """An uneven all-to-all, which brings each rank the tokens that it wants from the ranks that own them.

    A rank that owns nothing has one dummy row, which is never sent.

    Args:
        group: the ranks.
        owned: for each rank, the tokens that it holds.
        wanted: for each rank, the tokens that it is to get. Several ranks may want the same one.
    """

    def __init__(self, group: Group, owned: Sequence[Runs], wanted: Sequence[Runs]) -> None:
        self.group = group
        owned_here = owned[group.rank]
        wanted_here = wanted[group.rank]
        self._local_rows = max(runs.count(owned_here), 1)
        self._wanted_rows = runs.count(wanted_here)
        # By peer: the rows of the local tensor that it wants, and the rows of the pulled tensor that it owns.
        self._sources = [_common_rows(owned_here, theirs) for theirs in wanted]
        self._places = [_common_rows(wanted_here, theirs) for theirs in owned]

    def pull(self, local: Tensor, columns: Columns | None = None) -> Tensor:
        """`[local rows, C, ...]` -> `[wanted rows, C, ...]`, in token order; with `columns`, a part of `C`."""
        rank, device = self.group.rank, local.device
        connect(self.group, device)
        sends = {peer: runs.take(local, source.on(device)) for peer, source in enumerate(self._sources)}
        if columns is not None:
            sends = {peer: part[:, _on_device(columns[peer], device)] for peer, part in sends.items()}
        own = sends.pop(rank)
        row_shape = own.shape[1:]
        result = local.new_empty(self._wanted_rows, *row_shape)

        # A peer's rows arrive straight in the result if they lie side by side there, and otherwise in a buffer.
        places = [place.on(device) for place in self._places]
        receives = {}
        for peer, place in enumerate(places):
            if peer != rank:
                receives[peer] = result[place] if isinstance(place, slice) else own.new_empty(len(place), *row_shape)
        transfer = self.group.transfer(sends, receives)
        result[places[rank]] = own
        transfer.wait()
        for peer, part in receives.items():
            if not isinstance(places[peer], slice):
                result[places[peer]] = part
        return result

    def push(self, wanted: Tensor, columns: Columns | None = None, width: int = 0) -> Tensor:
        """The adjoint of `pull`: sums rows back into their owners. With `columns`, `width` is the whole of `C`."""
        rank, device = self.group.rank, wanted.device
        connect(self.group, device)
        sends = {peer: runs.take(wanted, place.on(device)) for peer, place in enumerate(self._places)}
        own = sends.pop(rank)
        row_shape = wanted.shape[1:] if columns is None else (width, *wanted.shape[2:])
        parts = {}
        for peer, source in enumerate(self._sources):
            if peer != rank:
                shape = row_shape if columns is None else (_count(columns[peer], width), *row_shape[1:])
                parts[peer] = wanted.new_empty(source.count, *shape)
        self.group.transfer(sends, parts).wait()
        parts[rank] = own

        sum_dtype = torch.promote_types(wanted.dtype, torch.float32) if wanted.is_floating_point() else wanted.dtype
        result = wanted.new_zeros(self._local_rows, *row_shape, dtype=sum_dtype)
        for peer, source in enumerate(self._sources):
            part = parts.pop(peer)  # so that each is freed once it is added
            rows = source.on(device)
            if columns is None:
                runs.add_rows(result, rows, part)
                continue
            their_columns = _on_device(columns[peer], device)
            if isinstance(their_columns, slice):
                runs.add_rows(result[:, their_columns], rows, part)
            else:
                all_columns = result.new_zeros(len(part), *row_shape).index_add_(1, their_columns, part.to(sum_dtype))
                runs.add_rows(result, rows, all_columns)
        return result.to(wanted.dtype)


def _common_rows(mine: Runs, theirs: Runs) -> RowCache:
    """In a tensor that holds the tokens `mine`, the rows of those that are also in `theirs`."""
    return RowCache(runs.positions(runs.intersection(mine, theirs), mine))


def _on_device(columns: slice | Tensor, device: torch.device) -> slice | Tensor:
    """Indexing with a CPU tensor would make the host wait for the device."""
    return columns if isinstance(columns, slice) else columns.to(device, non_blocking=columns.is_cpu)


def _count(columns: slice | Tensor, width: int) -> int:
    return len(range(width)[columns]) if isinstance(columns, slice) else len(columns)


class Collective(torch.autograd.Function):
    """An operation whose backward pass communicates, and so must be in every rank's graph or in none."""


class _Move(Collective):
    """A pull or a push. Each is the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, route: Route, columns: Columns | None, width: int, is_pull: bool) -> Tensor:
        ctx.adjoint_arguments = (route, columns, width, not is_pull)
        with hidden_from_checkpoint():
            return route.pull(tensor, columns) if is_pull else route.push(tensor, columns, width)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Move.apply(grad, *ctx.adjoint_arguments), None, None, None, None


def pull(local: Tensor, route: Route, columns: Columns | None = None) -> Tensor:
    """`Route.pull`, differentiable."""
    width = 0 if columns is None else local.shape[1]
    return _Move.apply(local, route, columns, width, True)


def push(wanted: Tensor, route: Route, columns: Columns | None = None, width: int = 0) -> Tensor:
    """`Route.push`, differentiable."""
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
    """A differentiable all-reduce."""
    return tensor if group.size == 1 else _Sum.apply(tensor, group)


def mean_over_ranks(tensor: Tensor, group: Group) -> Tensor:
    """The mean, summed in at least float32."""
    widened = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return (sum_over_ranks(widened, group) / group.size).to(tensor.dtype)


class _Scatter(Collective):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, tokens: Tensor, route: Route) -> Tensor:
        ctx.route = route
        return whole.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return pull(grad / ctx.route.group.size, ctx.route), None, None


def scatter(whole: Tensor, tokens: Tensor, gathering: Route) -> Tensor:
    """This rank's `tokens` of a tensor that all hold. On every rank, that tensor gets the mean of their gradients.

    `gathering` is the route that brings every rank all the tokens.
    """
    return _Scatter.apply(whole, tokens, gathering)
