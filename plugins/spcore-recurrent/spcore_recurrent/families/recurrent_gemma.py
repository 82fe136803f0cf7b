"""RecurrentGemma: a short convolution, then a recurrence in which each channel decays by a gate of its own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.recurrent_gemma import modeling_recurrent_gemma as modeling

import spcore
from spcore import Patch, Shard, Tower
from spcore_recurrent.calls import without_mixing
from spcore_recurrent.pieces import in_pieces

_PIECE = 64
_SUMMARY_WORK = 0.02  # a few operations in all, where the scan has a few for each token


class LayerWrap(spcore.Wrap):
    """The recurrence weighs a token at position 0 apart, so the default positions restart at each packed document."""

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        forward = shard.forward
        if forward.arguments.get("position_ids") is None and len(forward.documents) > forward.shape[0]:
            if LayerWrap not in forward.memo:
                positions = torch.cat([torch.arange(length, device="cpu") for length in forward.documents])
                device = arguments["position_ids"].device
                forward.memo[LayerWrap] = positions.view(forward.shape).to(device, non_blocking=True)
            arguments = {**arguments, "position_ids": forward.memo[LayerWrap]}
        return super().split(shard, arguments)


def patches(tower: Tower) -> list[Patch]:
    if not any(isinstance(module, modeling.RecurrentGemmaRecurrentBlock) for module in tower.module.modules()):
        return []  # or the patch of `nn.Conv1d` would go to those in the rest of the model
    return [
        Patch((modeling.RecurrentGemmaRecurrentBlock, "forward"), _without_own_state),
        Patch((nn.Conv1d, "forward"), _convolve, stand_in=_convolve_each_token),
        Patch((modeling.RecurrentGemmaRglru, "_rnn_scan"), _split_scan, stand_in=_no_scan),
    ]


def _without_own_state(original: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """With `use_cache`, the stock block keeps its states on itself. The split cache has them instead."""
    return original(block, *args, **{**kwargs, "use_cache": False})


def _convolve(original: Callable[..., Tensor], convolution: nn.Conv1d, input: Tensor) -> Tensor:
    """`[1, channels, n]` in and out. An adapter's convolutions come here too."""
    halo = _halo_of(convolution)
    if not halo:
        return original(convolution, input)
    shard = spcore.current_shard()
    return spcore.causal_convolution(shard, partial(original, convolution), input[0].T, halo=halo).T[None]


def _convolve_each_token(original: Callable[..., Tensor], convolution: nn.Conv1d, input: Tensor) -> Tensor:
    """For the guard: each token is a batch row of its own."""
    if not _halo_of(convolution):
        return original(convolution, input)
    return original(convolution, input.permute(2, 1, 0))[..., :1].permute(2, 1, 0)


def _halo_of(convolution: nn.Conv1d) -> int:
    """0 unless it is padded to be causal. Any other that mixes tokens is left to the guard, which refuses it."""
    halo = (convolution.kernel_size[0] - 1) * convolution.dilation[0]
    return halo if convolution.padding == (halo,) and convolution.padding_mode == "zeros" else 0


def _split_scan(
    original: Callable[..., tuple[Tensor, Tensor]],
    module: nn.Module,
    hidden_states: Tensor,
    recurrent_gate: Tensor,
    reset: Tensor,
    recurrent_states: None,
    acc_dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, None]:
    """`[1, n, channels]` in and out. The channels are the heads, and a state is `[batch, channels]`."""

    def step(inputs: list[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        values, gates = inputs
        no_reset = reset.new_zeros(1)
        return original(module, values, gates, no_reset, state, acc_dtype)

    def scan(inputs: list[Tensor], channels: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
        return in_pieces(step, inputs, state, _PIECE)

    inputs = [hidden_states[0], (recurrent_gate * ~reset)[0]]
    handover = spcore.Handover(_summarize, _advance, work=_SUMMARY_WORK)
    return spcore.recurrent_scan(spcore.current_shard(), scan, inputs, handover=handover)[None], None


def _no_scan(
    original: Callable[..., Any], module: nn.Module, hidden_states: Tensor, recurrent_gate: Tensor, **others: Any
) -> tuple[Tensor, None]:
    return without_mixing(hidden_states, recurrent_gate), None


def _summarize(inputs: list[Tensor]) -> Tensor:
    """`[batch, channels, 2]`: the factor by which an entering state decays, and the state left from zero."""
    from_zero, decay = (tensor.float() for tensor in inputs)
    # Neighbours merge in pairs. A gate of 0 rules out logarithms, and makes `cumprod` slow to differentiate.
    while decay.shape[1] > 1:
        odd = (0, 0, 0, decay.shape[1] % 2)
        early_decay, late_decay = F.pad(decay, odd, value=1).unflatten(1, (-1, 2)).unbind(2)
        early, late = F.pad(from_zero, odd).unflatten(1, (-1, 2)).unbind(2)
        decay, from_zero = early_decay * late_decay, late_decay * early + late
    return torch.stack([decay[:, 0], from_zero[:, 0]], dim=2)


def _advance(summary: Tensor, state: Tensor | None) -> Tensor:
    decay, from_zero = summary.unbind(2)
    return from_zero if state is None else decay * state + from_zero
