"""The contract for an indexer's kernel, which picks the keys that sparse attention then reads."""

from __future__ import annotations

from typing import Protocol

import numpy as np
from torch import Tensor

from spcore.attention.config import AttentionConfig
from spcore.errors import SpcoreError

Ranges = tuple[np.ndarray, np.ndarray]
"""`(lo, hi)`, two int64 NumPy arrays: query `i` chooses from the key rows `lo[i] .. hi[i]`."""

Selection = tuple[Tensor, Tensor | None]
"""The chosen key rows as int32 `[queries, top_k]`, and their float32 scores or None."""


class Indexer(Protocol):
    """The kernel that picks each query's keys: what `spcore_kernel` returns when `config.needs` has "indexer".

    Attributes:
        name: For logs and `explain`.
    """

    name: str

    def top_keys(
        self, q: Tensor, weights: Tensor, keys: Tensor, ranges: Ranges, top_k: int, needs_scores: bool
    ) -> Selection | None:
        """Each query's `top_k` best keys, by the score `sum over heads of weights * relu(q . key)`.

        The tensors are never empty, and their last stride is 1. Autograd and autocast are off. Of equal scores, the
        earliest key should win.

        Args:
            q: `[queries, heads, head_size]`, in the config's dtype.
            weights: `[queries, heads]`, in float32.
            keys: `[keys, head_size]`, in the config's dtype.
            ranges: The key rows that each query chooses from. A range may be empty or reversed.
            top_k: How many keys to choose for a query.
            needs_scores: If false, the scores may be None.

        Returns:
            The int32 rows `[queries, top_k]`, in any order and with -1 for an empty slot, and their float32 scores,
                with minus infinity there. Or None, which leaves this call to the model's plugin.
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
    shapes_fit = q.ndim == 3 and weights.shape == q.shape[:2] and keys.shape[1:] == q.shape[2:]
    if not shapes_fit or any(len(ends) != len(q) for ends in ranges):
        raise SpcoreError(
            f"The indexer got q {list(q.shape)}, weights {list(weights.shape)}, keys {list(keys.shape)} and ranges of "
            f"{[len(ends) for ends in ranges]} ends. Pass [n, H, D], [n, H], [m, D] and two arrays of n ends."
        )
    lo, hi = ranges
    is_outside = (lo < 0) | (hi > len(keys))
    if (is_outside & (lo < hi)).any():
        raise SpcoreError(f"A query's range reaches beyond the indexer's {len(keys)} keys. Pass rows of `keys`.")
    return AttentionConfig(q.shape[1], q.shape[2], kv_heads=1, dtype=q.dtype, masking="none", top_k=top_k, indexer=True)
