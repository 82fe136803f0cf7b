"""Attention on one small block in plain torch, for any device and any variant."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from spcore.attention.kernels.contract import Work
from spcore.attention.kernels.merge import wide


def _by_group(tensor: Tensor, groups: int) -> Tensor:
    """`[T, H, D]` -> `[G, H / G * T, D]`, in at least float32."""
    return tensor.to(wide(tensor.dtype)).transpose(0, 1).reshape(groups, -1, tensor.shape[-1])


def _by_token(tensor: Tensor, heads: int) -> Tensor:
    return tensor.reshape(heads, -1, tensor.shape[-1]).transpose(0, 1)


def _scores(q: Tensor, k: Tensor, heads: int, work: Work) -> Tensor:
    """Scaled and capped, as `[H, queries, keys]`."""
    scores = torch.bmm(q * (work.scale / (work.softcap or 1.0)), k.mT).view(heads, -1, k.shape[1])
    return scores if work.softcap is None else scores.tanh_().mul_(work.softcap)


def forward(q: Tensor, k: Tensor, v: Tensor, added: Tensor | None, work: Work) -> tuple[Tensor, Tensor]:
    """`added` broadcasts to `[H, queries, keys]`, and is minus infinity at hidden pairs."""
    heads, groups = q.shape[1], k.shape[1]
    scores = _scores(_by_group(q, groups), _by_group(k, groups), heads, work)
    if added is not None:
        scores += added
    peak = scores.amax(-1, keepdim=True).nan_to_num_(math.nan, math.inf, 0.0)
    total = scores.sub_(peak).exp_().sum(-1, keepdim=True)
    out = torch.bmm(scores.view(groups, -1, len(k)), _by_group(v, groups)).view(heads, len(q), -1)
    return out.div_(total.clamp_min(1.0)).transpose(0, 1), (peak + total.log()).squeeze(-1).T


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, added: Tensor | None, work: Work
) -> tuple[Tensor, Tensor, Tensor]:
    heads, groups, keys = q.shape[1], k.shape[1], len(k)
    grad, q, k, v, out = (_by_group(tensor, groups) for tensor in (grad, q, k, v, out))
    scores = _scores(q, k, heads, work)
    slope = None if work.softcap is None else (scores / work.softcap).square_().neg_().add_(1).view(groups, -1, keys)
    if added is not None:
        scores += added
    weights = scores.sub_(lse.T.unsqueeze(-1)).exp_().view(groups, -1, keys)
    d_scores = torch.bmm(grad, v.mT).sub_((grad * out).sum(-1, keepdim=True)).mul_(weights)
    if slope is not None:
        d_scores *= slope
    dq, dk = torch.bmm(d_scores, k).mul_(work.scale), torch.bmm(d_scores.mT, q).mul_(work.scale)
    return _by_token(dq, heads), _by_token(dk, groups), _by_token(torch.bmm(weights.mT, grad), groups)
