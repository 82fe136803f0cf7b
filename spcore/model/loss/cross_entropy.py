"""The causal LM loss, from logits that exist only a tile at a time."""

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
from spcore.errors import SpcoreError
from spcore.model.loss.logits import LazyLogits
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
    layout = logits.hidden.tokens
    targets = F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
    targets = targets.reshape(-1).to(logits.device)
    count = _check_targets(targets, targets != ignore_index, logits)
    total = layout.sum(
        as_one_call(logits.head, logits.hidden.local, partial(_local_sum, logits, targets, ignore_index))
    )
    logits.graph.note(total)
    if num_items_in_batch is None:
        return total / count if count else total + math.nan
    return total / (
        num_items_in_batch.to(total.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
    )


def _local_sum(logits: LazyLogits, targets: Tensor, ignore_index: int, hidden: Tensor) -> Tensor:
    def losses(tile: Tensor, tokens: Tensor) -> Tensor:
        return F.cross_entropy(tile.float(), targets[tokens], ignore_index=ignore_index, reduction="none")

    layout, head = logits.hidden.tokens, cast(nn.Linear, logits.head)
    real = layout.counts[layout.rank]
    if not _is_plain_linear(logits, hidden):
        return logits.reduce_gathered(losses, hidden)[:real].sum()
    own = layout.split(targets)
    mine = (own[:real] != ignore_index).nonzero().flatten()
    tiles, tracks = logits.tiles(len(mine)), torch.is_grad_enabled()
    return _LinearCrossEntropy.apply(hidden.index_select(0, mine), head.weight, head.bias, own[mine], tiles, tracks)


def _check_targets(targets: Tensor, scored: Tensor, logits: LazyLogits) -> int:
    """Refuse on all ranks what would otherwise fail on the one that holds the bad label. Returns the count."""
    tokens, vocabulary = logits.hidden.tokens.total, logits.shape[-1]
    if len(targets) != tokens or targets.dtype != torch.long:
        raise SpcoreError(
            f"There are {len(targets)} labels of type {targets.dtype} for {tokens} positions with logits. "
            "Pass int64 labels of the shape of input_ids, and no logits_to_keep."
        )
    count, outside = torch.stack([scored.sum(), (scored & ((targets < 0) | (targets >= vocabulary))).sum()]).tolist()
    if outside:
        raise SpcoreError(f"{outside} labels are outside the vocabulary of {vocabulary}. Use -100 for unscored tokens.")
    return count


def _is_plain_linear(logits: LazyLogits, hidden: Tensor) -> bool:
    """Whether the head is a bare matrix product, whose call can be skipped.

    float16 is left out, since its gradients need the loss scale that only the backward pass knows.
    """
    head = logits.head
    bare = type(head).forward is nn.Linear.forward and "forward" not in vars(head) and not has_hooks(head)
    # A parametrised weight is computed at each look-up, so it is taken from the parameters alone.
    bare = bare and type(own_parameters(head).get("weight")) is nn.Parameter
    return bare and logits.only_casts and compute_dtype(hidden) != torch.float16


class _LinearCrossEntropy(torch.autograd.Function):
    """The summed loss. Each tile's gradient is taken while its logits are at hand, so no tile is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, tiles: int, tracks: bool
    ) -> Tensor:
        dtype, inputs = compute_dtype(hidden), (hidden, weight, bias)
        wanted = [tracks and needed for needed in ctx.needs_input_grad[:3]]
        exact = torch.promote_types(dtype, torch.float32)
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in inputs]
        d_hidden = torch.empty_like(hidden) if wanted[0] else None
        d_weight = torch.zeros_like(weight, dtype=exact) if wanted[1] else None
        d_bias = torch.zeros_like(bias, dtype=exact) if bias is not None and wanted[2] else None
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        total = hidden.new_zeros((), dtype=torch.float32)
        step = max(math.ceil(len(hidden) / tiles), 1)
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(hidden), step):
                rows, wanted_ids = hidden[start : start + step].to(dtype), targets[start : start + step, None]
                logprobs = F.linear(rows, weight, bias).log_softmax(-1, dtype=torch.float32)
                picked = logprobs.gather(1, wanted_ids)
                total -= picked.sum()
                if not any(wanted):
                    continue
                d_logits = logprobs.exp_().scatter_(1, wanted_ids, picked.expm1()).to(dtype)
                if d_hidden is not None:
                    d_hidden[start : start + step] = d_logits @ weight
                if d_weight is not None and dtype == exact:
                    d_weight.addmm_(d_logits.T, rows)
                elif d_weight is not None:
                    d_weight += d_logits.T @ rows
                if d_bias is not None:
                    d_bias += d_logits.sum(0, dtype=exact)
                del logprobs, d_logits
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        return *(None if tensor is None else (tensor * grad).to(dtype) for tensor, dtype in saved), None, None, None
