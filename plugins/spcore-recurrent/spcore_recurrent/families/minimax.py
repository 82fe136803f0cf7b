"""MiniMax's lightning attention: linear attention in which each head's state decays at a fixed rate."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.models.minimax import modeling_minimax as modeling

import spcore
from spcore import Patch, Tower
from spcore_recurrent.calls import without_mixing
from spcore_recurrent.families.caches import accept_any_cache

_SUMMARY_WORK = 0.2  # one of the scan's four matrix products, without its loop


def patches(tower: Tower) -> list[Patch]:
    # The stock recurrence is inline, so there is no function to patch.
    split, each_token = partial(_lightning_attention, _split_scan), partial(_lightning_attention, _no_scan)
    return [
        Patch((modeling.MiniMaxModel, "forward"), accept_any_cache),
        Patch((modeling.MiniMaxLightningAttention, "forward"), split, stand_in=each_token),
    ]


def _lightning_attention(
    mix: Callable[[Any, Tensor], Tensor],
    original: Callable[..., Any],
    module: Any,
    hidden_states: Tensor,
    position_embeddings: object,
    attention_mask: Tensor | None,
    *args: Any,
    **unused: Any,
) -> tuple[Tensor, None]:
    """`[1, n, hidden]` in and out. `mix` turns `[n, heads, 3 * size]` into `[n, heads, size]`."""
    qkv = modeling.apply_mask_to_padding_states(module.act_fn(module.qkv_proj(hidden_states)), attention_mask)
    mixed = mix(module, qkv[0].unflatten(1, (module.num_attention_heads, -1))).flatten(1)[None]
    return module.out_proj(module.norm(mixed) * module.output_gate(hidden_states).sigmoid()), None


def _split_scan(module: Any, qkv: Tensor) -> Tensor:
    handover = spcore.Handover(partial(_summarize, module), _advance, work=_SUMMARY_WORK)
    inputs = qkv.chunk(3, dim=2)
    return spcore.recurrent_scan(spcore.current_shard(), partial(_scan, module), inputs, handover=handover)


def _no_scan(module: Any, qkv: Tensor) -> Tensor:
    return without_mixing(*qkv[None].chunk(3, dim=3))[0]


def _scan(module: Any, inputs: list[Tensor], heads: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """`q, k, v [batch, length, heads, size]`, in blocks with the module's own tables of decay.

    The state is float32 `[batch, heads, size, size]`.
    """
    dtype = inputs[0].dtype
    since_start, until_end = module.query_decay[heads].to(dtype), module.key_decay[heads].to(dtype)
    between = module.diagonal_decay[0, heads].to(dtype)
    rate = module.slope_rate[heads].float()

    outs = []
    blocks = (tensor.transpose(1, 2).split(module.block_size, dim=2) for tensor in inputs)
    for q, k, v in zip(*blocks, strict=True):
        length = q.shape[2]
        out = (q @ k.mT * between[:, :length, :length]) @ v
        added = ((k * until_end[:, -length:]).mT @ v).float()
        if state is None:
            state = added
        else:
            out = out + (q * since_start[:, :length]) @ state.to(dtype)
            state = torch.exp(-rate * length) * state + added
        outs.append(out)
    assert state is not None
    return torch.cat(outs, dim=2).transpose(1, 2), state


def _summarize(module: Any, inputs: list[Tensor]) -> Tensor:
    """`[batch, heads, size, size + 1]`: the state left from zero, beside the factor by which an entering one decays."""
    _, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    distances = torch.arange(k.shape[2], -1, -1, device=k.device)[:, None]  # to the end, from before the first token
    decays = torch.exp(-module.slope_rate.float() * distances)
    with torch.autocast(k.device.type, enabled=False):
        from_zero = (k * decays[:, 1:]).mT @ v.float()
    return torch.cat([from_zero, decays[:, :1].expand(*from_zero.shape[:3], 1)], dim=3)


def _advance(summary: Tensor, state: Tensor | None) -> Tensor:
    from_zero, decay = summary.tensor_split([-1], dim=3)
    return from_zero if state is None else decay * state + from_zero
