"""Brings each group's tokens together, on the rank that holds the last of them. The others are its halo."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from spcore import Layout, Runs, Shard
from spcore_glm_dsa.fetching import token_numbers, upload
from spcore_glm_dsa.pooled.groups import Groups


class Pooling:
    """The groups that the new tokens of one pass complete, and who pools each. Without a cache, those are all.

    Attributes:
        new_groups: Their numbers among all `Groups`.
        layout: Which rank pools which of them. It numbers the new groups alone.
    """

    def __init__(self, shard: Shard, groups: Groups, device: torch.device) -> None:
        self._groups = groups
        self._device = device
        self._tokens = shard.layout
        self._past = shard.forward.past
        self._length = shard.forward.shape[1]

        last_tokens = self._among_new(groups.members[:, -1])
        self.new_groups = np.flatnonzero(last_tokens >= 0)
        self._last_tokens = last_tokens[self.new_groups]
        self.layout = Layout(self._tokens.group, [self.ending_in(runs) for runs in self._tokens.runs])

        # Every rank works out what every rank fetches, so that no request has to be sent.
        members = [groups.members[self.new_groups[token_numbers(runs)]] for runs in self.layout.runs]
        self._wanted = [self._new_runs(theirs) for theirs in members]
        self._rows = self._source_rows(members[self.layout.rank])

    @classmethod
    def of(cls, shard: Shard, groups: Groups, device: torch.device) -> Pooling:
        """The one that all layers of this pass share."""
        memo = shard.forward.memo
        if (cls, groups, device) not in memo:
            memo[cls, groups, device] = cls(shard, groups, device)
        return memo[cls, groups, device]

    def ending_in(self, tokens: Runs) -> Runs:
        """The new groups whose last token is among these of the layout's."""
        bounds = np.searchsorted(self._last_tokens, np.array(tokens, dtype=np.int64).reshape(-1, 2))
        return tuple((start, stop) for start, stop in bounds.tolist() if start < stop)

    def members(self, local: Tensor, unfinished: Tensor | None) -> Tensor:
        """The shard's `[n, D]` -> `[layout.rows, size, D]`, the tokens of this rank's groups. A collective.

        `unfinished` is what `left_over` returned in the call before this one, if there is a cache to continue.
        """
        members = self._collect(local, unfinished, self._wanted, self._rows)
        return members if len(members) else members.new_zeros(1, *members.shape[1:])  # the layout's dummy row

    def left_over(self, local: Tensor, unfinished: Tensor | None) -> Tensor:
        """`[batch, size - 1, D]`: each row's unfinished group, on every rank. A collective."""
        tokens = self._groups.unfinished_at_ends()
        wanted = [self._new_runs(tokens)] * self._tokens.size
        return self._collect(local, unfinished, wanted, self._source_rows(tokens))

    def _collect(self, local: Tensor, unfinished: Tensor | None, wanted: list[Runs], rows: Tensor) -> Tensor:
        sources = [self._tokens.fetch(local, wanted)]
        if unfinished is not None:
            sources.append(unfinished.flatten(0, 1).to(local.dtype))
        sources.append(local.new_zeros(1, local.shape[1]))
        return torch.cat(sources)[rows]

    def _source_rows(self, members: np.ndarray) -> Tensor:
        """Where `_collect` finds the tokens `[groups, slots]`: fetched, cached in the same slot, or none at -1."""
        new = self._among_new(members)
        is_new = new >= 0
        among_fetched = is_new.cumsum().reshape(new.shape) - 1
        batch_rows = members // self._length
        among_cached = is_new.sum() + batch_rows * (self._groups.size - 1) + np.arange(members.shape[1])
        return upload(np.select([is_new, members >= 0], [among_fetched, among_cached], -1), self._device)

    def _among_new(self, tokens: np.ndarray) -> np.ndarray:
        """The layout's numbers for the mask's: -1 for a cached token, and for none."""
        batch_rows, positions = np.divmod(tokens, self._length)
        is_new = (tokens >= 0) & (positions >= self._past)
        return np.where(is_new, tokens - (batch_rows + 1) * self._past, -1)

    def _new_runs(self, members: np.ndarray) -> Runs:
        new = self._among_new(members)
        return _runs_of(new[new >= 0])


def _runs_of(ascending: np.ndarray) -> Runs:
    if not len(ascending):
        return ()
    last_of_run = np.flatnonzero(np.diff(ascending) > 1)
    starts = ascending[np.append(0, last_of_run + 1)]
    stops = ascending[np.append(last_of_run, -1)] + 1
    return tuple(zip(starts.tolist(), stops.tolist(), strict=True))
