"""Mamba-2's scan: each head's state decays by one factor a token."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import spcore
from spcore_recurrent.calls import MixerCall, is_decoding_step, without_mixing
from spcore_recurrent.pieces import in_pieces, is_loaded

_FUSED = "mamba_ssm.ops.triton.ssd_combined"
_PIECE_ON_CPU = 512
# The result does not depend on the chunk size. A config's suits the fused kernel, but the PyTorch function builds
# several chunk x chunk tensors for each head, and keeps them for the backward pass.
_CHUNK_ON_CPU = 32
_PIECE_ON_DEVICE = 4096
_SUMMARY_WORK = 0.3  # one of the scan's four matrix products


def chunk_scan(
    call: MixerCall,
    original: Callable[..., Any],
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    z: Tensor | None = None,
    **unused: Any,
) -> Tensor:
    """For `mamba2_chunk_scan`: `[1, n, heads, ...]` in and out. The state stays in spcore's cache."""
    call.refuse_unless_none(initial_states=initial_states, z=z)
    if call.shard is None:
        return without_mixing(hidden_states, dt, B, C)
    space = _StateSpace(original, A, D, dt_bias, chunk_size, dt_softplus, dt_limit)
    inputs = [hidden_states[0], dt[0], B[0], C[0]]
    if is_decoding_step(call.shard):
        space = replace(space, function=call.modeling.mamba2_selective_state_update)
        return spcore.recurrent_scan(call.shard, space.decode, inputs)[None]
    handover = spcore.Handover(space.summarize, space.advance, work=_SUMMARY_WORK)
    return spcore.recurrent_scan(call.shard, space.scan, inputs, handover=handover)[None]


@dataclass(frozen=True)
class _StateSpace:
    """transformers' function, in the forms that `spcore.recurrent_scan` calls. `A`, `D` and `dt_bias` are `[H]`.

    The inputs are `x [batch, length, H, P]`, `dt [batch, length, H]` and `B, C [batch, length, groups, N]`. The output
    is like `x`, and the state `[batch, H, P, N]`.
    """

    function: Callable[..., Any]
    A: Tensor
    D: Tensor | None
    dt_bias: Tensor | None
    chunk_size: int
    dt_softplus: bool
    dt_limit: tuple[float, float]

    def scan(self, inputs: list[Tensor], heads: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """One document in each batch row."""

        def step(pieces: list[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
            return self._run(pieces, heads, initial_states=state, return_final_states=True)

        return in_pieces(step, inputs, state, _piece_length(inputs[0]))

    def decode(self, inputs: list[Tensor], heads: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """One token, with stock's function for it, which wants a value for each channel and ignores `dt_limit`."""
        assert state is not None
        x, dt, B, C = (tensor[:, 0] for tensor in inputs)
        head_size, state_size = state.shape[2:]

        def by_channel(by_head: Tensor | None) -> Tensor | None:
            return None if by_head is None else by_head[..., None].expand(*by_head.shape, head_size)

        A = self.A[heads, None, None].expand(-1, head_size, state_size)
        D, dt_bias = by_channel(_of(self.D, heads)), by_channel(_of(self.dt_bias, heads))
        state = state.clone()  # it is updated in place
        out = self.function(state, x, by_channel(dt), A, B, C, D, dt_bias=dt_bias, dt_softplus=self.dt_softplus)
        return out[:, None], state

    def summarize(self, inputs: list[Tensor]) -> Tensor:
        """`[batch, H, P, N + 1]`: the state left from zero, beside the factor by which an entering one decays."""
        x, dt, B, _ = inputs
        if self.dt_bias is not None:
            dt = dt + self.dt_bias.to(dt.dtype)
        if self.dt_softplus:
            dt = F.softplus(dt)
        dt = dt.clamp(*self.dt_limit).float()

        # Summed from the end, so that the tokens that still count keep their precision in a long segment.
        log_decay_from = (dt * self.A.float()).flip(1).cumsum(1).flip(1)
        log_decay_after = F.pad(log_decay_from[:, 1:], (0, 0, 0, 1))
        weighted = x.float() * (dt * log_decay_after.exp())[..., None]
        by_group = weighted.unflatten(2, (B.shape[2], -1))
        with torch.autocast(x.device.type, enabled=False):
            from_zero = torch.einsum("blghp,blgn->bghpn", by_group, B.float()).flatten(1, 2)
        decay = log_decay_from[:, 0, :, None, None].exp().expand(*from_zero.shape[:3], 1)
        return torch.cat([from_zero, decay], dim=3)

    @staticmethod
    def advance(summary: Tensor, state: Tensor | None) -> Tensor:
        from_zero, decay = summary.tensor_split([-1], dim=3)
        return from_zero if state is None else decay * state + from_zero

    def _run(self, inputs: list[Tensor], heads: slice, **options: Any) -> Any:
        x, dt, B, C = inputs
        return self.function(
            x,
            dt,
            self.A[heads],
            B,
            C,
            chunk_size=min(self.chunk_size, _CHUNK_ON_CPU) if x.is_cpu else self.chunk_size,
            D=_of(self.D, heads),
            dt_bias=_of(self.dt_bias, heads),
            dt_softplus=self.dt_softplus,
            dt_limit=self.dt_limit,
            **options,
        )


def _piece_length(x: Tensor) -> int:
    if x.is_cpu:
        return _PIECE_ON_CPU
    return x.shape[1] if is_loaded(_FUSED) else _PIECE_ON_DEVICE


def _of(by_head: Tensor | None, heads: slice) -> Tensor | None:
    return None if by_head is None else by_head[heads]
