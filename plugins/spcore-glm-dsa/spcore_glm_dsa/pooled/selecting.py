"""The two functions of transformers that an indexer calls before it pools its keys, and after it has scored them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import spcore
from spcore import Shard
from spcore_glm_dsa.fetching import Fetching, token_numbers, upload
from spcore_glm_dsa.indexer import Operands, Scores
from spcore_glm_dsa.pooled.cached_keys import best_cached_groups, store_keys
from spcore_glm_dsa.pooled.groups import Groups
from spcore_glm_dsa.pooled.pooling import Pooling
from spcore_glm_dsa.selection import top_keys

_UNFINISHED = "unfinished group"


def prepare_groups(
    original: Callable[..., Any], states: Tensor, attention_mask: object, group_size: int, **kwargs: Any
) -> tuple[Tensor, None]:
    """In place of `prepare_compression_groups`: `[1, n, size]` -> `[1, this rank's groups, group_size, size]`."""
    shard = spcore.current_shard()
    cache = shard.cache
    pooling = Pooling.of(shard, Groups.of(shard, group_size), states.device)
    unfinished = cache.state[_UNFINISHED] if cache is not None and shard.forward.past else None
    members = pooling.members(states[0], unfinished)
    if cache is not None:
        cache.state[_UNFINISHED] = pooling.left_over(states[0], unfinished)
    return members[None], None


def select_groups(
    original: Callable[..., Any],
    scores: Scores,
    attention_mask: object,
    budget: int,
    group_size: int,
    include_tail: bool = True,
    **kwargs: Any,
) -> Tensor:
    """In place of `select_compression_indices`: the token numbers of each query's keys, `[1, n, slots]`, or -1."""
    shard = spcore.current_shard()
    cache = shard.cache
    operands = scores.operands()
    device = operands.q.device
    groups = Groups.of(shard, group_size)
    pooling = Pooling.of(shard, groups, device)
    if cache is not None:
        store_keys(cache, groups, pooling, operands.keys)

    most_visible = max(int(np.diff(groups.first).max()), 1)
    k = min(budget // group_size, most_visible)
    queries = shard.layout.tokens(torch.device("cpu")).numpy()
    if cache is not None and shard.forward.past:
        queries = cache.numbers(torch.from_numpy(queries)).numpy()
        best = best_cached_groups(shard, cache, groups, operands.q, operands.weights, k)
    else:
        best = _best_fetched_groups(shard, groups, pooling, queries, operands, k)

    no_group = np.full((1, group_size), -1)  # the last row, so that an empty slot stays one
    members = upload(np.concatenate([groups.members, no_group]).astype(np.int32), device)
    tokens = members[best].flatten(1)
    if include_tail:
        tokens = torch.cat([tokens, upload(groups.unfinished_at(queries).astype(np.int32), device)], dim=1)
    return tokens[None]


def _best_fetched_groups(
    shard: Shard, groups: Groups, pooling: Pooling, queries: np.ndarray, operands: Operands, k: int
) -> Tensor:
    """With nothing cached, a rank fetches the pooled keys that its queries see: their best groups `[n, k]`, or -1."""
    q, weights, own_keys = operands
    wanted = [pooling.ending_in(tokens) for tokens in Fetching.of(shard, q.device).wanted]
    keys = pooling.layout.fetch(own_keys, wanted)
    fetched = token_numbers(wanted[shard.layout.rank])

    documents, complete = groups.seen_by(queries)
    first = groups.first[documents]
    ranges = (np.searchsorted(fetched, first), np.searchsorted(fetched, first + complete))
    rows, _ = top_keys(shard, q, weights, keys, ranges, k, None)
    return upload(np.append(fetched, -1).astype(np.int32), q.device)[rows]
