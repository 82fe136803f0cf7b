"""Pools groups of tokens into compressed entries. An entry is made on the rank that runs its group's last token."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from spcore_glm_dsa.fetching import token_numbers, upload
from torch import Tensor

from spcore import Layout, Shard
from spcore_deepseek_v4.halos import Halo
from spcore_deepseek_v4.tokens import RealTokens, row_ends, with_cached


class Pooling:
    """The entries that a pass completes, numbered through the batch. The layers with one rate and overlap share it.

    Attributes:
        layout: Which rank makes which entries. A rank without any makes a dummy one.
        last_tokens: For each entry, the last token of its group.
        entries_before: For each of the pass's new tokens, how many entries the earlier ones complete.
        visible: For each token, how many of its document's entries it may see, cached ones included.
    """

    def __init__(self, shard: Shard, real: RealTokens, rate: int, overlap: int, device: torch.device) -> None:
        forward, rank = shard.forward, shard.layout.rank
        self.visible = np.where(real.is_real, real.counts // rate, 0)
        self._rate = rate
        self._overlap = overlap

        ends_group = real.is_real & (real.counts % rate == 0)
        ends_group = ends_group.reshape(forward.shape)[:, forward.past :].ravel()
        self.last_tokens = with_cached(forward, np.flatnonzero(ends_group))
        self.entries_before = np.append(0, ends_group.cumsum())
        owned = []
        for runs in shard.layout.runs:
            entry_runs = [(int(self.entries_before[start]), int(self.entries_before[stop])) for start, stop in runs]
            owned.append(tuple((start, stop) for start, stop in entry_runs if start < stop))
        self.layout = Layout(shard.layout.group, owned)

        width = (1 + overlap) * rate
        by_rank = [self.last_tokens[token_numbers(runs)] for runs in owned]
        members = [real.latest(tokens, width) if len(tokens) else np.full((1, width), -1) for tokens in by_rank]
        self._halo = Halo(shard, members, lambda length: real.latest(row_ends(forward, length), width), device)

        own = by_rank[rank]
        starts = real.counts[own] - rate if len(own) else np.zeros(1, dtype=np.int64)
        offsets = real.position_offsets[own] if len(own) else 0
        self._counts = upload(starts[:, None] + np.arange(rate + 1), device)
        self._positions = upload(starts + offsets, device)

    def pool(
        self, shard: Shard, name: str, compress_kv: Callable[..., Any], kv: Tensor, gate: Tensor, position_bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        """This rank's entries `[m, D]` and their rotary positions `[m]`, from the shard's `kv` and `gate [n, size]`.

        The model's own `compress_kv` computes them. To it, each entry is a sequence that goes on for one more group.
        """
        members = self._halo.fetch(shard, f"{name} tail", torch.cat([kv, gate], dim=-1))
        overlapped, group = members.split([self._overlap * self._rate, self._rate], dim=1)
        tail = F.pad(overlapped, (0, 0, 0, self._rate))
        entries, *_ = compress_kv(
            *group.chunk(2, dim=-1), position_bias, self._counts, tail=tail, overlap_groups=self._overlap
        )
        return entries[:, 0], self._positions
