"""The indexer's and the attention module's `forward`, on a shard.

Stock scores every pair of tokens and expands the latent for every head in the middle of these two methods, so they
are replaced whole. The projections, the norms and the rotary functions are still the model's own.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

import spcore
from spcore import Shard, SpcoreError
from spcore_glm_dsa.absorption import for_own_heads, matrix_of
from spcore_glm_dsa.fetching import Attend, Fetching
from spcore_glm_dsa.visiting import Visiting

Rotary = tuple[Tensor, Tensor]  # cos and sin
Attention: TypeAlias = glm.GlmMoeDsaAttention | deepseek.DeepseekV32Attention
Indexer: TypeAlias = glm.GlmMoeDsaIndexer | deepseek.DeepseekV32Indexer


def glm_attention(
    original: Callable[..., Any],
    module: Attention,
    hidden_states: Tensor,
    position_embeddings: Rotary,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, None, Tensor]:
    out, indices = _attention(glm, module, hidden_states, position_embeddings, kwargs.get("prev_topk_indices"))
    return out, None, indices


def deepseek_attention(
    original: Callable[..., Any],
    module: Attention,
    hidden_states: Tensor,
    position_embeddings: Rotary,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    out, _ = _attention(deepseek, module, hidden_states, position_embeddings, None)
    return out, None


def glm_indexer(
    original: Callable[..., Any],
    module: Indexer,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: Rotary,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    return _index(glm.apply_rotary_pos_emb_interleave, module, hidden_states, q_resid, position_embeddings)


def deepseek_indexer(
    original: Callable[..., Any],
    module: Indexer,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: Rotary,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    return _index(deepseek.apply_rotary_pos_emb, module, hidden_states, q_resid, position_embeddings)


@torch.compiler.disable
@torch.no_grad()
def _index(rotate: Callable[..., Rotary], module: Indexer, hidden: Tensor, q_resid: Tensor, rotary: Rotary) -> Tensor:
    """The token numbers of each query's keys, `[1, n, top_k]`."""
    q = module.wq_b(q_resid).unflatten(2, (module.n_heads, -1))  # [1, n, H, D]
    k = module.k_norm(module.wk(hidden)).unsqueeze(2)  # [1, n, 1, D]
    rope_size = module.qk_rope_head_dim
    q_rope, k_rope = rotate(q[..., :rope_size], k[..., :rope_size], *rotary, unsqueeze_dim=2)
    q = torch.cat([q_rope, q[..., rope_size:]], dim=-1)[0]
    k = torch.cat([k_rope, k[..., rope_size:]], dim=-1)[0, :, 0]
    # Stock's two positive scale factors cannot change the order of the scores.
    weights = module.weights_proj(hidden.to(module.weights_proj.weight.dtype))[0]

    shard = spcore.current_shard()
    visiting = _add_to_cache(shard, "indexer keys", k)
    if visiting is not None:
        return visiting.select(q, weights, module.index_topk)[None]
    return Fetching.of(shard, q.device).select(shard, q, weights, k, module.index_topk)[None]


@torch.compiler.disable
def _attention(
    modeling: ModuleType, module: Attention, hidden: Tensor, rotary: Rotary, indices: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output `[1, n, hidden]` and the keys' token numbers `[1, n, top_k]`, which a `shared` layer is given."""
    shard = spcore.current_shard()
    _refuse_inexact(shard, module)
    q_resid = module.q_a_layernorm(module.q_a_proj(hidden))
    q, latent = _queries_and_latent(modeling, module, hidden, q_resid, rotary)

    if module.indexer is not None:
        indices = module.indexer(hidden, q_resid, rotary, None)
    if indices is None:
        raise SpcoreError("The first layer's indexer type is 'shared', but no layer precedes it. Make it 'full'.")

    attend, latent = _choose_form(modeling, shard, module, latent)
    visiting = _add_to_cache(shard, "latent", latent)
    if visiting is not None:
        out = visiting.attend(q, indices[0], attend)
    else:
        out = Fetching.of(shard, q.device).attend(q, latent, indices[0], attend)
    return module.o_proj(out.flatten(1)[None]), indices


def _queries_and_latent(
    modeling: ModuleType, module: Attention, hidden: Tensor, q_resid: Tensor, rotary: Rotary
) -> tuple[Tensor, Tensor]:
    """`q [n, H, nope + rope]` and `latent [n, kv_lora_rank + rope]`, each with its rotated channels last."""
    q = module.q_b_proj(q_resid).unflatten(2, (-1, module.qk_head_dim))
    q_nope, q_rope = q.split([module.qk_nope_head_dim, module.qk_rope_head_dim], dim=-1)
    latent, k_rope = module.kv_a_proj_with_mqa(hidden).split([module.kv_lora_rank, module.qk_rope_head_dim], dim=-1)
    q_rope, k_rope = modeling.apply_rotary_pos_emb_interleave(q_rope.transpose(1, 2), k_rope[:, None], *rotary)
    q = torch.cat([q_nope[0], q_rope[0].transpose(0, 1)], dim=-1)
    latent = torch.cat([module.kv_a_layernorm(latent)[0], k_rope[0, 0]], dim=-1)
    return q, latent


def _choose_form(modeling: ModuleType, shard: Shard, module: Attention, latent: Tensor) -> tuple[Attend, Tensor]:
    """The absorbed form wherever it is exact, and otherwise the expanded one; and the latent to give it.

    Both take the same queries and give the same values, so a group's ranks need not agree: one may have a hook.
    """
    # The absorbed form never calls `expand_kv`, which a subclass or another library may have replaced.
    expands_as_stock = getattr(module.expand_kv, "__globals__", None) is vars(modeling)
    if expands_as_stock:
        matrix = matrix_of(module.kv_b_proj, latent[:, : module.kv_lora_rank])
        if matrix is not None:
            return partial(_absorbed, shard, module, matrix), for_own_heads(latent, module.kv_b_proj, matrix)
    return partial(_expanded, shard, module), latent


def _add_to_cache(shard: Shard, name: str, local: Tensor) -> Visiting | None:
    """Add `[n, size]` to the call's cache, if it has one. Returns None unless earlier calls have left tokens there."""
    cache = shard.cache
    if cache is None:
        return None
    entries, numbers = cache.append(name, local[:, None])
    return Visiting(shard, name, entries, numbers) if shard.forward.past else None


def _absorbed(
    shard: Shard, module: Attention, matrix: Tensor, q: Tensor, latent: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor]:
    """`kv_b_proj` is folded into the queries and the output. All heads share one key, the latent.

    Its unrotated part is also the value.
    """
    to_keys, to_values = matrix.unflatten(0, (q.shape[1], -1)).tensor_split([module.qk_nope_head_dim], dim=1)
    q_nope, q_rope = q.split([module.qk_nope_head_dim, module.qk_rope_head_dim], dim=-1)
    q = torch.cat([torch.einsum("nhd,hdr->nhr", q_nope, to_keys), q_rope], dim=-1)
    out, lse = shard.sparse_attention(q, latent[:, None], module.kv_lora_rank, rows, scale=module.scaling)
    return torch.einsum("nhr,hdr->nhd", out, to_values), lse


def _expanded(shard: Shard, module: Attention, q: Tensor, latent: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The module's own `expand_kv` turns the latent into keys and values for every head."""
    # One spare row, since stock's reshapes fail on a rank that sees no keys.
    latent = torch.cat([latent, latent.new_zeros(1, latent.shape[1])])
    k, v = module.expand_kv(*latent[None, None].tensor_split([module.kv_lora_rank], dim=-1))
    return shard.sparse_attention(q, k[0].transpose(0, 1), v[0].transpose(0, 1), rows, scale=module.scaling)


def _refuse_inexact(shard: Shard, module: Attention) -> None:
    if module.training and module.attention_dropout:
        raise SpcoreError(
            f"{type(module).__name__} asks for attention dropout of {module.attention_dropout}, which spcore does not "
            "implement. Load the model with attention_dropout=0, or call model.eval()."
        )
    if shard.mask.bias is not None:
        raise SpcoreError(
            "The attention mask adds a bias to the scores, which spcore's sparse attention does not implement. "
            "Pass a bool mask, or an additive one that holds only zero and minus infinity."
        )
