"""Tiles: the full, causal or banded rectangles into which a mask is cut."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Tile(NamedTuple):
    """A rectangle of attention scores, of which a diagonal band is visible.

    The diagonal runs through the bottom-right corner, as in FlashAttention: the last query's diagonal key is the last
    key. So `(left, right)` is `(None, None)` for a full tile, `(None, 0)` for a causal one, and `(w - 1, 0)` for a
    sliding window of `w` keys. Every query sees a key and every key is seen, hence neither is ever negative.

    Attributes:
        q_start: The first query.
        q_stop: The query after the last.
        k_start: The first key.
        k_stop: The key after the last.
        left: How many keys a query sees before its diagonal key. None is no limit.
        right: How many keys a query sees after its diagonal key. None is no limit.
    """

    q_start: int
    q_stop: int
    k_start: int
    k_stop: int
    left: int | None = None
    right: int | None = None

    @property
    def queries(self) -> slice:
        """The tile's rows of `q`."""
        return slice(self.q_start, self.q_stop)

    @property
    def keys(self) -> slice:
        """The tile's rows of `k` and `v`."""
        return slice(self.k_start, self.k_stop)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of queries and of keys."""
        return self.q_stop - self.q_start, self.k_stop - self.k_start

    @property
    def is_full(self) -> bool:
        """Whether every query sees every key."""
        return self.left is None and self.right is None

    @property
    def is_causal(self) -> bool:
        """Whether it is square, with each query seeing the keys up to its own."""
        return self.left is None and self.right == 0 and self.shape[0] == self.shape[1]

    @property
    def area(self) -> int:
        """The number of visible (query, key) pairs."""
        queries, keys = self.shape
        # The sides of the hidden triangles in the top-right and the bottom-left corner.
        above = 0 if self.right is None else max(queries - 1 - self.right, 0)
        below = 0 if self.left is None else max(keys - 1 - self.left, 0)
        return queries * keys - above * (above + 1) // 2 - below * (below + 1) // 2

    def clip(self, q_start: int, q_stop: int, k_start: int, k_stop: int) -> Tile | None:
        """The part inside a rectangle, less any query or key that takes no part; None if nothing is visible."""
        q_start, q_stop = max(q_start, self.q_start), min(q_stop, self.q_stop)
        k_start, k_stop = max(k_start, self.k_start), min(k_stop, self.k_stop)

        # A pair is visible if `lowest <= key - query <= highest`. Without a limit, take one that hides nothing.
        diagonal = self.k_stop - self.q_stop
        lowest = k_start - q_stop if self.left is None else diagonal - self.left
        highest = k_stop - q_start if self.right is None else diagonal + self.right

        # Drop the queries that see no key, and then the keys that no query sees.
        q_start, q_stop = max(q_start, k_start - highest), min(q_stop, k_stop - lowest)
        k_start, k_stop = max(k_start, q_start + lowest), min(k_stop, q_stop + highest)
        if q_start >= q_stop or k_start >= k_stop:
            return None

        # Measure the band from the new diagonal. A side that hides not even its corner has no limit.
        diagonal = k_stop - q_stop
        left = None if q_stop - 1 + lowest <= k_start else diagonal - lowest
        right = None if q_start + highest >= k_stop - 1 else highest - diagonal
        return Tile(q_start, q_stop, k_start, k_stop, left, right)

    def shift(self, queries: int, keys: int) -> Tile:
        """The same tile, with `queries` added to its query numbers and `keys` to its key numbers."""
        q_start, q_stop, k_start, k_stop, left, right = self
        return Tile(q_start + queries, q_stop + queries, k_start + keys, k_stop + keys, left, right)

    def blocks(self, queries: int, keys: int) -> Iterator[Tile]:
        """Cut into tiles of at most `queries` by `keys`, leaving out those with nothing visible."""
        for q_start in range(self.q_start, self.q_stop, queries):
            strip = self.clip(q_start, q_start + queries, self.k_start, self.k_stop)
            assert strip is not None
            for k_start in range(strip.k_start, strip.k_stop, keys):
                block = strip.clip(q_start, q_start + queries, k_start, k_start + keys)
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
