"""Which keys the indexer may choose from. The two versions of transformers say so in different ways."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from spcore import Forward, Mask, Shard, SpcoreError, Wrap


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
        return mask_from_counts(forward, given)

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        # One layer leaves its latent there for later ones, so it is split already.
        local = super().split(shard, {name: value for name, value in arguments.items() if name != "shared_kv_states"})
        # Their shape `[batch, length, top_k]` does not show where the tokens are if all three sizes are equal.
        indices = arguments.get("prev_topk_indices")
        if indices is not None:
            local["prev_topk_indices"] = shard.split(indices)
        return local


def refuse_dense_mask(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Around `create_compression_mask`, which would fail on a dense mask with an IndexError."""
    given = kwargs.get("attention_mask")
    if isinstance(given, Tensor) and given.ndim != 2:
        raise SpcoreError(
            f"The attention mask has shape {list(given.shape)}, but this version of transformers takes only a 2-D mask "
            "for sparse attention. Pass [batch, length], and mark packed documents with position_ids."
        )
    return original(*args, **kwargs)


def mask_from_counts(forward: Forward, counts: Tensor) -> Mask:
    """The mask for `counts [batch, length + 1]`, which rise by one at each real token. All layers share it."""
    if mask_from_counts not in forward.memo:
        forward.memo[mask_from_counts] = _read_counts(forward, counts)
    return forward.memo[mask_from_counts]


def _read_counts(forward: Forward, counts: Tensor) -> Mask:
    mask = forward.default_mask(causal=True)
    if counts.ndim == 1:  # made from `cu_seq_lens_q`, which the core has read too
        return mask
    batch_size, length = forward.shape
    steps = counts[:, -length - 1 :].diff(dim=1)
    on_cpu = steps.cpu()  # the one wait of a pass, before its first layer runs
    if steps.shape != (batch_size, length) or ((on_cpu != 0) & (on_cpu != 1)).any():
        raise SpcoreError(
            f"Sparse attention needs an attention mask of zeros and ones, of shape [{batch_size}, {length}]. "
            "Mark packed documents with position_ids or cu_seq_lens_q."
        )
    real = on_cpu.bool().flatten()
    mask = mask.with_keys(real)
    if mask.allow is not None:  # holes are looked up on the device
        on_device = steps.bool().flatten()
        mask = replace(mask, allow=lambda head, query, key: on_device[key])
    return replace(mask, hi=np.where(real.numpy(), mask.hi, mask.lo))  # as in stock, padding attends to nothing
