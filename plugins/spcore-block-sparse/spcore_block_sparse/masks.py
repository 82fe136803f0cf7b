"""The arguments of a layer with an indexer. In place of a mask, it gets a running count of the real tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from spcore import Forward, Mask, Shard, SpcoreError, Tower, UnsupportedModelError, Wrap


class IndexedWrap(Wrap):
    """Reads the counts, and keeps what one layer hands to another from being split twice."""

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        if forward.masks and not forward.past:
            # The layout is chosen at the first layer, which may have a window. An indexer scores all earlier keys.
            causal = forward.default_mask(causal=True, padding=True)
            if causal not in forward.masks:
                forward.masks.append(causal)

        counts = arguments.get("attention_mask")
        if not isinstance(counts, Tensor) or counts.ndim != 2:
            return None
        if IndexedWrap not in forward.memo:
            real = _read_counts(forward, counts)
            forward.memo[real_tokens] = real.numpy()
            forward.memo[IndexedWrap] = forward.default_mask(causal=True).with_keys(real)
        return forward.memo[IndexedWrap]

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        special = ("attention_mask", "shared_kv_states", "index_pool")
        local = super().split(shard, {name: value for name, value in arguments.items() if name not in special})
        # The pool's shape, `[batch, length, groups]`, does not show where the tokens are if all three sizes are equal.
        pool = arguments.get("index_pool")
        if pool is not None:
            local["index_pool"] = shard.split(pool)
        return local


def real_tokens(forward: Forward) -> np.ndarray:
    """Bool for each token, false at padding."""
    if real_tokens not in forward.memo:
        raise SpcoreError(
            "A layer with an indexer was given a mask other than transformers' count of the real tokens. "
            "Pass the model a 2-D attention mask, [batch, length]."
        )
    return forward.memo[real_tokens]


def _read_counts(forward: Forward, counts: Tensor) -> Tensor:
    """`counts [batch, length + 1]`, which rise by one at each real token -> a bool for each token, on the CPU."""
    batch_size, length = forward.shape
    steps = counts[:, -length - 1 :].diff(dim=1).cpu()  # the one wait of a pass, outside the layers
    if steps.shape != (batch_size, length) or ((steps != 0) & (steps != 1)).any():
        raise SpcoreError(
            f"Sparse attention needs an attention mask of zeros and ones, of shape [{batch_size}, {length}]. "
            "Mark packed documents with position_ids or cu_seq_lens_q."
        )
    return steps.to(torch.bool).flatten()


def refuse_dense_mask(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Around `create_compression_mask`, which would fail on a dense mask with an IndexError."""
    given = kwargs.get("attention_mask")
    if isinstance(given, Tensor) and given.ndim != 2:
        raise SpcoreError(
            f"The attention mask has shape {list(given.shape)}, but transformers takes only a 2-D mask for sparse "
            "attention. Pass [batch, length], and mark packed documents with position_ids."
        )
    return original(*args, **kwargs)


def has_count_masks(tower: Tower) -> bool:
    """Before it had them, transformers chose MiniMax-M3's blocks by other rules, which let padding compete."""
    if tower.model_type != "minimax_m3_vl_text":
        return True
    return hasattr(import_module("transformers.models.minimax_m3_vl.modeling_minimax_m3_vl"), "create_compression_mask")


def check_version(tower: Tower) -> None:
    if not has_count_masks(tower):
        raise UnsupportedModelError(
            f"The indexer of {type(tower.module).__name__} in transformers {transformers.__version__} chooses its "
            "blocks by older rules, which spcore does not implement. Upgrade transformers to 5.27 or later."
        )


def refuse_dropout(attention: Any) -> None:
    if attention.training and attention.attention_dropout:
        raise SpcoreError(
            f"{type(attention).__name__} asks for attention dropout of {attention.attention_dropout}, which spcore "
            "does not implement. Load the model with attention_dropout=0, or call model.eval()."
        )
