"""NLLB-MoE's router, whose experts take a limited number of tokens. A token's route depends on the whole batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import spcore

_ROUTER = "transformers.models.nllb_moe.modeling_nllb_moe.NllbMoeTop2Router.route_tokens"


def capacity_patches(tower: spcore.Tower) -> list[spcore.Patch]:
    is_known = tower.model_type == "nllb-moe" and type(tower.module).__module__.startswith("transformers.")
    return [spcore.Patch(_ROUTER, _route_all_tokens)] if is_known else []


def _route_all_tokens(
    original: Callable[..., Any],
    router: nn.Module,
    router_logits: Tensor,
    input_dtype: torch.dtype = torch.float32,
    padding_mask: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Only the logits `[tokens, experts]` are gathered. Every rank routes them all, and keeps its own routes."""
    shard = spcore.current_shard()
    _ = shard.cache  # asking says that a cache is no obstacle: as in the stock model, each call is routed by itself
    if padding_mask is not None:
        padding_mask = _hidden_from_last_queries(shard, router_logits.device)
    routes = original(router, shard.layout.gather(router_logits), input_dtype, padding_mask)
    return tuple(map(shard.layout.split, routes))


def _hidden_from_last_queries(shard: spcore.Shard, device: torch.device) -> Tensor:
    """`[batch, 1, 1, length]`. The router takes for padding whatever is not zero in an additive mask's last row."""
    mask = shard.mask
    batch_size, length = shard.forward.shape
    keys = torch.arange(batch_size * length, device=device).view(batch_size, length)
    ends = (mask.lo[length - 1 :: length], mask.hi[length - 1 :: length])
    lo, hi = (torch.tensor(end).to(device, non_blocking=True)[:, None] for end in ends)
    hidden = (keys < lo) | (keys >= hi)
    indices = (keys.new_zeros(()), keys[:, -1:], keys)
    if mask.allow is not None:
        hidden |= ~mask.allow(*indices)
    if mask.bias is not None:
        hidden |= mask.bias(*indices) != 0
    return hidden[:, None, None]
