"""The causal LM loss, from logits that exist only a chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from spcore.attention.kernels.contract import compute_dtype
from spcore.compat.torch import has_hooks, own_parameters
from spcore.distributed.selection import upload
from spcore.errors import SpcoreError
from spcore.model.loss.logits import LazyLogits
from spcore.model.loss.shared import SharedLogits
from spcore.model.wrappers.gathering import as_one_call


def causal_lm_loss(
    stock: Callable[..., Tensor],
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """What transformers' `ForCausalLMLoss` gives, on every rank. As there, a mean over no targets is NaN."""
    if not isinstance(logits, LazyLogits) or logits.assembled is not None:
        return stock(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    targets = shift_labels.reshape(-1).to(logits.device)
    scored = _count_scored_targets(targets, ignore_index, logits)

    if isinstance(logits, SharedLogits):
        add_up = partial(_sum_of_pairs, logits, targets, ignore_index)
    else:
        add_up = partial(_local_sum, logits, targets, ignore_index)
    local_sum = as_one_call(logits.head, logits.hidden.local, add_up)
    total = logits.hidden.token_layout.sum(local_sum)
    logits.graph.note(total)

    if isinstance(num_items_in_batch, Tensor):
        return total / num_items_in_batch.to(total.device)
    if num_items_in_batch is not None:
        return total / num_items_in_batch
    return total / scored if scored else total + math.nan  # dividing by zero would make the gradients NaN too


def _count_scored_targets(targets: Tensor, ignore_index: int, logits: LazyLogits) -> int:
    """Also refuses on all ranks what would otherwise fail on the one that holds the bad label."""
    tokens, vocabulary = math.prod(logits.shape[:-1]), logits.shape[-1]
    if len(targets) != tokens or targets.dtype != torch.long:
        raise SpcoreError(
            f"There are {len(targets)} labels of type {targets.dtype} for {tokens} positions with logits. "
            "Pass int64 labels of the shape of input_ids, and no logits_to_keep."
        )
    is_scored = targets != ignore_index
    is_outside = is_scored & ((targets < 0) | (targets >= vocabulary))
    scored, outside = torch.stack([is_scored.sum(), is_outside.sum()]).tolist()  # one wait for the device
    if outside:
        raise SpcoreError(f"{outside} labels are outside the vocabulary of {vocabulary}. Use -100 for unscored tokens.")
    return scored


def _local_sum(logits: LazyLogits, targets: Tensor, ignore_index: int, hidden: Tensor) -> Tensor:
    """The summed loss of this rank's `hidden [n, features]`. `targets` are the whole batch's."""
    layout = logits.hidden.token_layout
    real_tokens = layout.counts[layout.rank]  # less the dummy token of a rank that has none
    if not _is_plain_linear(logits, hidden):
        return logits.reduce_gathered(partial(_token_losses, targets, ignore_index), hidden)[:real_tokens].sum()

    head = cast(nn.Linear, logits.head)
    local_targets = layout.split(targets)
    scored = (local_targets[:real_tokens] != ignore_index).nonzero().flatten()
    return _LinearCrossEntropy.apply(
        hidden.index_select(0, scored),
        head.weight,
        head.bias,
        local_targets[scored],
        logits.count_chunks(len(scored)),
        torch.is_grad_enabled(),
        None,
    )


def _sum_of_pairs(logits: SharedLogits, targets: Tensor, ignore_index: int, hidden: Tensor) -> Tensor:
    """`_local_sum` for this rank's nodes. Each of a node's targets counts as often as the node's tokens have it."""
    on_host = targets.cpu()
    pairs = logits.pairs(on_host)
    if not _is_plain_linear(logits, hidden):
        losses = logits.reduce_pairs(partial(_token_losses, targets, ignore_index), pairs, hidden)
        return (losses * upload(pairs.counts, hidden)).sum()

    head = cast(nn.Linear, logits.head)
    pair_targets = on_host.numpy()[pairs.tokens]
    is_scored = (pair_targets != ignore_index) & (pairs.counts > 0)
    rows, scored_targets, counts = (
        upload(each[is_scored], hidden) for each in (pairs.rows, pair_targets, pairs.counts)
    )
    return _LinearCrossEntropy.apply(
        hidden.index_select(0, rows),
        head.weight,
        head.bias,
        scored_targets,
        logits.count_chunks(len(rows)),
        torch.is_grad_enabled(),
        counts,
    )


def _token_losses(targets: Tensor, ignore_index: int, chunk: Tensor, tokens: Tensor) -> Tensor:
    return F.cross_entropy(chunk.float(), targets[tokens], ignore_index=ignore_index, reduction="none")


def _is_plain_linear(logits: LazyLogits, hidden: Tensor) -> bool:
    """Whether the head is a bare matrix product, whose call can be skipped.

    float16 is left out, since its gradients need the loss scale that only the backward pass knows.
    """
    head = logits.head
    if type(head).forward is not nn.Linear.forward or "forward" in vars(head) or has_hooks(head):
        return False
    # A parametrised weight is computed at each look-up, so it is taken from the parameters alone.
    has_plain_weight = type(own_parameters(head).get("weight")) is nn.Parameter
    return has_plain_weight and logits.only_casts and compute_dtype(hidden) != torch.float16


class _LinearCrossEntropy(torch.autograd.Function):
    """The summed loss. Each chunk's gradient is taken while its logits are at hand, so no chunk is computed twice.

    With `counts`, each row stands for so many tokens.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        chunks: int,
        with_grad: bool,
        counts: Tensor | None,
    ) -> Tensor:
        dtype = compute_dtype(hidden)
        sum_dtype = torch.promote_types(dtype, torch.float32)
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in (hidden, weight, bias)]
        needs_hidden, needs_weight, needs_bias = (with_grad and needed for needed in ctx.needs_input_grad[:3])
        d_hidden = torch.empty_like(hidden) if needs_hidden else None
        d_weight = torch.zeros_like(weight, dtype=sum_dtype) if needs_weight else None
        d_bias = torch.zeros_like(bias, dtype=sum_dtype) if bias is not None and needs_bias else None
        weight = weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)

        total = hidden.new_zeros((), dtype=torch.float32)
        chunk_size = max(math.ceil(len(hidden) / chunks), 1)
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(hidden), chunk_size):
                chunk = slice(start, start + chunk_size)
                features, target_ids = hidden[chunk].to(dtype), targets[chunk, None]
                logprobs = F.linear(features, weight, bias).log_softmax(-1, dtype=torch.float32)
                target_logprobs = logprobs.gather(1, target_ids)
                total -= (target_logprobs if counts is None else target_logprobs * counts[chunk, None]).sum()
                if not (needs_hidden or needs_weight or needs_bias):
                    continue
                # The softmax, less one at the target. `expm1` keeps that difference exact when it is small.
                d_logits = logprobs.exp_().scatter_(1, target_ids, target_logprobs.expm1())
                d_logits = (d_logits if counts is None else d_logits.mul_(counts[chunk, None])).to(dtype)
                if d_hidden is not None:
                    d_hidden[chunk] = d_logits @ weight
                if d_weight is not None and dtype == sum_dtype:
                    d_weight.addmm_(d_logits.T, features)
                elif d_weight is not None:
                    d_weight += d_logits.T @ features
                if d_bias is not None:
                    d_bias += d_logits.sum(0, dtype=sum_dtype)
                del logprobs, d_logits  # before the next chunk's are allocated
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # With `out`, an accelerator needs no second float32 copy of the head's gradient.
        scaled = [
            None if saved is None else torch.mul(saved, grad, out=torch.empty_like(saved, dtype=dtype))
            for saved, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        ]
        return *scaled, None, None, None, None
