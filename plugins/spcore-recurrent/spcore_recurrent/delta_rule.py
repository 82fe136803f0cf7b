"""The gated delta rule, with a decay for each head, or as in KDA for each channel of the keys."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import spcore
from spcore_recurrent.calls import MixerCall, is_decoding_step, without_mixing
from spcore_recurrent.pieces import in_pieces, is_loaded

_SUMMARY_WORK = 1.5  # the rule once more, on values that are about twice as wide


@dataclass(frozen=True)
class _Variant:
    """What differs between the two rules.

    Attributes:
        decoding: The name of transformers' function for a decoding step.
        fused: The module of flash-linear-attention that has the kernel.
        piece_on_cpu: How many tokens the PyTorch rule gets at a time.
        piece_on_device: The same, on an accelerator.
    """

    decoding: str
    fused: str
    piece_on_cpu: int
    piece_on_device: int


_GATED = _Variant("torch_recurrent_gated_delta_rule", "fla.ops.gated_delta_rule", 512, 4096)
# KDA's PyTorch rule builds tensors 64 times the size of the keys.
_KIMI = _Variant("recurrent_kimi_delta_attention", "fla.ops.kda", 512, 1024)


def _delta_rule(
    variant: _Variant,
    call: MixerCall,
    original: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **unused: Any,
) -> tuple[Tensor, None]:
    """`[1, n, heads, ...]` in and out. The state stays in spcore's cache. `chunk_size` changes no result."""
    call.refuse_unless_none(initial_state=initial_state)
    if call.shard is None:
        return without_mixing(value, query, key, g, beta), None
    function = getattr(call.modeling, variant.decoding) if is_decoding_step(call.shard) else original
    rule = _Rule(variant, partial(function, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel))

    # transformers 5.17 has repeated the key heads already. One copy travels.
    copies = key.shape[2] // getattr(call.module, "num_k_heads", key.shape[2])
    inputs = [query[0, :, ::copies], key[0, :, ::copies], value[0], g[0], beta[0]]
    handover = spcore.Handover(rule.summarize, _advance, work=_SUMMARY_WORK)
    out = spcore.recurrent_scan(call.shard, rule.scan, inputs, scan_packed=rule.scan_packed, handover=handover)
    return out[None], None


gated_delta_rule = partial(_delta_rule, _GATED)
kimi_delta_rule = partial(_delta_rule, _KIMI)


@dataclass(frozen=True)
class _Rule:
    """transformers' function for the rule, in the forms that `spcore.recurrent_scan` calls.

    The inputs are `q, k [batch, length, Hk, Dk]`, `v [batch, length, H, Dv]`, `g [batch, length, H]` or
    `[batch, length, H, Dk]`, and `beta [batch, length, H]`. The output is like `v`, and the state `[batch, H, Dk, Dv]`.

    Attributes:
        function: `function(q, k, v, g=, beta=, initial_state=, output_final_state=) -> (out, state)`.
    """

    variant: _Variant
    function: Callable[..., tuple[Tensor, Tensor]]

    def scan(self, inputs: list[Tensor], heads: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """One document in each batch row."""
        return in_pieces(self._run, inputs, state, self._piece_length(inputs[0]))

    def scan_packed(self, inputs: list[Tensor], heads: slice, offsets: Tensor, offsets_cpu: Tensor) -> Tensor | None:
        """Packed documents in one call of flash-linear-attention. None unless the function kept them apart.

        transformers chooses between fla, a hub kernel and its own rule inside the call, and its own rule knows no
        offsets: 5.27 raises, and 5.17 drops them silently. Only a rule that read them returns a final state for each
        document.
        """
        if not is_loaded(self.variant.fused):
            return None
        try:
            out, states = self._run(inputs, None, cu_seqlens=offsets, cu_seqlens_cpu=offsets_cpu)
        except (TypeError, ValueError):  # an error that is not about the offsets comes again without them
            return None
        return out if len(states) == len(offsets_cpu) - 1 else None

    def summarize(self, inputs: list[Tensor]) -> Tensor:
        """`[batch, H, Dk, Dk + Dv]`: the matrix that multiplies the entering state, beside the state left from zero.

        The rule treats each column of the state alike. So further columns, which start as the identity and are
        given values of zero, end as that matrix.
        """
        q, k, v, g, beta = inputs
        key_size = k.shape[3]
        batch_size, _, heads, value_size = v.shape
        identity = torch.eye(key_size, key_size + value_size, dtype=torch.float32, device=v.device)
        initial = identity.repeat(batch_size, heads, 1, 1)
        _, state = self.scan([q, k, F.pad(v, (key_size, 0)), g, beta], slice(0, heads), initial)
        return state

    def _run(self, inputs: list[Tensor], state: Tensor | None, **offsets: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta = inputs
        group_size = v.shape[2] // k.shape[2]
        if group_size > 1:
            q = q.repeat_interleave(group_size, dim=2)
            k = k.repeat_interleave(group_size, dim=2)
        out, state = self.function(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, **offsets)
        return out.to(v.dtype), state

    def _piece_length(self, q: Tensor) -> int:
        if q.is_cpu:
            return self.variant.piece_on_cpu
        return q.shape[1] if is_loaded(self.variant.fused) else self.variant.piece_on_device


def _advance(summary: Tensor, state: Tensor | None) -> Tensor:
    matrix, from_zero = summary.float().tensor_split([summary.shape[2]], dim=3)
    if state is None:
        return from_zero
    with torch.autocast(summary.device.type, enabled=False):
        return matrix @ state.float() + from_zero
