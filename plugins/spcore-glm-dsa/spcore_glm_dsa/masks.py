"""Which keys the indexer may choose from. The two versions of transformers say so in different ways."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
from torch import Tensor

from spcore import Forward, Mask, Patch, Shard, SpcoreError, Wrap


class SparseWrap(Wrap):
    """5.17 passes an ordinary mask, which the core reads. 5.27 passes a running count of the real tokens."""

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        given = arguments.get("attention_mask")
        if not isinstance(given, Tensor):
            return None
        if given.ndim == 4 and given.shape[1] > 1:
            raise SpcoreError(
                f"The attention mask has {given.shape[1]} heads, but sparse attention picks the same keys for all "
                "heads. Pass a mask of shape [batch, 1, length, length]."
            )
        if given.ndim > 2:
            return None
        if SparseWrap not in forward.memo:
            forward.memo[SparseWrap] = _from_counts(forward, given)
        return forward.memo[SparseWrap]

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        local = super().split(shard, arguments)
        # Their shape `[rows, length, top_k]` does not show where the tokens are if all three sizes are equal.
        if (indices := arguments.get("prev_topk_indices")) is not None:
            local["prev_topk_indices"] = shard.split(indices)
        return local


def mask_patches(model_type: str) -> list[Patch]:
    home = f"transformers.models.{model_type}.modeling_{model_type}"
    counts = hasattr(import_module(home), "create_compression_mask")
    return [Patch(f"{home}.create_compression_mask", _count_tokens)] if counts else []


def _count_tokens(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Stock would fail on a dense mask with an IndexError."""
    if isinstance(given := kwargs.get("attention_mask"), Tensor) and given.ndim != 2:
        raise SpcoreError(
            f"The attention mask has shape {list(given.shape)}, but this version of transformers takes only a 2-D mask "
            "for sparse attention. Pass [batch, length], and mark packed documents with position_ids."
        )
    return original(*args, **kwargs)


def _from_counts(forward: Forward, counts: Tensor) -> Mask:
    mask = forward.default_mask(causal=True)
    if counts.ndim == 1:  # made from `cu_seq_lens_q`, which the core has read too
        return mask
    rows, length = forward.shape
    steps = counts[:, -length - 1 :].diff(dim=1)
    on_host = steps.cpu()  # the one wait of a pass, before its first layer runs
    if steps.shape != (rows, length) or ((on_host != 0) & (on_host != 1)).any():
        raise SpcoreError(
            f"Sparse attention needs an attention mask of zeros and ones, of shape [{rows}, {length}]. "
            "Mark packed documents with position_ids or cu_seq_lens_q."
        )
    real = on_host.bool().flatten()
    mask = mask.with_keys(real)
    if mask.allow is not None:  # holes are looked up on the device
        on_device = steps.bool().flatten()
        mask = replace(mask, allow=lambda head, query, key: on_device[key])
    return replace(mask, hi=np.where(real.numpy(), mask.hi, mask.lo))  # as in stock, padding attends to nothing
