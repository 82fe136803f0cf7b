"""The patches. The stock modules run on the shard, and hand their keywords down to the functions that mix tokens.

So the patch of the attention module adds a keyword, `split_attention`, in which the others find the running call.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Attention, DeepseekV4IndexerScorer

import spcore
from spcore import SpcoreError
from spcore_deepseek_v4.attention import CompressedAttention
from spcore_deepseek_v4.withholding import choice_withheld


class _Unscored(NamedTuple):
    """Stands for the indexer's scores on their way to the top-k, which computes them a tile at a time."""

    q: Tensor
    weights: Tensor
    keys: Tensor


@torch.compiler.disable
def attention(
    original: Callable[..., Any], module: DeepseekV4Attention, hidden_states: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    shard = spcore.current_shard()
    if module.compressor is None:  # a window and sinks, as in other models: the core attends under the shard's mask
        return original(module, hidden_states, **{**kwargs, "attention_mask": {"sliding_attention": None}})

    # The stock code extends the window's mask by the entries'. Masks for no queries leave it nothing to compute.
    kwargs["attention_mask"] = {
        "sliding_attention": hidden_states.new_zeros(1, 1, 0, 0),
        "compression": hidden_states.new_zeros(1, 1, dtype=torch.long),
    }
    split = CompressedAttention(shard, module, hidden_states.device)
    config = module.config
    module.config = _eager_config(config.o_groups)
    try:
        indexer = module.compressor.indexer
        with choice_withheld(module.compressor), nullcontext() if indexer is None else choice_withheld(indexer):
            output = original(module, hidden_states, split_attention=split, **kwargs)
    finally:
        module.config = config
    split.check_done()
    return output


@cache
def _eager_config(o_groups: int) -> PreTrainedConfig:
    """All that the attention module reads from its config. With this one it calls `eager_attention_forward`."""
    return PreTrainedConfig(attn_implementation="eager", o_groups=o_groups)


def compress_kv(
    original: Callable[..., Any],
    kv: Tensor,
    gate: Tensor,
    position_bias: Tensor,
    *args: Any,
    split_attention: CompressedAttention | None = None,
    pooled_for: str = "compressor",
    **kwargs: Any,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """This rank's entries `[1, m, D]` and their positions. The other two results are only for a stock cache."""
    if split_attention is None:
        return original(kv, gate, position_bias, *args, **kwargs)
    entries, positions = split_attention.pool(pooled_for, original, kv[0], gate[0], position_bias)
    return entries[None], positions[None], None, None


@torch.no_grad()  # none passes through the choice of entries
def indexer(original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    return original(module, *args, pooled_for="indexer", **kwargs)


def scorer(
    original: Callable[..., Any],
    module: DeepseekV4IndexerScorer,
    q: Tensor,
    compressed_kv: Tensor,
    hidden_states: Tensor,
) -> _Unscored:
    # Stock's two positive scale factors cannot change the order of the scores.
    return _Unscored(q[0], module.weights_proj(hidden_states)[0], compressed_kv[0])


def select_compression_indices(
    original: Callable[..., Any],
    scores: Any,
    attention_mask: Tensor,
    budget: int,
    *args: Any,
    split_attention: CompressedAttention | None = None,
    **kwargs: Any,
) -> Tensor:
    """The choice stays with `split_attention`. The stock code gets one for no queries."""
    if split_attention is None:
        return original(scores, attention_mask, budget, *args, **kwargs)
    if not isinstance(scores, _Unscored):
        raise SpcoreError("A hook has replaced the indexer's scores, which a split model never builds. Remove it.")
    split_attention.select(*scores, budget)
    return attention_mask.new_zeros(1, 0, budget)


def eager_attention_forward(
    original: Callable[..., Any],
    module: DeepseekV4Attention,
    query: Tensor,
    key: Tensor,
    *args: Any,
    split_attention: CompressedAttention | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`query` is `[1, H, n, D]`. `key`, which is the value too, has the shard's tokens and then this rank's entries."""
    if split_attention is None:
        return original(module, query, key, *args, **kwargs)
    keys, entries = key[0, 0].tensor_split([query.shape[2]])
    q = query[0].transpose(0, 1)
    out = split_attention.attend(q, keys, entries, module.sinks, kwargs["scaling"], kwargs["dropout"])
    return out[None], None
