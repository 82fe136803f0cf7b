"""Rows that are picked from a split tensor, and stay on their ranks until it is known where they are needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from spcore.distributed import collectives, runs
from spcore.distributed.collectives import Route
from spcore.distributed.layout import Layout
from spcore.distributed.runs import Runs


@dataclass(frozen=True)
class Selection:
    """Stands for `source[rows]`, where `source` is the whole tensor of which `local` is this rank's shard.

    Reordering, cutting and joining such tensors changes only `rows`. So however often a token is rearranged, it
    travels once. All ranks must hold the same `rows`.

    Attributes:
        local: `[layout.rows, *features]`.
        layout: Of the source.
        rows: For each token, its row in the source. Its shape is that of the tokens.
    """

    local: Tensor
    layout: Layout
    rows: np.ndarray

    @classmethod
    def of_all(cls, local: Tensor, layout: Layout, token_shape: tuple[int, ...]) -> Selection:
        return cls(local, layout, np.arange(layout.total).reshape(token_shape))

    def with_rows(self, rows: np.ndarray) -> Selection:
        return replace(self, rows=rows)

    def on(self, layout: Layout) -> Tensor:
        """An all-to-all, which gives this rank its tokens under another layout: `[layout.rows, *features]`."""
        flat = self.rows.reshape(-1)
        wanted = [_as_runs(flat[runs.numbers(tokens)]) for tokens in layout.runs_with_dummies]
        mine = flat[runs.numbers(layout.runs_with_dummies[layout.rank])]
        return _arranged(self.layout.fetch(self.local, wanted), wanted[layout.rank], mine)

    def whole(self) -> Tensor:
        """An all-gather: `[*token shape, *features]`."""
        wanted = _as_runs(self.rows)
        fetched = self.layout.fetch(self.local, [wanted] * self.layout.size)
        return _arranged(fetched, wanted, self.rows.reshape(-1)).unflatten(0, self.rows.shape)

    def adjoint(self) -> Callable[[Tensor], Tensor]:
        """Of `whole`: from its gradient to that of `local`."""
        rows, layout = self.rows, self.layout  # the function outlives `local`

        def push(grad: Tensor) -> Tensor:
            distinct, places = np.unique(rows.reshape(-1), return_inverse=True)
            flat = grad.flatten(0, rows.ndim - 1)
            summed = flat.new_zeros(len(distinct), *flat.shape[1:]).index_add(0, upload(places, flat), flat)
            route = Route(layout.group, layout.runs, [runs.from_numbers(distinct)] * layout.size)
            return collectives.push(summed, route)

        return push

    def in_place(self) -> tuple[Tensor, Layout]:
        """The layout that leaves each token on the rank that holds its row, and this rank's shard. Nothing travels."""
        flat = self.rows.reshape(-1)
        holders = _holders(self.layout, flat)
        starts = np.flatnonzero(np.diff(holders, prepend=-1))
        stops = np.append(starts[1:], len(flat))
        owned: list[list[tuple[int, int]]] = [[] for _ in range(self.layout.size)]
        for holder, start, stop in zip(holders[starts].tolist(), starts.tolist(), stops.tolist(), strict=True):
            owned[holder].append((start, stop))
        layout = Layout(self.layout.group, [tuple(tokens) for tokens in owned])

        mine = flat[holders == layout.rank]
        if len(mine) == 0:
            return self.local[:1], layout  # any row serves as the dummy
        return _arranged(self.local, self.layout.runs[layout.rank], mine), layout


def with_one_source(selections: Sequence[Selection]) -> list[Selection]:
    """The same tensors, picked from one source, so that their `rows` can be mixed. Nothing travels."""
    sources = {_source_key(selection): selection for selection in selections}
    if len(sources) == 1:
        return list(selections)

    # The new source is the concatenation of the old ones.
    group = selections[0].layout.group
    offsets = {}
    owned: list[list[tuple[int, int]]] = [[] for _ in range(group.size)]
    total = 0
    for key, source in sources.items():
        offsets[key] = total
        for tokens, source_tokens in zip(owned, source.layout.runs, strict=True):
            tokens += [(total + start, total + stop) for start, stop in source_tokens]
        total += source.layout.total
    layout = Layout(group, [runs.union(tokens) for tokens in owned])

    # A part without rows is kept, so that the backward pass reaches every source on every rank.
    parts = [source.local[: source.layout.counts[group.rank]] for source in sources.values()]
    if layout.counts[group.rank] == 0:
        parts[0] = selections[0].local  # the dummy row
    local = torch.cat(parts)
    return [Selection(local, layout, each.rows + offsets[_source_key(each)]) for each in selections]


def _source_key(selection: Selection) -> tuple[int, int]:
    return id(selection.layout), id(selection.local)


def _as_runs(rows: np.ndarray) -> Runs:
    return runs.from_numbers(runs.distinct(rows.reshape(-1)))


def _holders(layout: Layout, rows: np.ndarray) -> np.ndarray:
    """The rank that holds each of these rows."""
    starts, ranks = np.array(sorted((start, rank) for rank, own in enumerate(layout.runs) for start, _ in own)).T
    return ranks[np.searchsorted(starts, rows, side="right") - 1]


def _arranged(tensor: Tensor, held: Runs, rows: np.ndarray) -> Tensor:
    """These rows of the source, from a tensor that has its rows `held`."""
    numbers = runs.numbers(held)
    if np.array_equal(numbers, rows):
        return tensor
    return tensor.index_select(0, upload(np.searchsorted(numbers, rows), tensor))


def upload(places: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(places).to(like.device, non_blocking=True)
