"""The layers' arguments. In place of a mask, the model gives them a running count of the real tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from spcore_recurrent.wrap import RecurrentWrap
from torch import Tensor

from spcore import Forward, Mask, Shard, SpcoreError


class DecoderWrap(RecurrentWrap):
    """Turns the counts into a mask in which a real token sees its document up to itself, and padding sees nothing.

    Padding between real tokens stays inside their ranges. No group has it, so it is never picked.
    """

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask:
        super().mask(forward, arguments)  # for its checks
        if DecoderWrap not in forward.memo:
            causal = forward.default_mask(causal=True)
            is_real = _real_tokens(forward, arguments["attention_mask"])
            forward.memo[DecoderWrap] = Mask(causal.lo, np.where(is_real, causal.hi, causal.lo))
        return forward.memo[DecoderWrap]

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        return super().split(shard, {**arguments, "attention_mask": None})  # the counts describe the whole batch


def checked_counts(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Around `create_compression_mask`, which would fail on a dense mask with an IndexError."""
    given = kwargs.get("attention_mask")
    if isinstance(given, Tensor) and given.ndim != 2:
        raise SpcoreError(
            f"The attention mask has shape {list(given.shape)}, but Qwen4's sparse attention takes only a 2-D mask. "
            "Pass [batch, length], and mark packed documents with position_ids."
        )
    return original(*args, **kwargs)


def _real_tokens(forward: Forward, counts: object) -> np.ndarray:
    """A bool for each token, from `counts [batch, length + 1]`, which rise by one at each real token."""
    batch_size, length = forward.shape
    if isinstance(counts, Tensor) and counts.ndim == 1:  # made from `cu_seq_lens_q`, which the core has read too
        return np.ones(batch_size * length, dtype=bool)
    if isinstance(counts, Tensor) and counts.ndim == 2:
        steps = counts[:, -length - 1 :].diff(dim=1).cpu().numpy()  # the one wait of a pass, before its first layer
        if steps.shape == (batch_size, length) and ((steps == 0) | (steps == 1)).all():
            return steps.ravel() == 1
    raise SpcoreError(
        f"Sparse attention needs an attention mask of zeros and ones, of shape [{batch_size}, {length}]. "
        "Mark packed documents with position_ids or cu_seq_lens_q."
    )
