"""Kolibri 1.1's indexer and its attention, on a shard.

Stock scores every pair of tokens in the middle of the one, and attends under a dense mask in the other, so both are
replaced. The projections, the norms and the rounding to 4 bits are still the model's own.
"""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.kolibri1_1 import modeling_kolibri1_1 as modeling

import spcore
from spcore import Shard
from spcore_block_sparse.candidates import Budget, Candidates
from spcore_block_sparse.holding import hold
from spcore_block_sparse.sharing import SharedKeys


def attention(
    original: Callable[..., Any], module: modeling.Kolibri1_1Attention, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None, Tensor | None]:
    if module.indexer is None:
        return original(module, hidden_states, *args, **kwargs)
    out, pool = _sparse_attention(module, hidden_states, kwargs["shared_kv_states"], kwargs["index_pool"])
    return out, None, pool


@torch.compiler.disable
def _sparse_attention(
    module: modeling.Kolibri1_1Attention, hidden: Tensor, shared: MutableMapping[str, Any], pool: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The output `[1, n, hidden]`, and the pool `[1, n, groups]` for the next layers. These have no positions."""
    shard = spcore.current_shard()
    dropout = module.attention_dropout if module.training else 0.0
    q = module.q_norm(module.q_proj(hidden).unflatten(2, (-1, module.head_dim)))[0]  # [n, H, D]
    if module.is_kv_shared_layer:
        _ = shard.cache  # tells the core that the layer forgets nothing: its keys are in the source layer's cache
        keys = shared[str(module.kv_source_layer)]
        q, keys_and_values = keys.read(module.layer_idx, q)
    else:
        keys = _own_keys(shard, module, hidden)
        keys_and_values = keys.keys_and_values
        if module.store_full_length_kv:  # a recomputation keeps the first one, where the readers have left gradients
            shared.setdefault(str(module.layer_idx), keys).add_readers_gradients_to(keys_and_values)

    k, v = keys_and_values.chunk(2, dim=-1)
    tokens, pool = module.indexer(q.transpose(0, 1)[None], k.transpose(0, 1)[None], None, pool, keys=keys)

    def attend(q: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        return shard.sparse_attention(q, k, v, rows, scale=module.scaling, dropout=dropout)

    out = keys.held.attend_to_tokens(shard, attend, q, tokens[0])
    return module.o_proj(out.flatten(1)[None]), pool


def _own_keys(shard: Shard, module: modeling.Kolibri1_1Attention, hidden: Tensor) -> SharedKeys:
    """Round the shard's keys and values, and pass them on. The indexer scores the same rounded keys."""
    by_head = (-1, module.head_dim)
    k = module.k_norm(module.k_proj(hidden).unflatten(2, by_head))[0]  # [n, G, D]
    v = module.v_proj(hidden).unflatten(2, by_head)[0]
    # Under autocast the normed keys are wider than the values, and attention would cast them anyway.
    rounded = torch.cat([_rounded(k).to(v.dtype), _rounded(v)], dim=-1)
    candidates = _candidates(shard, module.indexer, hidden.device)
    held, keys_and_values = hold(shard, "keys and values", rounded, candidates.reach)

    config = module.config
    serves_a_pool = any(config.kv_source_layers[layer] == module.layer_idx for layer in config.index_layers)
    if not serves_a_pool or not (candidates.needs_pool or shard.cache is not None):
        return SharedKeys(held, keys_and_values, None)
    means = _running_means(shard, k[:, 0], module.indexer.compression).to(v.dtype)
    _, held_means = hold(shard, "means of keys", means[:, None], candidates.reach)
    return SharedKeys(held, keys_and_values, held_means[:, 0])


def _rounded(states: Tensor) -> Tensor:
    """With a straight-through gradient."""
    with torch.no_grad():
        change = modeling.nvfp4_fake_quantize(states) - states
    return states + change


@torch.no_grad()
def _running_means(shard: Shard, keys: Tensor, group: int) -> Tensor:
    """For each token, the rounded mean of the `group` keys up to its own: `[n, D]` -> `[n, D]`.

    A cache needs them all, since padding in a later turn moves the edges of the groups.
    """

    def mean(sequence: Tensor) -> Tensor:
        return F.pad(sequence, (group - 1, 0)).unfold(2, group, 1).mean(-1)

    return modeling.nvfp4_fake_quantize(spcore.causal_convolution(shard, mean, keys.float(), halo=group - 1))


@torch.compiler.disable
@torch.no_grad()
def indexer(
    original: Callable[..., Any],
    module: modeling.Kolibri1_1Indexer,
    query_states: Tensor,
    key_states: Tensor,
    attention_mask: None,
    index_pool: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The token numbers of each query's keys, `[1, n, k]`, and the pool. `key_states` are the held, rounded keys."""
    shard = spcore.current_shard()
    keys: SharedKeys = kwargs["keys"]
    candidates = _candidates(shard, module, query_states.device)
    q = modeling.nvfp4_fake_quantize(query_states[0, : module.num_heads].transpose(0, 1))  # [n, heads, D]
    if module.is_pool_source and candidates.needs_pool:
        assert keys.means is not None
        index_pool = candidates.choose_pool(shard, keys.held, q, keys.means)[None]
    pool = None if index_pool is None else index_pool[0]
    return candidates.choose_keys(shard, keys.held, q, key_states[0, 0], pool)[None], index_pool


def _candidates(shard: Shard, module: modeling.Kolibri1_1Indexer, device: torch.device) -> Candidates:
    budget = Budget(module.num_sink_tokens, module.topk, module.num_local_tokens, module.pool_size, module.compression)
    return Candidates.of(shard, budget, device)
