"""Attention on one small tile in plain torch, for any device and any variant.

`added` holds the bias and the mask. It broadcasts to `[heads, queries, keys]`, and is minus infinity at hidden pairs.
`kept` is `[heads, queries, keys]`, 0 at the pairs that dropout drops, and otherwise 1.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from spcore.attention.kernels.contract import Work
from spcore.attention.kernels.merge import wide
from spcore.attention.tiles import Tile


def forward(
    q: Tensor, k: Tensor, v: Tensor, added: Tensor | None, kept: Tensor | None, work: Work
) -> tuple[Tensor, Tensor]:
    """`out [queries, heads, value_size]` and `lse [queries, heads]`, in at least float32."""
    queries, heads = q.shape[:2]
    keys, kv_heads = k.shape[:2]
    scores = _scores(_by_kv_head(q, kv_heads), _by_kv_head(k, kv_heads), heads, work)
    if added is not None:
        scores += added
    # For a query that sees nothing, subtract 0 and not minus infinity. NaN and infinity must stay as they are.
    row_max = scores.amax(-1, keepdim=True).nan_to_num_(nan=math.nan, posinf=math.inf, neginf=0.0)
    weights = scores.sub_(row_max).exp_()
    row_sum = weights.sum(-1, keepdim=True)  # at least 1, unless the query sees nothing
    if kept is not None:
        weights *= kept
    out = torch.bmm(weights.view(kv_heads, -1, keys), _by_kv_head(v, kv_heads)).view(heads, queries, -1)
    out.div_(row_sum.clamp_min(1.0))
    if work.dropout is not None:
        out *= work.dropout.factor
    lse = (row_max + row_sum.log()).squeeze(-1)
    return out.transpose(0, 1), lse.T


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    added: Tensor | None,
    kept: Tensor | None,
    work: Work,
    tile: Tile,
) -> tuple[Tensor, Tensor, Tensor]:
    """This tile's part of `dq`, `dk` and `dv`. `out` and `lse` are merged over all keys.

    It also adds its part to the gradient of a learned bias.
    """
    heads = q.shape[1]
    keys, kv_heads = k.shape[:2]
    grad, q, k, v, out = (_by_kv_head(tensor, kv_heads) for tensor in (grad, q, k, v, out))
    scores = _scores(q, k, heads, work)
    softcap_derivative = None
    if work.softcap is not None:  # 1 - tanh²
        softcap_derivative = (scores / work.softcap).square_().neg_().add_(1).view(kv_heads, -1, keys)
    if added is not None:
        scores += added
    weights = scores.sub_(lse.T.unsqueeze(-1)).exp_().view(kv_heads, -1, keys)

    grad_dot_out = (grad * out).sum(-1, keepdim=True)
    if work.dropout is not None:
        grad = grad * work.dropout.factor
    d_weights = torch.bmm(grad, v.mT)
    kept_weights = weights
    if kept is not None:
        kept = kept.view(weights.shape)
        d_weights *= kept
        kept_weights = weights * kept
    d_scores = d_weights.sub_(grad_dot_out).mul_(weights)
    if work.learned_bias is not None:
        work.learned_bias.add_gradient(tile, d_scores.view(heads, -1, keys))
    if softcap_derivative is not None:
        d_scores *= softcap_derivative
    dq = torch.bmm(d_scores, k).mul_(work.scale)
    dk = torch.bmm(d_scores.mT, q).mul_(work.scale)
    dv = torch.bmm(kept_weights.mT, grad)
    return _by_token(dq, heads), _by_token(dk, kv_heads), _by_token(dv, kv_heads)


def _by_kv_head(tensor: Tensor, kv_heads: int) -> Tensor:
    """`[tokens, heads, size]` -> `[kv_heads, heads / kv_heads * tokens, size]`, in at least float32."""
    return tensor.to(wide(tensor.dtype)).transpose(0, 1).reshape(kv_heads, -1, tensor.shape[-1])


def _by_token(tensor: Tensor, heads: int) -> Tensor:
    """The inverse of `_by_kv_head`."""
    return tensor.reshape(heads, -1, tensor.shape[-1]).transpose(0, 1)


def _scores(q: Tensor, k: Tensor, heads: int, work: Work) -> Tensor:
    """Scaled and capped, as `[heads, queries, keys]`. `q` and `k` come from `_by_kv_head`."""
    scale = work.scale / work.softcap if work.softcap else work.scale
    scores = torch.bmm(q * scale, k.mT).view(heads, -1, k.shape[1])
    return scores if work.softcap is None else scores.tanh_().mul_(work.softcap)
