"""The indexer on a shard: it pools the keys, picks each query's groups, and names their tokens.

Stock scores every query against every group in the middle of its `forward`, so that is replaced whole. The projection,
the norms and the rotary function are still the model's own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from spcore_glm_dsa.fetching import Fetching, token_numbers, upload
from spcore_glm_dsa.selection import top_keys
from spcore_glm_dsa.stock import modeling_of
from torch import Tensor

import spcore
from spcore import Shard
from spcore_qwen4.cached_keys import best_cached_groups, store_keys
from spcore_qwen4.groups import Groups
from spcore_qwen4.pooling import Pooling

_UNFINISHED = "unfinished group"


@torch.compiler.disable
@torch.no_grad()
def indexer(
    original: Callable[..., Tensor],
    module: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """In place of the indexer's `forward`: the numbers of each query's tokens, `[1, n, slots]`, or -1."""
    shard = spcore.current_shard()
    with shard.hidden_from_checkpoint():  # scores are overwritten, and a recomputation finds the tables already made
        return _pick_tokens(shard, module, hidden_states, position_embeddings)[None]


def _pick_tokens(
    shard: Shard, module: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor]
) -> Tensor:
    cache = shard.cache
    device = hidden_states.device
    groups = Groups.of(shard, module.compress_ratio)
    pooling = Pooling.of(shard, groups, device)

    cos, sin = position_embeddings
    by_head = module.index_qk_proj(hidden_states).unflatten(2, (-1, module.index_head_dim))
    q, keys = by_head.split([module.index_n_heads, 1], dim=2)
    q = modeling_of(module).apply_rotary_pos_emb(module.q_layernorm(q), cos=cos, sin=sin, unsqueeze_dim=2)[0]

    # A group is rotated as its first token is, so the rotary tables travel with the keys.
    states = torch.cat([keys[0, :, 0], cos[0], sin[0]], dim=1)
    unfinished = cache.state[_UNFINISHED] if cache is not None and shard.forward.past else None
    pooled = _pool(module, pooling.members(states, unfinished), keys.dtype)
    if cache is not None:
        cache.state[_UNFINISHED] = pooling.left_over(states, unfinished)
        store_keys(cache, groups, pooling, pooled)

    most_visible = max(int(np.diff(groups.first).max()), 1)
    k = min(module.token_budget // groups.size, most_visible)
    queries = shard.layout.tokens(torch.device("cpu")).numpy()
    if cache is not None and shard.forward.past:
        queries = cache.numbers(torch.from_numpy(queries)).numpy()
        best = best_cached_groups(shard, cache, groups, q, k)
    else:
        best = _best_fetched_groups(shard, groups, pooling, queries, q, pooled, k)
    return _tokens_of(groups, best, queries)


def _pool(module: Any, members: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token's key, cos and sin, `[groups, size, ...]` -> the groups' keys, `[groups, D]`."""
    keys, tables = members[None].tensor_split([module.index_head_dim], dim=-1)
    cos, sin = tables[:, :, 0].chunk(2, dim=-1)
    pooled = module.k_layernorm(keys.float().mean(dim=2).to(dtype))
    return modeling_of(module).apply_rotary_pos_emb(pooled[:, :, None], cos=cos, sin=sin, unsqueeze_dim=2)[0, :, 0]


def _best_fetched_groups(
    shard: Shard, groups: Groups, pooling: Pooling, queries: np.ndarray, q: Tensor, pooled: Tensor, k: int
) -> Tensor:
    """With nothing cached, a rank fetches the pooled keys that its queries see: their best groups `[n, k]`, or -1."""
    wanted = [pooling.ending_in(tokens) for tokens in Fetching.of(shard, q.device).wanted]
    keys = pooling.layout.fetch(pooled, wanted)
    fetched = token_numbers(wanted[shard.layout.rank])

    documents, complete = groups.seen_by(queries)
    first = groups.first[documents]
    ranges = (np.searchsorted(fetched, first), np.searchsorted(fetched, first + complete))
    # The heads count alike, and stock's positive scale factor cannot change the order of the scores.
    rows, _ = top_keys(shard, q, q.new_ones(q.shape[:2]), keys, ranges, k, None)
    return upload(np.append(fetched, -1).astype(np.int32), q.device)[rows]


def _tokens_of(groups: Groups, best: Tensor, queries: np.ndarray) -> Tensor:
    """The members of the groups `[n, k]`, and then those of each query's unfinished group."""
    no_group = np.full((1, groups.size), -1)  # the last row, so that an empty slot stays one
    members = upload(np.concatenate([groups.members, no_group]).astype(np.int32), best.device)
    unfinished = upload(groups.unfinished_at(queries).astype(np.int32), best.device)
    return torch.cat([members[best].flatten(1), unfinished], dim=1)
