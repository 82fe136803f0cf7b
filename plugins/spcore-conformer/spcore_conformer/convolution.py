"""A conformer's convolution module on a shard.

These modules differ in their names, their order and where they pad. But all mix tokens only in `conv1d` and
`batch_norm`. So the stock `forward` runs, with any adapter in it, and those two functions are replaced meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spcore import Layout, Shard, UnsupportedModelError, centred_convolution, current_shard
from spcore_conformer.masks import is_visible


@torch.compiler.disable
def forward(original: Callable[..., Tensor], module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    with _AcrossRanks(current_shard()):
        return original(module, *args, **kwargs)


@torch.compiler.disable
def forward_with_4d_mask(
    original: Callable[..., Tensor], module: nn.Module, hidden_states: Tensor, attention_mask: Tensor | None = None
) -> Tensor:
    """The module zeroes the tokens that no query sees. It would get the placeholder, which hides none."""
    if attention_mask is not None:
        shard = current_shard()
        tokens = shard.layout.tokens(hidden_states.device)
        attention_mask = is_visible(shard, tokens, tokens)[None, None, None]
    return forward(original, module, hidden_states, attention_mask)


def stand_in(original: Callable[..., Tensor], module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """For the guard, which then proves that nothing else in the module mixes tokens."""
    with _AcrossRanks(None):
        return original(module, *args, **kwargs)


class _AcrossRanks(TorchFunctionMode):
    """Inside, `conv1d` and `batch_norm` see all ranks' tokens. Without a shard, they see each token alone."""

    def __init__(self, shard: Shard | None) -> None:
        super().__init__()
        self._shard = shard
        self._padded = (0, 0)  # the zeros that the module itself has put before and after its tokens

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replacements: dict[Any, Any] = {F.pad: self._pad, F.conv1d: self._conv1d, F.batch_norm: self._batch_norm}
        return replacements.get(function, function)(*args, **(kwargs or {}))

    def _pad(self, input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
        if len(pad) != 2 or mode != "constant" or value:
            raise UnsupportedModelError("A conformer's convolution can be split only if it pads time with zeros.")
        self._padded = (pad[0], pad[1])
        return F.pad(input, pad)

    def _conv1d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sequence[int] | int = 1,
        padding: Sequence[int] | int | str = 0,
        dilation: Sequence[int] | int = 1,
        groups: int = 1,
    ) -> Tensor:
        reach = (weight.shape[2] - 1) * _only(dilation)
        if _only(stride) != 1:
            raise UnsupportedModelError("A conformer's convolution can be split only if its stride is 1.")
        convolve = partial(F.conv1d, bias=bias, dilation=dilation, groups=groups)
        if reach == 0:
            return convolve(input, weight, padding=padding)

        left, right = self._padded
        tokens = input[:, :, left : input.shape[2] - right]
        own_left, own_right = _sides(padding, reach)
        before = left + own_left
        # Some causal ones pad both sides, and the module then cuts off the results after the last token.
        surplus = before + right + own_right - reach
        if before > reach or surplus < 0:
            raise UnsupportedModelError("A conformer's convolution can be split only if it keeps each token's place.")
        if self._shard is None:
            out = convolve(tokens, weight[:, :, :1])
        else:
            unpadded = partial(convolve, weight=weight)
            out = centred_convolution(self._shard, unpadded, tokens[0].T, before=before, after=reach - before).T[None]
        return F.pad(out, (0, surplus)) if surplus else out

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if self._shard is None:
            return input
        layout = self._shard.layout
        # With a single token in all, torch's own function raises.
        if not training or layout.size == 1 or layout.total == 1:
            return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)

        values = input[0].T.to(torch.promote_types(input.dtype, torch.float32))
        mean = _mean_over_tokens(layout, values)
        centred = values - mean
        # Rounding leaves a small mean. Taking that out too makes the tokens' gradients sum to zero, as they should.
        left_over, mean_square = _mean_over_tokens(layout, torch.cat([centred, centred.square()], dim=1)).chunk(2)
        variance = (mean_square - left_over.square()).clamp(min=0)
        if running_mean is not None and running_var is not None:
            unbiased = variance * layout.total / (layout.total - 1)
            running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.lerp_(unbiased.detach().to(running_var.dtype), momentum)
        scale = (variance + eps).rsqrt()
        if weight is not None:
            scale = scale * weight
        shift = -left_over * scale if bias is None else bias - left_over * scale
        return torch.addcmul(shift, centred, scale).to(input.dtype).T[None]


def _mean_over_tokens(layout: Layout, values: Tensor) -> Tensor:
    """`[n, channels] -> [channels]`, over all ranks, and without the dummy of a rank that has no tokens."""
    return layout.sum(values[: layout.counts[layout.rank]].sum(0)) / layout.total


def _only(setting: Sequence[int] | int) -> int:
    return setting if isinstance(setting, int) else setting[0]


def _sides(padding: Sequence[int] | int | str, reach: int) -> tuple[int, int]:
    """How many zeros `conv1d` would put before and after its input."""
    if isinstance(padding, str):
        return (reach // 2, reach - reach // 2) if padding == "same" else (0, 0)
    return _only(padding), _only(padding)
