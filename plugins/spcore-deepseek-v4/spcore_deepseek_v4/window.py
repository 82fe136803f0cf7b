"""The sliding window of a layer that also has compressed entries."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from spcore_glm_dsa.fetching import token_numbers, upload
from torch import Tensor

from spcore import Mask, Shard
from spcore_deepseek_v4.halos import Halo
from spcore_deepseek_v4.softmax import Keys
from spcore_deepseek_v4.tokens import local_ranges, row_ends, tokens_of, union


class Window:
    """Each rank's queries stay, and it fetches the halo of keys before them. The layers of a pass share one."""

    def __init__(self, shard: Shard, width: int, device: torch.device) -> None:
        mask, layout = shard.mask, shard.layout
        self._forward = shard.forward
        self._width = width
        by_rank = [tokens_of(shard, rank) for rank in range(layout.size)]
        needed = [token_numbers(union(mask.lo[queries], mask.hi[queries])) for queries in by_rank]
        self._halo = Halo(shard, needed, self._tail_tokens, device)

        queries, keys = by_rank[layout.rank], needed[layout.rank]
        self._tiles = Mask(*local_ranges(mask.lo[queries], mask.hi[queries], keys)).tiles
        self._kernel_cache: dict[Any, Any] = {}
        self._allow = None
        allow = mask.allow
        if allow is not None:
            query_tokens, key_tokens = upload(queries, device), upload(keys, device)
            self._allow = lambda head, query, key: allow(head, query_tokens[query], key_tokens[key])

    def fetch(self, shard: Shard, local: Tensor) -> Keys:
        """The keys in the windows of this rank's queries, from the shard's own `[n, D]`."""
        states = self._halo.fetch(shard, "window", local)
        return Keys(states, tiles=self._tiles, window=self._width, allow=self._allow, cache=self._kernel_cache)

    def _tail_tokens(self, length: int) -> np.ndarray:
        steps_back = np.arange(self._width)[::-1]
        return np.where(steps_back < length, row_ends(self._forward, length)[:, None] - steps_back, -1)
