"""Runs the attention module's own `forward` on a shard, and attends to the keys that the indexer has chosen.

Stock expands the latent for every head, and calls the attention interface with a dense mask. Here `expand_kv` hands
the latent on as it is, no mask is built, and the attention function is this file's. All else is the model's own code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

import spcore
from spcore import Shard, SpcoreError
from spcore_glm_dsa.absorption import for_own_heads, matrix_of
from spcore_glm_dsa.fetching import Fetching
from spcore_glm_dsa.interface import attending_with
from spcore_glm_dsa.stock import refuse_new_code, stock_class
from spcore_glm_dsa.visiting import Visiting

Attention = Any  # each modeling file has a class of its own


def forward(original: Callable[..., Any], module: Attention, *args: Any, **kwargs: Any) -> Any:
    """Around the attention module's `forward`."""
    if module.indexer is None and not getattr(module, "skip_topk", False):  # ordinary attention, which the core splits
        return original(module, *args, **kwargs)
    return _attention(original, module, *args, **kwargs)


@torch.compiler.disable
def _attention(original: Callable[..., Any], module: Attention, *args: Any, **kwargs: Any) -> Any:
    if module.indexer is None and kwargs.get("prev_topk_indices") is None:
        raise SpcoreError("A layer's indexer type is 'shared', but it is handed no indices. Make it 'full'.")
    shard = spcore.current_shard()
    if shard.mask.bias is not None:
        raise SpcoreError(
            "The attention mask adds a bias to the scores, which spcore's sparse attention does not implement. "
            "Pass a bool mask, or an additive one that holds only zero and minus infinity."
        )

    # Unless `original` is called, the core refuses a `forward` that is not transformers' own, and may mix tokens.
    # Tensor parallelism has to wrap that of a module with weights of its own, such as sinks.
    is_tensor_parallel = any(isinstance(weight, DTensor) for weight in module.parameters(recurse=False))
    stock_forward = original if is_tensor_parallel else stock_class(module).forward
    call = _Call(shard, module, kwargs)
    with attending_with(module, call.attend, expand_kv=call.keep_latent):
        return stock_forward(module, *args, **kwargs)


class _Call:
    """One call of one attention module."""

    def __init__(self, shard: Shard, module: Attention, keywords: Iterable[str]) -> None:
        self._shard = shard
        self._module = module
        # The module hands its own keywords on, and stock's attention reads none.
        self._harmless = set(keywords)
        self._expand_kv = module.expand_kv
        self._latent_parts: tuple[Tensor, Tensor] | None = None

    def keep_latent(self, kv_nope: Tensor, k_rot: Tensor) -> tuple[Tensor, Tensor]:
        """In place of `expand_kv`. The two parts, `[1, 1, n, size]`, go on as if they were the keys and the values."""
        self._latent_parts = (kv_nope, k_rot)
        return kv_nope, k_rot

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: object,
        *,
        scaling: float,
        indices: Tensor,
        s_aux: Tensor | None = None,
        dropout: float = 0.0,
        **others: Any,
    ) -> Tensor:
        """`query [1, H, n, D]` and the keys' token numbers `indices [1, n, top_k]` -> `[1, n, H, Dv]`."""
        parts = self._latent_parts
        if parts is None or key is not parts[0] or value is not parts[1]:
            refuse_new_code(f"{type(self._module).__name__} attends to other keys than those from `expand_kv`")
        for name, given in others.items():
            if given is not None and name not in self._harmless:
                refuse_new_code(f"{type(self._module).__name__} passes `{name}` to its attention")
        q = query[0].transpose(0, 1)
        attend, latent = self._choose_form(torch.cat([key[0, 0], value[0, 0]], dim=-1))
        attend = partial(attend, scale=scaling, dropout=dropout)
        visiting = self._add_to_cache(latent)
        if visiting is not None:
            return visiting.attend(q, indices[0], attend, sinks=s_aux)[None]
        fetching = Fetching.of(self._shard, q.device)
        return fetching.attend(q, latent, indices[0], partial(attend, sinks=s_aux))[None]

    def _choose_form(self, latent: Tensor) -> tuple[Callable[..., tuple[Tensor, Tensor]], Tensor]:
        """The absorbed form wherever it is exact, and otherwise the expanded one; and the latent to give it.

        Both take the same queries and give the same values, so a group's ranks need not agree: one may have a hook.
        """
        shard, module = self._shard, self._module
        # The absorbed form never calls `expand_kv`, which a subclass or another library may have replaced.
        modeling = stock_class(module).__module__
        expands_as_stock = getattr(self._expand_kv, "__globals__", {}).get("__name__") == modeling
        if expands_as_stock:
            matrix = matrix_of(module.kv_b_proj, latent[:, : module.kv_lora_rank])
            if matrix is not None:
                return partial(_absorbed, shard, module, matrix), for_own_heads(latent, module.kv_b_proj, matrix)
        return partial(_expanded, shard, self._expand_kv, module.kv_lora_rank), latent

    def _add_to_cache(self, latent: Tensor) -> Visiting | None:
        """As in stock, a layer that reuses an earlier layer's latent reads that layer's entries, and stores none."""
        shard, module = self._shard, self._module
        if shard.cache is None:
            return None
        shared = (_Call, getattr(module, "use_rope", None))  # layers with and without rotation share apart
        if getattr(module, "is_kv_shared_layer", False):
            stored = shard.forward.memo[shared]
        else:
            stored = shard.cache.append("latent", latent[:, None])
        if getattr(module, "store_full_length_kv", False):
            shard.forward.memo[shared] = stored
        return Visiting(shard, "latent", *stored) if shard.forward.past else None


def _absorbed(
    shard: Shard, module: Attention, matrix: Tensor, q: Tensor, latent: Tensor, rows: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """`kv_b_proj` is folded into the queries and the output. All heads share one key, the latent.

    Its unrotated part is also the value. `options` are those of `Shard.sparse_attention`.
    """
    to_keys, to_values = matrix.unflatten(0, (q.shape[1], -1)).tensor_split([module.qk_nope_head_dim], dim=1)
    q_nope, q_rope = q.split([module.qk_nope_head_dim, module.qk_rope_head_dim], dim=-1)
    q = torch.cat([torch.einsum("nhd,hdr->nhr", q_nope, to_keys), q_rope], dim=-1)
    out, lse = shard.sparse_attention(q, latent[:, None], module.kv_lora_rank, rows, **options)
    return torch.einsum("nhr,hdr->nhd", out, to_values), lse


def _expanded(
    shard: Shard,
    expand_kv: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    rank: int,
    q: Tensor,
    latent: Tensor,
    rows: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The module's own `expand_kv` makes keys and values. The latent's first `rank` channels are unrotated."""
    # One spare row, since stock's reshapes fail on a rank that sees no keys.
    latent = torch.cat([latent, latent.new_zeros(1, latent.shape[1])])
    k, v = expand_kv(*latent[None, None].tensor_split([rank], dim=-1))
    return shard.sparse_attention(q, k[0].transpose(0, 1), v[0].transpose(0, 1), rows, **options)
