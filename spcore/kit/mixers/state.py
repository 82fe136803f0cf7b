"""Where a convolution or a recurrence starts: at the edges of the documents, or from what a cache has kept."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError
from spcore.kit.forward import Forward
from spcore.kit.shard import Shard


def new_document_lengths(forward: Forward) -> np.ndarray:
    """Each document's length, less its cached tokens. With a cache, the documents are the batch rows."""
    return forward.documents - forward.past


class CarriedState:
    """The entry of `LayerCache.state` in which one convolution or scan keeps a tensor from call to call.

    A layer may run several of one kind, such as a convolution each for its queries, keys and values. They are told
    apart by their order, so that their author need not name them.

    Attributes:
        is_kept: Whether this call has a cache, and so must `keep` its final state.
        previous: What the call before this one kept. None for a prompt, and without a cache.
    """

    def __init__(self, shard: Shard, kind: str) -> None:
        cache = shard.cache
        self.is_kept = cache is not None
        self.previous: Tensor | None = None
        if cache is None:
            return

        self._state = cache.state
        forward = shard.forward
        if CarriedState not in forward.memo:
            forward.memo[CarriedState] = Counter()
        uses = forward.memo[CarriedState]
        layer = id(cache.state)
        self._name = f"{kind} {uses[layer, kind]}"
        uses[layer, kind] += 1

        if forward.past:
            if self._name not in self._state:
                raise SpcoreError(
                    f"A layer runs a {kind} that it did not run on the cached tokens: the model has changed, or it "
                    "skips layers. Call model.eval(), and start from a new cache."
                )
            self.previous = self._state[self._name]

    def keep(self, state: Tensor) -> None:
        """Store `state [batch, ...]`, which is equal on all ranks, for the next call."""
        self._state[self._name] = state


def head_shares(head_count: int, ranks: int) -> list[slice]:
    """Each rank's heads. With more ranks than heads, some have none."""
    bounds = [head_count * rank // ranks for rank in range(ranks + 1)]
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def all_gather_heads(layout: Layout, state: Tensor, heads: slice, head_count: int) -> Tensor:
    """`[batch, this rank's heads, ...]` -> `[batch, heads, ...]`. The shares may be uneven, so it is a sum."""
    padding = [0, 0] * (state.ndim - 2) + [heads.start, head_count - heads.stop]
    return layout.sum(F.pad(state.detach(), padding))
