"""Tiles: the full, causal or banded rectangles into which a mask is cut."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Tile(NamedTuple):
    """Queries `q_start .. q_stop` against keys `k_start .. k_stop`.

    The diagonal runs through the bottom-right corner, as in FlashAttention. A query sees `left` keys before its
    diagonal key and `right` keys after it; None is no limit. So a full tile is `(None, None)` and a causal one
    `(None, 0)`. Every query sees a key and every key is seen, hence `left` and `right` are never negative.
    """

    q_start: int
    q_stop: int
    k_start: int
    k_stop: int
    left: int | None = None
    right: int | None = None

    @property
    def queries(self) -> slice:
        return slice(self.q_start, self.q_stop)

    @property
    def keys(self) -> slice:
        return slice(self.k_start, self.k_stop)

    @property
    def shape(self) -> tuple[int, int]:
        return self.q_stop - self.q_start, self.k_stop - self.k_start

    @property
    def is_full(self) -> bool:
        return self.left is None and self.right is None

    @property
    def is_causal(self) -> bool:
        """Square, with each query seeing the keys up to its own."""
        return self.left is None and self.right == 0 and self.shape[0] == self.shape[1]

    @property
    def area(self) -> int:
        """The number of visible (query, key) pairs."""
        queries, keys = self.shape
        above = 0 if self.right is None else max(queries - 1 - self.right, 0)
        below = 0 if self.left is None else max(keys - 1 - self.left, 0)
        return queries * keys - above * (above + 1) // 2 - below * (below + 1) // 2

    def clip(self, q_start: int, q_stop: int, k_start: int, k_stop: int) -> Tile | None:
        """The part inside a rectangle, less any query or key that takes no part; None if nothing is visible."""
        q0, q1 = max(q_start, self.q_start), min(q_stop, self.q_stop)
        k0, k1 = max(k_start, self.k_start), min(k_stop, self.k_stop)
        diagonal = self.k_stop - self.q_stop
        low = k0 - q1 if self.left is None else diagonal - self.left  # bounds on key - query
        high = k1 - q0 if self.right is None else diagonal + self.right
        q0, q1 = max(q0, k0 - high), min(q1, k1 - low)
        k0, k1 = max(k0, q0 + low), min(k1, q1 + high)
        if q0 >= q1 or k0 >= k1:
            return None
        left = None if q1 - 1 + low <= k0 else k1 - q1 - low
        right = None if q0 + high >= k1 - 1 else high - (k1 - q1)
        return Tile(q0, q1, k0, k1, left, right)

    def shift(self, queries: int, keys: int) -> Tile:
        q0, q1, k0, k1, left, right = self
        return Tile(q0 + queries, q1 + queries, k0 + keys, k1 + keys, left, right)

    def blocks(self, queries: int, keys: int) -> Iterator[Tile]:
        """Cut into tiles of at most `queries` by `keys`, leaving out those with nothing visible."""
        for q0 in range(self.q_start, self.q_stop, queries):
            strip = self.clip(q0, q0 + queries, self.k_start, self.k_stop)
            assert strip is not None
            for k0 in range(strip.k_start, strip.k_stop, keys):
                block = strip.clip(q0, q0 + queries, k0, k0 + keys)
                assert block is not None
                yield block

    def visible(self, device: torch.device) -> Tensor:
        """The band as a bool `[queries, keys]`."""
        queries, keys = self.shape
        band = torch.ones(queries, keys, dtype=torch.bool, device=device)
        if self.right is not None:
            band.tril_(keys - queries + self.right)
        if self.left is not None:
            band.triu_(keys - queries - self.left)
        return band
