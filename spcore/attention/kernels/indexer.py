"""The contract for an indexer's kernel, which picks the keys that sparse attention then reads."""

from __future__ import annotations

from typing import Protocol

import numpy as np
from torch import Tensor

from spcore.attention.config import AttentionConfig
from spcore.errors import SpcoreError

Ranges = tuple[np.ndarray, np.ndarray]
Selection = tuple[Tensor, Tensor | None]


class Indexer(Protocol):
    """What `spcore_kernel` answers when `config.needs` has "indexer"."""

    name: str

    def top_keys(
        self, q: Tensor, weights: Tensor, keys: Tensor, ranges: Ranges, top_k: int, needs_scores: bool
    ) -> Selection | None:
        """Each query's `top_k` best keys, by the score `sum over heads of weights * relu(q . key)`.

        `q` is `[n, H, D]` and `keys` is `[m, D]`, in the config's dtype; `weights` is `[n, H]`, in float32. They are
        never empty, and their last stride is 1. Query `i` chooses from the rows `ranges[0][i] .. ranges[1][i]`, two
        int64 arrays on the host. A range may be empty or reversed. Autograd and autocast are off.

        Return the int32 rows `[n, top_k]`, in any order and with -1 for an empty slot, and their float32 scores, with
        minus infinity there. The scores may be None unless `needs_scores`. Of equal scores, the earliest should win.
        Or return None, which leaves this call to the model's plugin.
        """


class NoIndexer:
    """Takes the place of an indexer that no backend offers."""

    name = "none"

    def top_keys(
        self, q: Tensor, weights: Tensor, keys: Tensor, ranges: Ranges, top_k: int, needs_scores: bool
    ) -> None:
        return None


def indexer_config(q: Tensor, weights: Tensor, keys: Tensor, ranges: Ranges, top_k: int) -> AttentionConfig:
    """What `spcore_kernel` is asked about these tensors."""
    fit = q.ndim == 3 and weights.shape == q.shape[:2] and keys.shape[1:] == q.shape[2:]
    if not fit or any(len(ends) != len(q) for ends in ranges):
        raise SpcoreError(
            f"The indexer got q {list(q.shape)}, weights {list(weights.shape)}, keys {list(keys.shape)} and ranges of "
            f"{[len(ends) for ends in ranges]} ends. Pass [n, H, D], [n, H], [m, D] and two arrays of n ends."
        )
    lo, hi = ranges
    if ((lo < hi) & ((lo < 0) | (hi > len(keys)))).any():
        raise SpcoreError(f"A query's range reaches beyond the indexer's {len(keys)} keys. Pass rows of `keys`.")
    return AttentionConfig(q.shape[1], q.shape[2], kv_heads=1, dtype=q.dtype, masking="none", top_k=top_k, indexer=True)
