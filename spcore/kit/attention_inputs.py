"""Puts the tensors that a layer hands to attention into the engine's form, and describes them in a config."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from spcore.attention.config import AttentionConfig
from spcore.attention.engine import Latent
from spcore.errors import SpcoreError

KeysAndValues = tuple[Tensor, Tensor]
Keys = KeysAndValues | Latent

_config = lru_cache(maxsize=256)(AttentionConfig)  # validating one is a noticeable part of a decoding step


def config_of(q: Tensor, keys: Keys, scale: float | None, softcap: float | None, **others: Any) -> AttentionConfig:
    """The sizes and the dtype are those of the tensors. `others` are further fields of the config."""
    if isinstance(keys, Latent):
        with torch.no_grad():  # one token shows the shapes
            k, v = keys.expand(keys.values[:1], *keys.weights)
    else:
        k, v = keys
    return _config(
        q.shape[1],
        q.shape[2],
        kv_heads=k.shape[1],
        value_size=v.shape[2],
        scale=None if scale is None else float(scale),
        dtype=q.dtype,
        softcap=softcap or None,
        **others,
    )


def sinks_by_head(sinks: Tensor | None, heads: int) -> Tensor | None:
    """The sinks as `[heads]`."""
    if sinks is None:
        return None
    if sinks.numel() != heads:
        raise SpcoreError(f"There are {sinks.numel()} attention sinks for {heads} heads. Give one for each.")
    return sinks.reshape(-1)


def cast_keys(keys: Keys, dtype: torch.dtype) -> Keys:
    """As autocast does for stock attention, whose rotated queries and keys may be wider than its values."""
    if isinstance(keys, Latent):
        return Latent(keys.values.to(dtype), keys.expand, tuple(weight.to(dtype) for weight in keys.weights))
    return cast_pair(keys, dtype)


def cast_pair(keys: KeysAndValues, dtype: torch.dtype) -> KeysAndValues:
    return cast_to(keys[0], dtype), cast_to(keys[1], dtype)


def cast_to(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # a decoding step's time is in such calls
