"""An indexer that scores groups of tokens, as GLM-5-Next's does.

A group is so many consecutive real tokens of a document. It belongs to the rank that holds its last token, which
fetches the others as a halo, and lets the stock code pool them into one key. Only those keys travel further. A query
attends to all tokens of its best groups, and may add those of its own group that is not finished yet.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import spcore
from spcore import Layout, Runs, Shard
from spcore_glm_dsa.fetching import Fetching, token_numbers, upload
from spcore_glm_dsa.indexer import Operands, Scores
from spcore_glm_dsa.selection import top_keys
from spcore_glm_dsa.visiting import Visiting

_STORE = "pooled indexer keys"
_UNFINISHED = "unfinished group"


def prepare_groups(
    original: Callable[..., Any], states: Tensor, attention_mask: object, group_size: int, **kwargs: Any
) -> tuple[Tensor, None]:
    """In place of `prepare_compression_groups`: `[1, n, size]` -> `[1, this rank's groups, group_size, size]`."""
    shard = spcore.current_shard()
    return Groups.of(shard, group_size, states.device).members_states(shard, states[0])[None], None


def select_groups(
    original: Callable[..., Any],
    scores: Scores,
    attention_mask: object,
    budget: int,
    group_size: int,
    include_tail: bool = True,
    **kwargs: Any,
) -> Tensor:
    """In place of `select_compression_indices`: the token numbers of each query's keys, `[1, n, top_k]`."""
    shard = spcore.current_shard()
    operands = scores.operands()
    groups = Groups.of(shard, group_size, operands.q.device)
    tokens = groups.members[groups.select(shard, operands, budget // group_size)].flatten(1)
    if include_tail:
        tokens = torch.cat([tokens, groups.unfinished], dim=1)
    return tokens[None]


class Groups:
    """The groups of one pass, cached ones included. They are numbered in order, and tokens as in the mask.

    Attributes:
        members: The tokens of each group, `[groups + 1, size]`. The last row is -1, so that an empty slot stays one.
        unfinished: For each local query, the tokens up to it that are in no finished group: `[n, size - 1]`, or -1.
        last_tokens: The last token of each group.
    """

    def __init__(self, shard: Shard, size: int, device: torch.device) -> None:
        layout, mask = shard.layout, shard.mask
        self._size = size
        self._batch_size, self._length = shard.forward.shape
        self._past = shard.forward.past

        # Padding attends to nothing, and a real token's range starts with its document.
        is_real = mask.widths > 0
        self._real_tokens = np.flatnonzero(is_real)
        self._real_before = np.append(0, is_real.cumsum())
        in_document = self._real_before[1:] - self._real_before[mask.lo]
        self._left_over = np.where(is_real, in_document % size, 0)
        self.last_tokens = np.flatnonzero(is_real & (self._left_over == 0))
        members = self._latest(self.last_tokens, np.full(len(self.last_tokens), size), size)
        self.members = upload(np.vstack([members, np.full((1, size), -1)]).astype(np.int32), device)

        queries = self._in_mask(layout.tokens(torch.device("cpu")).numpy())
        self.unfinished = upload(self._latest(queries, self._left_over[queries], size - 1).astype(np.int32), device)

        # The groups that end at each rank's tokens, and what that rank needs to pool them.
        tokens_by_rank = [self._in_mask(token_numbers(runs)) for runs in layout.runs]
        groups_by_rank = [np.flatnonzero(np.isin(self.last_tokens, tokens)) for tokens in tokens_by_rank]
        own_groups = groups_by_rank[layout.rank]
        self._own_rows = upload(np.searchsorted(queries, self.last_tokens[own_groups]), device)
        self._key_runs = [_runs(groups) for groups in groups_by_rank]
        to_keep = self._unfinished_of_rows() if shard.cache is not None else np.zeros((0, size - 1), dtype=np.int64)
        needed = [np.union1d(members[groups], to_keep) for groups in groups_by_rank]
        needed = [tokens[(tokens >= 0) & (tokens % self._length >= self._past)] for tokens in needed]
        self._halos = [_runs(self._in_layout(tokens)) for tokens in needed]

        # The tokens behind the rows that `members_states` joins: the fetched ones, then the cached ones.
        at_hand = needed[layout.rank]
        if self._past:
            at_hand = np.append(at_hand, self._unfinished_of_rows(self._past))
        row_of = np.zeros(len(mask) + 1, dtype=np.int64)
        row_of[at_hand] = np.arange(len(at_hand))
        row_of[-1] = len(at_hand)  # an empty slot reads the zeros that follow them
        self._member_rows = upload(row_of[members[own_groups]], device)
        self._rows_to_keep = upload(row_of[to_keep], device)

    @classmethod
    def of(cls, shard: Shard, size: int, device: torch.device) -> Groups:
        """The one that all layers of this pass share."""
        memo = shard.forward.memo
        key = (cls, shard.mask, size, device)
        if key not in memo:
            memo[key] = cls(shard, size, device)
        return memo[key]

    def members_states(self, shard: Shard, states: Tensor) -> Tensor:
        """From the shard's `[n, width]` to `[this rank's groups, size, width]`. A collective."""
        cache = shard.cache
        parts = [shard.layout.fetch(states, self._halos)]
        if cache is not None and self._past:
            parts.append(cache.state[_UNFINISHED].flatten(0, 1))
        at_hand = torch.cat([*parts, states.new_zeros(1, states.shape[1])])
        if cache is not None:
            cache.state[_UNFINISHED] = at_hand[self._rows_to_keep]
        return at_hand[self._member_rows]

    def select(self, shard: Shard, operands: Operands, k: int) -> Tensor:
        """Each local query's best `k` groups, `[n, k]`, given the keys of this rank's groups. A collective."""
        q, weights, keys = operands
        cache = shard.cache
        if cache is not None:
            # A store has an entry for each token, so a group's key is its last token's.
            by_token = keys.new_zeros(len(q), keys.shape[1]).index_copy_(0, self._own_rows, keys)
            entries, numbers = cache.append(_STORE, by_token[:, None])
            if self._past:
                return _VisitingGroups(shard, entries, numbers, self.last_tokens).select(q, weights, k)

        fetching = Fetching.of(shard, q.device)
        wanted = [self._ending_in(runs) for runs in fetching.wanted]
        if not len(keys):
            keys = keys.new_zeros(1, keys.shape[1])  # the layout's dummy row
        fetched = Layout(shard.layout.group, self._key_runs).fetch(keys, wanted)

        groups = token_numbers(wanted[shard.layout.rank])
        # `fetching.ranges` count the tokens that this rank sees. A query sees the groups that end at one in its range.
        fetched_tokens = token_numbers(fetching.wanted[shard.layout.rank])
        last_rows = np.searchsorted(fetched_tokens, self.last_tokens[groups])
        lo, hi = (np.searchsorted(last_rows, ends) for ends in fetching.ranges)
        most_visible = max(int(shard.mask.widths.max()) // self._size, 1)
        rows, _ = top_keys(shard, q, weights, fetched, (lo, hi), min(k, most_visible), None)
        return upload(np.append(groups, -1), q.device)[rows]

    def _latest(self, tokens: np.ndarray, counts: np.ndarray, width: int) -> np.ndarray:
        """The last `counts[i]` real tokens up to `tokens[i]`, as `[len(tokens), width]`, filled up with -1."""
        slots = np.arange(width)
        first = self._real_before[tokens + 1] - counts
        places = np.where(slots < counts[:, None], first[:, None] + slots, -1)
        return np.append(self._real_tokens, -1)[places]

    def _unfinished_of_rows(self, length: int | None = None) -> np.ndarray:
        """The tokens of each batch row's unfinished group after so many tokens, by default all: `[batch, size - 1]`."""
        starts = np.arange(self._batch_size) * self._length
        stops = starts + (length or self._length)
        counts = (self._real_before[stops] - self._real_before[starts]) % self._size
        return self._latest(stops - 1, counts, self._size - 1)

    def _ending_in(self, runs: Runs) -> Runs:
        """The groups whose last token is one of these."""
        edges = np.searchsorted(self.last_tokens, runs)
        return _runs(token_numbers(edges.tolist()))

    def _in_mask(self, tokens: np.ndarray) -> np.ndarray:
        """From the layout's token numbers, which count only new tokens, to the mask's."""
        return tokens + (tokens // (self._length - self._past) + 1) * self._past

    def _in_layout(self, tokens: np.ndarray) -> np.ndarray:
        return tokens - (tokens // self._length + 1) * self._past


class _VisitingGroups(Visiting):
    """Scores only the entries at which a group ends, and selects group numbers."""

    def __init__(self, shard: Shard, entries: Tensor, numbers: Tensor, last_tokens: np.ndarray) -> None:
        super().__init__(shard, _STORE, entries, numbers)
        slots, next_slots = self.cache.ranges(_STORE, last_tokens, last_tokens + 1)
        groups_here = np.flatnonzero(next_slots > slots)
        self._last_tokens = last_tokens[groups_here]
        self.entries = self.entries[upload(slots[groups_here], entries.device)]
        self.numbers = upload(groups_here, entries.device)

    def candidates(self, queries: np.ndarray, token_of: Tensor) -> tuple[tuple[np.ndarray, np.ndarray], None]:
        mask = self.shard.mask
        lo, hi = (np.searchsorted(self._last_tokens, ends[queries]) for ends in (mask.lo, mask.hi))
        return (lo, hi), None


def _runs(numbers: np.ndarray) -> Runs:
    """Ascending numbers, as runs."""
    if not len(numbers):
        return ()
    breaks = np.flatnonzero(np.diff(numbers) > 1)
    starts, stops = numbers[np.append(0, breaks + 1)], numbers[np.append(breaks, -1)] + 1
    return tuple(zip(starts.tolist(), stops.tolist(), strict=True))
