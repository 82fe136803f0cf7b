"""The indexer's and the attention module's `forward`, on a shard.

Stock scores every pair of tokens and expands the latent for every head in the middle of these two methods, so they
are replaced whole. The projections, the norms and the rotary functions are still the model's own.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

import spcore
from spcore import Shard, SpcoreError
from spcore_glm_dsa.absorption import matrix_of
from spcore_glm_dsa.fetching import Fetching
from spcore_glm_dsa.visiting import Visiting

Rotary = tuple[Tensor, Tensor]


def glm_attention(
    original: Any, module: Any, hidden_states: Tensor, position_embeddings: Rotary, *args: Any, **kwargs: Any
) -> tuple[Tensor, None, Tensor]:
    out, indices = _attention(glm, module, hidden_states, position_embeddings, kwargs.get("prev_topk_indices"))
    return out, None, indices


def deepseek_attention(
    original: Any, module: Any, hidden_states: Tensor, position_embeddings: Rotary, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    return _attention(deepseek, module, hidden_states, position_embeddings, None)[0], None


def glm_indexer(
    original: Any, module: Any, hidden_states: Tensor, q_resid: Tensor, position_embeddings: Rotary, *_: Any, **__: Any
) -> Tensor:
    return _index(glm.apply_rotary_pos_emb_interleave, module, hidden_states, q_resid, position_embeddings)


def deepseek_indexer(
    original: Any, module: Any, hidden_states: Tensor, q_resid: Tensor, position_embeddings: Rotary, *_: Any, **__: Any
) -> Tensor:
    return _index(deepseek.apply_rotary_pos_emb, module, hidden_states, q_resid, position_embeddings)


@torch.compiler.disable
@torch.no_grad()
def _index(rotate: Callable[..., Rotary], module: Any, hidden: Tensor, q_resid: Tensor, rotary: Rotary) -> Tensor:
    """`[1, n, top_k]` token numbers."""
    size = module.qk_rope_head_dim
    q, k = module.wq_b(q_resid).unflatten(2, (module.n_heads, -1)), module.k_norm(module.wk(hidden)).unsqueeze(2)
    turned = rotate(q[..., :size], k[..., :size], *rotary, unsqueeze_dim=2)
    q, k = (torch.cat([front, whole[..., size:]], dim=-1)[0] for front, whole in zip(turned, (q, k), strict=True))
    # Stock's two positive scale factors cannot change the order of the scores.
    weights = module.weights_proj(hidden.to(module.weights_proj.weight.dtype))[0]
    shard = spcore.current_shard()
    if (visiting := _store(shard, "indexer keys", k[:, 0])) is not None:
        return visiting.select(q, weights, module.index_topk)[None]
    return Fetching.of(shard, q.device).select(shard, q, weights, k[:, 0], module.index_topk)[None]


@torch.compiler.disable
def _attention(
    home: ModuleType, module: Any, hidden: Tensor, rotary: Rotary, indices: Tensor | None
) -> tuple[Tensor, Tensor]:
    shard = spcore.current_shard()
    _refuse_inexact(shard, module)
    q_resid = module.q_a_layernorm(module.q_a_proj(hidden))
    q = module.q_b_proj(q_resid).unflatten(2, (-1, module.qk_head_dim))
    q_plain, q_turned = q.split([module.qk_nope_head_dim, module.qk_rope_head_dim], dim=-1)
    latent, k_turned = module.kv_a_proj_with_mqa(hidden).split([module.kv_lora_rank, module.qk_rope_head_dim], dim=-1)
    q_turned, k_turned = home.apply_rotary_pos_emb_interleave(q_turned.transpose(1, 2), k_turned[:, None], *rotary)
    q = torch.cat([q_plain[0], q_turned[0].transpose(0, 1)], dim=-1)
    latent = torch.cat([module.kv_a_layernorm(latent)[0], k_turned[0, 0]], dim=-1)

    if module.indexer is not None:
        indices = module.indexer(hidden, q_resid, rotary, None)
    elif indices is None:
        raise SpcoreError("The first layer's indexer type is 'shared', but no layer precedes it. Make it 'full'.")
    assert indices is not None

    # Both forms take the same queries and give the same values, so ranks need not agree: one may have a hook.
    matrix = matrix_of(module.kv_b_proj, latent[:, : module.kv_lora_rank]) if _expands_as_stock(home, module) else None
    form = partial(_expanded, shard, module) if matrix is None else partial(_absorbed, shard, module, matrix)
    if (visiting := _store(shard, "latent", latent)) is not None:
        out = visiting.attend(q, indices[0], form)
    else:
        out = Fetching.of(shard, q.device).attend(q, latent, indices[0], form)
    return module.o_proj(out.flatten(1)[None]), indices


def _expands_as_stock(home: ModuleType, module: Any) -> bool:
    """False if a subclass or another library has replaced `expand_kv`, which the absorbed form never calls."""
    return getattr(module.expand_kv, "__globals__", None) is vars(home)


def _store(shard: Shard, name: str, local: Tensor) -> Visiting | None:
    """Add `[n, size]` to the call's cache, if it has one. None unless earlier calls have left tokens there."""
    if shard.cache is None:
        return None
    stored = shard.cache.append(name, local[:, None])
    return Visiting(shard, name, *stored) if shard.forward.past else None


def _absorbed(
    shard: Shard, module: Any, matrix: Tensor, q: Tensor, latent: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor]:
    """All heads share one key, the latent, whose unrotated part is also the value."""
    to_keys, to_values = matrix.unflatten(0, (q.shape[1], -1)).tensor_split([module.qk_nope_head_dim], dim=1)
    q_plain, q_turned = q.split([module.qk_nope_head_dim, module.qk_rope_head_dim], dim=-1)
    q, keys = torch.cat([torch.einsum("nhd,hdr->nhr", q_plain, to_keys), q_turned], dim=-1), latent[:, None]
    out, lse = shard.sparse_attention(q, keys, module.kv_lora_rank, rows, scale=module.scaling)
    return torch.einsum("nhr,hdr->nhd", out, to_values), lse


def _expanded(shard: Shard, module: Any, q: Tensor, latent: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    # One spare row, since stock's reshapes fail on a rank that sees no keys.
    latent = torch.cat([latent, latent.new_zeros(1, latent.shape[1])])
    k, v = module.expand_kv(*latent[None, None].tensor_split([module.kv_lora_rank], dim=-1))
    return shard.sparse_attention(q, k[0].transpose(0, 1), v[0].transpose(0, 1), rows, scale=module.scaling)


def _refuse_inexact(shard: Shard, module: Any) -> None:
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
