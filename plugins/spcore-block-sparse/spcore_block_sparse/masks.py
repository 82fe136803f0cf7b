"""The arguments of a layer with an indexer. In place of a mask, it gets a running count of the real tokens."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
import torch
import transformers
from spcore_glm_dsa.masks import SparseWrap
from torch import Tensor

from spcore import Forward, Mask, Shard, SpcoreError, Tower, UnsupportedModelError


class IndexedWrap(SparseWrap):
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
            # Under GLM's mask, padding alone attends to nothing. In these models it sees the real tokens before it.
            glm_mask = super().mask(forward, arguments)
            assert glm_mask is not None
            real = glm_mask.widths > 0
            forward.memo[real_tokens] = real
            forward.memo[IndexedWrap] = forward.default_mask(causal=True).with_keys(torch.from_numpy(real))
        return forward.memo[IndexedWrap]

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        special = ("attention_mask", "index_pool")  # the counts describe the whole batch
        local = super().split(shard, {name: value for name, value in arguments.items() if name not in special})
        # The pool's shape, `[batch, length, groups]`, does not show where the tokens are if all three sizes are equal.
        pool = arguments.get("index_pool")
        if pool is not None:
            local["index_pool"] = shard.split(pool)
        return local


class KolibriWrap(IndexedWrap):
    """Stock's indexer reads the keys of any padding that follows a real token, so padding's hidden states matter.

    Eager attention gives a query without keys the mean of all values, where sdpa and spcore give it zero.
    """

    def __init__(self, config: transformers.PreTrainedConfig) -> None:
        self._config = config  # during a call, the model's own names spcore's attention

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        mask = super().mask(forward, arguments)
        is_packed = len(forward.documents) > forward.shape[0]  # then each document runs without its padding
        if mask is not None and self._config._attn_implementation == "eager" and not is_packed:
            real = real_tokens(forward).reshape(forward.shape)
            if (real[:, :-1] & ~real[:, 1:]).any():
                raise SpcoreError(
                    "Under eager attention, Kolibri's result depends on the padding that follows real tokens, which "
                    'spcore does not reproduce. Pad on the left, or load the model with attn_implementation="sdpa".'
                )
        return mask


def real_tokens(forward: Forward) -> np.ndarray:
    """Bool for each token, false at padding."""
    if real_tokens not in forward.memo:
        raise SpcoreError(
            "A layer with an indexer was given a mask other than transformers' count of the real tokens. "
            "Pass the model a 2-D attention mask, [batch, length]."
        )
    return forward.memo[real_tokens]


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
