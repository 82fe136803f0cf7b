"""RWKV: inputs shifted by one token, and for each channel an average of the values whose weights decay."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from transformers.models.rwkv import modeling_rwkv as modeling

import spcore
from spcore import Patch, Tower
from spcore_recurrent.calls import without_mixing
from spcore_recurrent.families import scaled
from spcore_recurrent.families.caches import hide_split_cache, pass_as_state
from spcore_recurrent.pieces import in_pieces

log = logging.getLogger("spcore.recurrent")

_ONE_TOKEN_LATER = (0, 0, 1, -1)
_PIECE = 64
_SUMMARY_WORK = 0.02  # a few operations in all, where the scan has twenty for each token
_KERNEL_CHANNELS = 32  # the CUDA kernel takes channels in multiples of this

_Wkv = Callable[..., tuple[Tensor, list[Tensor]]]


def patches(tower: Tower) -> list[Patch]:
    return [
        Patch((modeling.RwkvForCausalLM, "forward"), pass_as_state),
        Patch((modeling.RwkvModel, "forward"), hide_split_cache),
        Patch((nn.ZeroPad2d, "forward"), _shift, stand_in=_no_shift),
        Patch(f"{modeling.__name__}.rwkv_linear_attention", _split_average, stand_in=_no_average),
    ]


def _shift(original: Callable[..., Tensor], time_shift: nn.ZeroPad2d, input: Tensor) -> Tensor:
    """`[1, n, channels]` in and out."""
    if time_shift.padding != _ONE_TOKEN_LATER:
        return original(time_shift, input)

    def shifted(sequence: Tensor) -> Tensor:
        return original(time_shift, sequence.mT).mT

    return spcore.causal_convolution(spcore.current_shard(), shifted, input[0], halo=1)[None]


def _no_shift(original: Callable[..., Tensor], time_shift: nn.ZeroPad2d, input: Tensor) -> Tensor:
    """For the guard, which thus refuses any other padding that moves tokens."""
    return input if time_shift.padding == _ONE_TOKEN_LATER else original(time_shift, input)


def _split_average(
    original: _Wkv,
    time_decay: Tensor,
    time_first: Tensor,
    key: Tensor,
    value: Tensor,
    state: None = None,
    return_state: bool = False,
) -> tuple[Tensor, None]:
    """For `rwkv_linear_attention`: `[1, n, channels]` in and out."""
    kernel_length = _kernel_length(key)
    size = math.gcd(len(time_decay), _KERNEL_CHANNELS) if kernel_length else 1
    average = _Average(original, kernel_length, time_decay.view(-1, size), time_first.view(-1, size))
    inputs = [tensor[0].unflatten(1, (-1, size)) for tensor in (key, value)]
    # The kernel gives a state no gradient, so it must get whole documents.
    handover = None if kernel_length else spcore.Handover(average.summarize, _advance, work=_SUMMARY_WORK)
    out = spcore.recurrent_scan(spcore.current_shard(), average.scan, inputs, handover=handover)
    return out.flatten(1)[None], None


def _no_average(
    original: _Wkv, time_decay: Tensor, time_first: Tensor, key: Tensor, value: Tensor, **others: object
) -> tuple[Tensor, None]:
    return without_mixing(value, key), None


def _kernel_length(key: Tensor) -> int:
    """The most tokens that the CUDA kernel takes. 0 if transformers would not use it."""
    kernel = modeling.rwkv_cuda_kernel
    return kernel.max_seq_length if kernel is not None and key.is_cuda else 0


@dataclass(frozen=True)
class _Average:
    """transformers' function, in the forms that `spcore.recurrent_scan` calls. A head is a group of channels.

    The inputs are `k, v [batch, length, heads, size]`, and the parameters `[heads, size]`. A state is
    `[batch, heads, size, 3]`: the sum of the weighted values, that of the weights, and the logarithm of their scale.
    """

    function: _Wkv
    kernel_length: int
    time_decay: Tensor
    time_first: Tensor

    def scan(self, inputs: list[Tensor], heads: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
        parameters = self.time_decay[heads].flatten(), self.time_first[heads].flatten()
        uses_kernel = self._kernel_takes(inputs[0], state)
        function = self.function if uses_kernel else modeling.rwkv_linear_attention_cpu

        def step(pieces: list[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
            k, v = pieces
            entering = None if state is None else state.flatten(1, 2).unbind(2)
            out, leaving = function(*parameters, k.flatten(2), v.flatten(2), state=entering, return_state=True)
            return out.view_as(v), torch.stack(leaving, dim=2).unflatten(1, v.shape[2:])

        return step(inputs, state) if uses_kernel else in_pieces(step, inputs, state, _PIECE)

    def _kernel_takes(self, k: Tensor, state: Tensor | None) -> bool:
        if not self.kernel_length:
            return False
        _, length, _, size = k.shape
        if length > self.kernel_length or size != _KERNEL_CHANNELS:
            _warn_of_slow_scan(self.kernel_length)
            return False
        return state is None or not torch.is_grad_enabled()

    def summarize(self, inputs: list[Tensor]) -> Tensor:
        """`[batch, heads, size, 4]`: the state left from zero, and the logarithm of an entering one's decay."""
        k, v = (tensor.float() for tensor in inputs)
        length = k.shape[1]
        rate = self.time_decay.exp().float()
        log_weights = k - rate * torch.arange(length - 1, -1, -1, device=k.device)[:, None, None]
        log_scale = log_weights.amax(1)
        weights = torch.exp(log_weights - log_scale[:, None])
        log_decay = (-length * rate).expand_as(log_scale)
        return torch.stack([(weights * v).sum(1), weights.sum(1), log_scale, log_decay], dim=3)


def _advance(summary: Tensor, state: Tensor | None) -> Tensor:
    return summary[..., :-1] if state is None else scaled.advance(summary, state)


@cache
def _warn_of_slow_scan(kernel_length: int) -> None:
    log.warning(
        "RWKV's CUDA kernel takes at most %d tokens (`context_length` in the config), and channels in multiples of %d. "
        "transformers' slow PyTorch loop takes its place.",
        kernel_length,
        _KERNEL_CHANNELS,
    )
