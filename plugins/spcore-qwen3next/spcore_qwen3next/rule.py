"""The gated delta rule, in the two forms that `spcore.recurrent_scan` calls."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# transformers' own rule takes time quadratic in the length to differentiate, so it gets chunks of so many tokens.
_CHUNK_ON_CPU = 512
_CHUNK_ON_DEVICE = 4096


@dataclass(frozen=True)
class DeltaRule:
    """transformers' function for the rule, on this rank's heads.

    The inputs are `q, k [batch, length, Hk, Dk]`, `v [batch, length, H, Dv]` and `g, beta [batch, length, H]`. The
    output is `[batch, length, H, Dv]`, and the state `[batch, H, Dk, Dv]`.

    Attributes:
        function: `function(q, k, v, g=, beta=, initial_state=, output_final_state=) -> (out, state)`.
    """

    function: Callable[..., tuple[Tensor, Tensor]]

    def scan(self, inputs: list[Tensor], heads: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """One document in each batch row."""
        chunk = _chunk_length(inputs[0])
        if inputs[0].shape[1] <= chunk:
            return self._run(inputs, state)
        outs = []
        for parts in zip(*(tensor.split(chunk, dim=1) for tensor in inputs), strict=True):
            out, state = self._run(list(parts), state)
            outs.append(out)
        assert state is not None
        return torch.cat(outs, dim=1), state

    def scan_packed(self, inputs: list[Tensor], heads: slice, offsets: Tensor, offsets_cpu: Tensor) -> Tensor | None:
        """Packed documents in one call of flash-linear-attention. None unless the function kept them apart.

        transformers chooses between fla, a hub kernel and its own rule inside the call, and its own rule knows no
        offsets: 5.27 raises, and 5.17 drops them silently. Only a rule that read them returns a final state for each
        document.
        """
        if not _has_fused_rule():
            return None
        try:
            out, states = self._run(inputs, None, cu_seqlens=offsets, cu_seqlens_cpu=offsets_cpu)
        except (TypeError, ValueError):  # an error that is not about the offsets comes again without them
            return None
        return out if len(states) == len(offsets_cpu) - 1 else None

    def _run(self, inputs: list[Tensor], state: Tensor | None, **offsets: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta = inputs
        group_size = v.shape[2] // k.shape[2]
        if group_size > 1:
            q = q.repeat_interleave(group_size, dim=2)
            k = k.repeat_interleave(group_size, dim=2)
        out, state = self.function(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, **offsets)
        return out.to(v.dtype), state


def _chunk_length(q: Tensor) -> int:
    if q.is_cpu:
        return _CHUNK_ON_CPU
    return q.shape[1] if _has_fused_rule() else _CHUNK_ON_DEVICE


def _has_fused_rule() -> bool:
    """Whether transformers has imported flash-linear-attention's rule. One that is installed may fail to load."""
    return "fla.ops.gated_delta_rule" in sys.modules
