"""Attention modules whose scores depend on relative positions. The stock ones build that term as length x length."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spcore import current_shard
from spcore_conformer import strips
from spcore_conformer.wraps import BIAS


@torch.compiler.disable
def parakeet_forward(
    original: Callable[..., Any], module: Any, hidden_states: Tensor, position_embeddings: Tensor, **unused: Any
) -> tuple[Tensor, None]:
    shard, size, scale = current_shard(), module.head_dim, module.scaling
    q, k, v = _heads(hidden_states, size, module.q_proj, module.k_proj, module.v_proj)
    by_key = _project_pairs(module.relative_k_proj, position_embeddings)
    dropout = module.attention_dropout if module.training else 0.0
    by_query = (q + module.bias_v) * scale
    out = strips.attend(shard, q + module.bias_u, k, v, _transformer_xl, by_query, by_key, scale=scale, dropout=dropout)
    return module.o_proj(out.flatten(1)[None]), None


def wav2vec2_forward(
    original: Callable[..., Any], module: Any, hidden_states: Tensor, **others: Any
) -> tuple[Tensor, None]:
    if module.position_embeddings_type not in ("relative", "relative_key"):
        return original(module, hidden_states, **others)
    return _wav2vec2_relative(module, hidden_states, others.get("relative_position_embeddings")), None


@torch.compiler.disable
def _wav2vec2_relative(module: Any, hidden_states: Tensor, table: Any) -> Tensor:
    shard, scale = current_shard(), module.scaling
    q, k, v = _heads(hidden_states, module.head_size, module.linear_q, module.linear_k, module.linear_v)
    attend = partial(strips.attend, shard, scale=scale, dropout=module.dropout.p if module.training else 0.0)
    if module.position_embeddings_type == "relative":
        by_key = _project_pairs(module.linear_pos, table)
        out = attend(q + module.pos_bias_u, k, v, _transformer_xl, (q + module.pos_bias_v) * scale, by_key)
    else:
        left, right = module.left_max_position_embeddings, module.right_max_position_embeddings
        distances = module.distance_embedding(torch.arange(left + right + 1, device=q.device))
        out = attend(q, k, v, partial(_shaw, left, right), q @ distances.to(q.dtype).T * scale)
    return module.linear_out(out.flatten(1)[None])


@torch.compiler.disable
def phi4_forward(
    original: Callable[..., Any], module: Any, hidden_states: Tensor, attention_mask: Tensor, **unused: Any
) -> Tensor:
    shard = current_shard()
    q, k, v = _heads(hidden_states, module.head_dim, module.q_proj, module.k_proj, module.v_proj)
    dropout = module.attention_dropout if module.training else 0.0
    out = strips.attend(shard, q, k, v, _as_given, shard.forward.memo[BIAS], scale=module.scaling, dropout=dropout)
    return module.o_proj(out.flatten(1)[None])


def _heads(hidden_states: Tensor, size: int, *projections: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """`[1, n, hidden]` -> `[n, heads, size]`, for each projection."""
    return [project(hidden_states)[0].unflatten(1, (-1, size)) for project in projections]


def _project_pairs(project: Callable[[Tensor], Tensor], pairs: Tensor) -> Tensor:
    """`[1, n, 2 * hidden]` -> `[n, 2 * heads * size]`."""
    tokens = pairs.shape[1]
    return project(pairs.reshape(1, 2 * tokens, -1)).reshape(tokens, -1)


def _transformer_xl(queries: Tensor, pairs: Tensor, first: int) -> Tensor:
    """Query `i` meets key `j` in row `length - 1 - i + j` of the projected table."""
    heads, count, size = queries.shape
    length = len(pairs)
    rows = pairs.reshape(2 * length, heads, size)[length - first - count : 2 * length - first]
    products = (queries @ rows.permute(1, 2, 0)).flatten(1)
    # Read with one column fewer, each query's products start one earlier than those of the query before.
    width = len(rows) - 1
    return products[:, count - 1 : count - 1 + count * width].unflatten(1, (count, width))[:, :, :length]


def _shaw(left: int, right: int, by_distance: Tensor, by_key: Tensor, first: int) -> Tensor:
    """A query has a score for each distance from `-left` to `right`. Keys further away count as that far."""
    heads, count, _ = by_distance.shape
    keys = torch.arange(len(by_key), device=by_key.device)
    distances = (keys - keys[first : first + count, None]).clamp(-left, right)
    # Many keys share a column, whose gradient must be summed in full precision.
    wide = torch.promote_types(by_distance.dtype, torch.float32)
    return by_distance.to(wide).gather(2, (distances + left).expand(heads, -1, -1))


def _as_given(bias: Tensor, by_key: Tensor, first: int) -> Tensor:
    return bias
