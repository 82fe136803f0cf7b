"""The keys that this rank holds, and how queries reach all ranks' keys: by fetching them, or by visiting a cache.

Both classes take functions that work on the held keys alone, so a model's rules are written once. Such a function
gets the token numbers of some queries, as a NumPy array, and then those queries' rows of the other inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from spcore_glm_dsa.fetching import Fetching, token_numbers, upload
from spcore_glm_dsa.selection import top_k
from spcore_glm_dsa.visiting import Visiting
from torch import Tensor

from spcore import LayerCache, Mask, Shard

# (queries, *inputs) -> the scores and the int32 labels of each query's best candidates, both `[m, ..., k]`
Offer = Callable[..., tuple[Tensor, Tensor]]
# (queries, *inputs) -> `out [m, H, Dv]` and `lse [m, H]`
Attend = Callable[..., tuple[Tensor, Tensor]]
# (q, rows of the held keys) -> `out [m, H, Dv]` and `lse [m, H]`
AttendToRows = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_QUERIES_AT_ONCE = 1024  # that visit a cache, from all ranks together


class Fetched:
    """Without cached tokens: the rank has fetched all the keys that its own queries can reach.

    Attributes:
        token_of: The token number of each held key. The table ends in -1, so that an empty slot stays one.
    """

    def __init__(self, shard: Shard, reach: Mask, device: torch.device) -> None:
        self._layout = shard.layout
        self._fetching = Fetching(shard.layout, reach, device)
        self._queries = shard.layout.tokens(torch.device("cpu")).numpy()
        self._tokens = token_numbers(self._fetching.wanted[shard.layout.rank])
        self.token_of = self._fetching.token_of

    def fetch(self, local: Tensor) -> Tensor:
        return self._layout.fetch(local, self._fetching.wanted)

    def ranges(self, lo: np.ndarray, hi: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Turn ranges of tokens into ranges of the held keys."""
        return np.searchsorted(self._tokens, lo), np.searchsorted(self._tokens, hi)

    def best(self, offer: Offer, *inputs: Tensor) -> Tensor:
        """The labels of the best candidates on any rank, `[n, ..., k]`, with -1 for none."""
        _, labels = offer(self._queries, *inputs)
        return labels

    def attend(self, attend: Attend, *inputs: Tensor) -> Tensor:
        out, _ = attend(self._queries, *inputs)
        return out

    def attend_to_tokens(self, shard: Shard, attend: AttendToRows, q: Tensor, tokens: Tensor) -> Tensor:
        """Attention from `q [n, H, D]` to the `tokens [n, k]`."""
        out, _ = attend(q, self._fetching.row_of[tokens])
        return out


class Cached:
    """With cached tokens: the rank holds its share of one store, and all ranks' queries visit it. As `Fetched`."""

    def __init__(self, cache: LayerCache, name: str, entries: Tensor, numbers: Tensor) -> None:
        self._cache = cache
        self._store = (name, entries, numbers)
        self._name = name
        self.token_of = torch.cat([numbers, numbers.new_full((1,), -1)]).int()

    def ranges(self, lo: np.ndarray, hi: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._cache.ranges(self._name, lo, np.maximum(lo, hi))

    def best(self, offer: Offer, *inputs: Tensor) -> Tensor:
        def answer(*args: Any) -> Tensor:
            scores, labels = offer(*args)
            return torch.stack([scores.view(torch.int32), labels], dim=-2)  # of one dtype, they are one message

        return self._cache.visit(answer, _best_of_offers, *inputs, chunk=_QUERIES_AT_ONCE)

    def attend(self, attend: Attend, *inputs: Tensor) -> Tensor:
        return self._cache.attend(attend, *inputs, chunk=_QUERIES_AT_ONCE)

    def attend_to_tokens(self, shard: Shard, attend: AttendToRows, q: Tensor, tokens: Tensor) -> Tensor:
        return Visiting(shard, *self._store).attend(q, tokens, lambda q, _, rows: attend(q, rows))


Held = Fetched | Cached


def hold(shard: Shard, name: str, local: Tensor, reach: Mask) -> tuple[Held, Tensor]:
    """Pass on the shard's `[n, heads, size]`, to the call's cache too. Returns what this rank then holds.

    Args:
        shard: This rank's.
        name: That of the store in the cache.
        local: An entry for each of the shard's tokens.
        reach: For each query, a range that includes every key that it may score or attend to.
    """
    cache = shard.cache
    if cache is not None:
        entries, numbers = cache.append(name, local)
        if shard.forward.past:
            return Cached(cache, name, entries, numbers), entries
    memo = shard.forward.memo
    key = (Fetched, reach, local.device)
    if key not in memo:
        memo[key] = Fetched(shard, reach, local.device)
    fetched: Fetched = memo[key]
    return fetched, fetched.fetch(local)


def rows_of_blocks(held: Held, starts: np.ndarray, stops: np.ndarray) -> Tensor:
    """For each range of tokens, its rows of the held keys, filled up with -1. A last entry serves the block -1."""
    device = held.token_of.device
    first, stop = (np.append(ends, 0) for ends in held.ranges(starts, stops))
    width = int((stop - first).max(initial=1))
    rows = column(first, device) + torch.arange(width, dtype=torch.int32, device=device)
    return rows.masked_fill_(rows >= column(stop, device), -1)


def column(values: np.ndarray, device: torch.device) -> Tensor:
    """`[n]` on the host -> int32 `[n, 1]` on the device."""
    return upload(values.astype(np.int32), device)[:, None]


def _best_of_offers(offers: Tensor) -> Tensor:
    """`[ranks, m, ..., 2, k]` -> `[m, ..., k]`. A label that several ranks offer counts once, with its best score."""
    k = offers.shape[-1]
    score_bits, labels = offers.movedim(0, -2).flatten(-2).flatten(0, -3).unbind(1)  # each `[choices, ranks * k]`
    scores, by_score = score_bits.contiguous().view(torch.float32).sort(dim=1, descending=True)
    labels, by_label = labels.gather(1, by_score).sort(dim=1, stable=True)  # so ties also go to the earliest
    scores = scores.gather(1, by_label)
    scores[:, 1:].masked_fill_(labels[:, 1:] == labels[:, :-1], -math.inf)
    _, places = top_k(scores, k)
    chosen = labels.gather(1, places.clamp_min(0)).masked_fill_(places < 0, -1)
    return chosen.view(*offers.shape[1:-2], k)
