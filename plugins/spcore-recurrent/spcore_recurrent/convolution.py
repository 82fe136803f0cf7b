"""The short causal convolution, which each kind of recognised mixer has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

import spcore
from spcore_recurrent.calls import MixerCall


def convolve(
    call: MixerCall,
    original: Callable[..., Tensor],
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **unused: Any,
) -> Tensor:
    """For `causal_conv1d_fn`: `[1, channels, n]` in and out. The halos keep documents apart, in place of `seq_idx`."""
    if call.shard is None:
        return hidden_states

    def stock(sequence: Tensor) -> Tensor:
        return original(sequence, weight, bias, activation=activation, dilation=dilation)

    halo = (weight.shape[-1] - 1) * dilation
    return spcore.causal_convolution(call.shard, stock, hidden_states[0].T, halo=halo).T[None]
