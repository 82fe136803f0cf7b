"""The attention module keeps its own `forward`. It builds no mask, and its attention function reads the indices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from spcore_glm_dsa.fetching import Fetching
from spcore_glm_dsa.visiting import Visiting
from torch import Tensor
from transformers import AttentionInterface

import spcore
from spcore import SpcoreError, UnsupportedModelError

_IMPLEMENTATION = "spcore_qwen4"
_KEYS_AND_VALUES = "keys and values"
# Stock's indexer, sdpa or flash attention would read these.
_UNSUPPORTED_ARGUMENTS = ("include_tail", "position_bias", "softcap", "sliding_window", "s_aux")


class _SparseConfig:
    """An attention module's config for one call. It names `_attend`, and is the module's own in all else.

    Attributes:
        was_reached: Whether the module has called that function.
    """

    _attn_implementation = _IMPLEMENTATION

    def __init__(self, config: Any) -> None:
        self._config = config
        self.was_reached = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


@torch.compiler.disable
def attention(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """Around the attention module's `forward`."""
    spcore.current_shard()  # tells the guard that this module knows of the split
    _refuse_inexact(module, kwargs)
    config = module.config
    sparse_config = _SparseConfig(config)
    module.config = sparse_config
    try:
        result = original(module, *args, **kwargs)
    finally:
        module.config = config
    if not sparse_config.was_reached:
        raise UnsupportedModelError(
            f"{type(module).__name__} computed its attention without transformers' attention interface, so it saw one "
            "shard alone. Undo the patch that replaced its `forward`."
        )
    return result


def no_dense_mask(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """In place of `build_attention_mask_from_topk`, which has no mask for flash attention either."""


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    indices: Tensor,
    scaling: float,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """`[1, heads, n, D]` and the token numbers `[1, n, slots]` in, `[1, n, heads, D]` out."""
    module.config.was_reached = True
    shard = spcore.current_shard()
    q = query[0].transpose(0, 1)
    # One row for each token, so that its keys and values travel in one message.
    entries = torch.cat([key[0].transpose(0, 1).to(value.dtype), value[0].transpose(0, 1)], dim=1).flatten(1)

    def attend_here(q: Tensor, entries: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        k, v = entries.unflatten(1, (2, key.shape[1], key.shape[3])).unbind(1)
        return shard.sparse_attention(q, k, v, rows, scale=scaling)

    visiting = Visiting.after_adding(shard, _KEYS_AND_VALUES, entries)
    if visiting is not None:
        return visiting.attend(q, indices[0], attend_here)[None], None
    return Fetching.of(shard, q.device).attend(q, entries, indices[0], attend_here)[None], None


def _refuse_inexact(module: Any, arguments: dict[str, Any]) -> None:
    if module.training and module.attention_dropout:
        raise SpcoreError(
            f"{type(module).__name__} asks for attention dropout of {module.attention_dropout}, which spcore does not "
            "implement. Load the model with attention_dropout=0, or call model.eval()."
        )
    for name in _UNSUPPORTED_ARGUMENTS:
        if arguments.get(name) is not None:
            raise SpcoreError(f"spcore's sparse attention does not implement the argument `{name}`. Leave it out.")


AttentionInterface.register(_IMPLEMENTATION, _attend)
