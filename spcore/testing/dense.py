"""What kernels are checked against: dense float64 attention, and the statistics of independent draws."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from spcore.attention.kernels.contract import Work

_DEVIATIONS = 6  # by which a share of random draws may miss its expectation
_RATE_ROUNDING = 0.01  # a fused op may round the probability to a byte


@dataclass(frozen=True)
class DenseResults:
    """What a kernel must give, when the queries also attend to keys on other ranks.

    Attributes:
        out: `[Q, H, Dv]`, over the kernel's own keys. Its forward pass gives this.
        lse: `[Q, H]`, the log-sum-exp over the same keys.
        merged_out: `out` merged with the other ranks' results. The backward pass is given this.
        merged_lse: `lse` merged likewise.
        dq: The gradient of `merged_out` for the queries.
        dk: The same for the keys.
        dv: The same for the values.
        d_table: The same for the table of a learned bias, if there is one.
    """

    out: Tensor
    lse: Tensor
    merged_out: Tensor
    merged_lse: Tensor
    dq: Tensor
    dk: Tensor
    dv: Tensor
    d_table: Tensor | None


def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, grad: Tensor, remote_lse: Tensor, work: Work, kept: Tensor | None = None
) -> DenseResults:
    """Compute `work` on the CPU from a whole matrix of scores.

    Args:
        q: `[Q, H, D]`.
        k: `[K, G, D]`.
        v: `[K, G, Dv]`.
        grad: `[Q, H, Dv]`, the gradient of the merged output.
        remote_lse: `[Q, H]`, the log-sum-exp of the keys on other ranks, which only the merged results count.
        work: Says which keys each query sees, and how the scores are changed.
        kept: `[H, Q, K]`, the weights that `work.dropout` keeps.
    """
    after_dropout = 1.0 if kept is None or work.dropout is None else kept.double() * work.dropout.factor
    grad = grad.double()
    group_size = q.shape[1] // k.shape[1]
    with torch.enable_grad():
        leaves = [tensor.to(torch.float64, copy=True).requires_grad_() for tensor in (q, k, v)]
        q, k, v = leaves
        if work.learned_bias is not None:
            leaves.append(work.learned_bias.table.to(torch.float64, copy=True).requires_grad_())
            work = replace(work, learned_bias=replace(work.learned_bias, table=leaves[-1]))
        values = v.repeat_interleave(group_size, dim=1)
        scores = _scores(q, k.repeat_interleave(group_size, dim=1), work)

        # All the remote keys together act as one more key, whose score is their log-sum-exp.
        all_scores = torch.cat([scores, remote_lse.T[..., None]], dim=-1)
        weights = all_scores.softmax(-1)
        local_weights, remote_weight = weights[..., :-1] * after_dropout, weights[..., -1]
        remote_out = grad.flip(-1)  # any values of this shape will do
        merged_out = torch.einsum("hqk,khd->qhd", local_weights, values) + remote_weight.T[..., None] * remote_out
        dq, dk, dv, *d_table = torch.autograd.grad(merged_out, leaves, grad)

    own_weights = scores.softmax(-1).nan_to_num(0.0) * after_dropout  # a query that sees no key gets zeros
    return DenseResults(
        out=torch.einsum("hqk,khd->qhd", own_weights, values),
        lse=scores.logsumexp(-1).T,
        merged_out=merged_out.detach(),
        merged_lse=all_scores.logsumexp(-1).T,
        dq=dq,
        dk=dk,
        dv=dv,
        d_table=d_table[0] if d_table else None,
    )


def check_independent(kept: Tensor, kept_otherwise: Tensor, work: Work) -> None:
    """Assert that the weights `[H, Q, K]` which are kept under two seeds look like independent draws."""
    assert work.dropout is not None
    heads, queries, keys = kept.shape
    q, k = (torch.zeros(tokens, heads, 1, device="cpu") for tokens in (queries, keys))
    visible = _scores(q, k, work).isfinite()
    share = 1 - work.dropout.probability
    _check_share("Of the weights, the share that is kept", kept[visible], share)

    def compare(what: str, first: Tensor, second: Tensor, visible: Tensor) -> None:
        _check_share(f"For {what}, the share of equal draws", (first == second)[visible], share**2 + (1 - share) ** 2)

    compare("two seeds", kept, kept_otherwise, visible)
    compare("two heads", kept[1:], kept[:-1], visible[1:] & visible[:-1])
    for first, second in pairwise(work.tiles):
        height, width = map(min, first.shape, second.shape)
        one, other = (
            (..., slice(tile.q_start, tile.q_start + height), slice(tile.k_start, tile.k_start + width))
            for tile in (first, second)
        )
        compare("two tiles", kept[one], kept[other], visible[one] & visible[other])


def _check_share(description: str, outcomes: Tensor, expected: float) -> None:
    count = len(outcomes)
    if not count:
        return
    found = float(outcomes.sum()) / count
    # The second term is for few draws, whose sum is far from normal.
    spread = math.sqrt(expected * (1 - expected) / count) + 1 / count
    if abs(found - expected) > _DEVIATIONS * spread + _RATE_ROUNDING:
        raise AssertionError(f"The dropout is not random. {description} is {found:.3f}, and not {expected:.3f}.")


def _scores(q: Tensor, k: Tensor, work: Work) -> Tensor:
    """`q [Q, H, D]` against `k [K, H, D]`: `[H, Q, K]`, with minus infinity where a query does not see a key."""
    scores = torch.einsum("qhd,khd->hqk", q, k) * work.scale
    axes = [torch.arange(size, device="cpu") for size in scores.shape]
    head, query, key = torch.meshgrid(*axes, indexing="ij")
    if work.softcap is not None:
        scores = work.softcap * torch.tanh(scores / work.softcap)
    if work.bias is not None:
        scores = scores + work.bias(head, query, key)
    if work.learned_bias is not None:
        scores = scores + work.learned_bias.table[head, work.learned_bias.index(query, key)]

    visible = torch.zeros_like(scores, dtype=torch.bool)
    for tile in work.tiles:
        visible[:, tile.queries, tile.keys] |= tile.visible(q.device)
    if work.indices is not None:
        key_ids = axes[2]
        visible |= (work.indices[:, :, None] == key_ids).any(dim=1)  # [Q, top_k, K] -> [Q, K]
    if work.allow is not None:
        visible &= work.allow(head, query, key)
    return scores.masked_fill(~visible, -math.inf)
