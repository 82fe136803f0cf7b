"""A layer gets a dict of two masks: the window's, and a running count of the real tokens for the compressors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from spcore import Forward, Mask, Shard, SpcoreError, UnsupportedModelError, Wrap
from spcore_deepseek_v4.tokens import RealTokens


class CompressedWrap(Wrap):
    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask:
        """The window's mask, which all layers share."""
        if CompressedWrap not in forward.memo:
            given = forward.arguments.get("attention_mask")
            if len(forward.masks) != 1 or (given is not None and getattr(given, "ndim", None) != 2):
                raise SpcoreError(
                    "DeepSeek-V4 is split only with a 2-D attention mask, from which it builds its own. "
                    "Pass [batch, length], and mark packed documents with position_ids."
                )
            (forward.memo[CompressedWrap],) = forward.masks
            counts = arguments["attention_mask"].get("compression")
            if counts is not None:
                _refuse_inexact(forward)
                forward.memo[RealTokens] = RealTokens(forward, _is_real(forward, counts))
                # A query's entries grow with its position, and the layout should balance that work.
                forward.masks.append(forward.default_mask(causal=True))
        return forward.memo[CompressedWrap]

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        return super().split(shard, {**arguments, "attention_mask": None})


def _is_real(forward: Forward, counts: Tensor) -> np.ndarray:
    """A bool for each token, from `counts [batch, length + 1]`, which rise by one at each real token."""
    steps = np.diff(counts.cpu().numpy(), axis=1)  # the one wait of a pass, before its first layer runs
    if steps.shape != forward.shape or ((steps != 0) & (steps != 1)).any():
        raise SpcoreError(
            f"Compressed attention needs an attention mask of zeros and ones, of shape {list(forward.shape)}. "
            "Mark packed documents with position_ids."
        )
    return steps.astype(bool).ravel()


def _refuse_inexact(forward: Forward) -> None:
    model = forward.tower.module
    rope_type = model.config.rope_parameters["compress"]["rope_type"]
    if "dynamic" in rope_type or rope_type == "longrope":
        raise UnsupportedModelError(
            f"With rope_type={rope_type!r}, a compressor chooses its rotary frequencies by the largest position that "
            "it sees, which differs between shards. Use a fixed kind of rotary scaling, such as 'yarn'."
        )
