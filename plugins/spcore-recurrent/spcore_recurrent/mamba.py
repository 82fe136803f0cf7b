"""Mamba-1's selective scan. Its channels are independent, so they are the heads that the ranks share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import spcore
from spcore_recurrent.calls import MixerCall, without_mixing
from spcore_recurrent.pieces import in_pieces, is_loaded

_FUSED = "mamba_ssm.ops.selective_scan_interface"
_PIECE = 64


def selective_scan(
    call: MixerCall,
    original: Callable[..., Any],
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **unused: Any,
) -> Tensor:
    """For `mamba_selective_scan`: `[1, channels or N, n]` in and out. The state stays in spcore's cache."""
    x, dt, B, C = (tensor.mT for tensor in (hidden_states, dt, B, C))
    if call.shard is None:
        out = without_mixing(x, dt, B, C).mT
    else:
        function = partial(original, use_mambapy=use_mambapy, use_associative_scan=use_associative_scan)
        scan = _SelectiveScan(function, A, delta_bias, delta_softplus).scan
        out = spcore.recurrent_scan(call.shard, scan, [x[0], dt[0], B[0, :, None], C[0, :, None]]).T[None]

    # These two are token-wise, so the gate need not travel.
    if D is not None:
        out = out + hidden_states * D[:, None]
    if z is not None:
        out = out * F.silu(z)
    return out.to(hidden_states.dtype)


@dataclass(frozen=True)
class _SelectiveScan:
    """transformers' function, which always starts from zero. The scan is linear, so a state's effect is added to it.

    The inputs are `x, dt [batch, length, channels]` and `B, C [batch, length, 1, N]`. The output is like `x`, and the
    state `[batch, channels, N]`.
    """

    function: Callable[..., Any]
    A: Tensor
    delta_bias: Tensor | None
    delta_softplus: bool

    def scan(self, inputs: list[Tensor], channels: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
        x = inputs[0]
        if state is None and not x.is_cpu and is_loaded(_FUSED):
            return self._from_zero(inputs, channels)
        return in_pieces(partial(self._from_state, channels), inputs, state, _PIECE)

    def _from_zero(self, inputs: list[Tensor], channels: slice) -> tuple[Tensor, Tensor]:
        x, dt, B, C = inputs
        out, state = self.function(
            x.mT,
            dt.mT,
            self.A[channels],
            B[:, :, 0].mT,
            C[:, :, 0].mT,
            delta_bias=None if self.delta_bias is None else self.delta_bias[channels],
            delta_softplus=self.delta_softplus,
            return_last_state=True,
        )
        return out.mT, state

    def _from_state(self, channels: slice, inputs: list[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The final state is computed here, since the fused kernel's takes no gradient."""
        out, _ = self._from_zero(inputs, channels)
        x, dt, B, C = inputs
        if self.delta_bias is not None:
            dt = dt + self.delta_bias[channels].to(dt.dtype)
        dt = (F.softplus(dt) if self.delta_softplus else dt).float()
        A = self.A[channels].float()

        time_after = F.pad(dt[:, 1:].flip(1).cumsum(1).flip(1), (0, 0, 0, 1))
        final = (torch.exp(time_after[..., None] * A) * (dt * x)[..., None] * B).sum(1)
        if state is None:
            return out, final
        decayed = torch.exp(dt.cumsum(1)[..., None] * A) * state[:, None]  # [batch, length, channels, N]
        return out + (decayed * C).sum(3).to(out.dtype), final + decayed[:, -1]
