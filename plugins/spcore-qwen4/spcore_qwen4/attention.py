"""The attention module keeps its own `forward`. It builds no mask, and its attention function reads the indices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from spcore_glm_dsa.fetching import Fetching
from spcore_glm_dsa.interface import attending_with
from spcore_glm_dsa.visiting import Visiting
from torch import Tensor

import spcore
from spcore import Shard, SpcoreError

_KEYS_AND_VALUES = "keys and values"
# Stock's sdpa or flash attention would read these.
_UNSUPPORTED_ARGUMENTS = ("position_bias", "softcap", "sliding_window", "s_aux")


@torch.compiler.disable
def attention(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """Around the attention module's `forward`."""
    for name in _UNSUPPORTED_ARGUMENTS:
        if kwargs.get(name) is not None:
            raise SpcoreError(f"spcore's sparse attention does not implement the argument `{name}`. Leave it out.")
    with attending_with(module, partial(_attend, spcore.current_shard())):
        return original(module, *args, **kwargs)


def _attend(
    shard: Shard,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    indices: Tensor,
    scaling: float,
    dropout: float = 0.0,
    **kwargs: Any,
) -> Tensor:
    """`[1, heads, n, D]` and the token numbers `[1, n, slots]` in, `[1, n, heads, D]` out."""
    q = query[0].transpose(0, 1)
    # One row for each token, so that its keys and values travel in one message.
    entries = torch.cat([key[0].transpose(0, 1).to(value.dtype), value[0].transpose(0, 1)], dim=1).flatten(1)

    def attend_here(q: Tensor, entries: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        k, v = entries.unflatten(1, (2, key.shape[1], key.shape[3])).unbind(1)
        return shard.sparse_attention(q, k, v, rows, scale=scaling, dropout=dropout)

    visiting = Visiting.after_adding(shard, _KEYS_AND_VALUES, entries)
    if visiting is not None:
        return visiting.attend(q, indices[0], attend_here)[None]
    return Fetching.of(shard, q.device).attend(q, entries, indices[0], attend_here)[None]
