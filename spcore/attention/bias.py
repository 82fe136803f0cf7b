"""A bias on the scores that is looked up in a table, which takes its gradient."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from spcore.attention.config import LearnedBiasKind
from spcore.attention.tiles import Tile
from spcore.errors import SpcoreError

Index = Callable[[Tensor, Tensor], Tensor]
"""A function `f(query, key)` of two index tensors that broadcast against each other. It gives columns of a table."""


@dataclass(frozen=True, eq=False)
class LearnedBias:
    """`table[head, index(query, key)]` is added to the scores. A kernel finds one in `Work.learned_bias`.

    Attributes:
        table: `[heads, entries]`. In a `Work` it has the heads of that call, in at least float32.
        index: `index(query, key)`, on index tensors that broadcast, gives each pair's column of the table.
        by_distance: Whether the column is the key's position less the query's, counted from the table's middle, and
            the first or the last for all pairs that are further apart.
        positions: For a bias by distance, a `Work` may give those of the rows of `q`, and of `k`, as two int64 NumPy
            arrays. They show, without a wait for the device, which tiles have a single column.
        gradient: In `Kernel.backward`, if the table takes a gradient: shaped like it. The kernel adds the gradient of
            each pair's score to that pair's entry, in place.
    """

    table: Tensor
    index: Index
    by_distance: bool = False
    positions: tuple[np.ndarray, np.ndarray] | None = None
    gradient: Tensor | None = None

    def values(self, tile: Tile) -> Tensor:
        """The bias of a tile's rectangle, `[heads, queries, keys]`."""
        return self.table.gather(1, self._columns(tile)).unflatten(1, tile.shape)

    def add_gradient(self, tile: Tile, d_scores: Tensor) -> None:
        """Add the scores' gradient `[heads, queries, keys]`, which is 0 at hidden pairs, to `gradient`, if any."""
        if self.gradient is None:
            return
        # Summed apart, since one pair's small term would be lost in the total of all tiles.
        piece = torch.zeros_like(self.gradient)
        self.gradient.add_(piece.scatter_add_(1, self._columns(tile), d_scores.flatten(1).to(piece.dtype)))

    def _columns(self, tile: Tile) -> Tensor:
        """`[heads, queries * keys]`, with the memory of one head."""
        query = torch.arange(tile.q_start, tile.q_stop, device=self.table.device)[:, None]
        key = torch.arange(tile.k_start, tile.k_stop, device=self.table.device)[None]
        return self.index(query, key).expand(tile.shape).reshape(1, -1).expand(len(self.table), -1)


def kind_for_heads(bias: LearnedBias | None, heads: int) -> LearnedBiasKind:
    """`AttentionConfig.learned_bias`, for a layer with so many heads."""
    if bias is None:
        return "none"
    if len(bias.table) != heads:
        raise SpcoreError(f"The learned bias's table has {len(bias.table)} rows for {heads} heads. Give one for each.")
    return "by_distance" if bias.by_distance else "by_index"


def distance_index(entries: int) -> Index:
    """The index of a table whose middle column is for the query's own key."""
    reach = entries // 2
    return lambda query, key: (key - query).clamp(-reach, reach) + reach


def on_local_rows(
    bias: LearnedBias,
    heads: slice,
    query_tokens: Tensor,
    key_tokens: Tensor,
    positions: tuple[np.ndarray, np.ndarray] | None = None,
) -> LearnedBias:
    """A mask's bias takes token numbers, but a kernel counts the rows and heads of its own tensors."""
    index = bias.index
    return replace(
        bias,
        table=bias.table.detach()[heads],
        index=lambda query, key: index(query_tokens[query], key_tokens[key]),
        positions=positions,
        gradient=None if bias.gradient is None else bias.gradient[heads],
    )
