"""The layers' arguments. In place of a mask, the model gives them a running count of the real tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from spcore_glm_dsa.masks import mask_from_counts
from spcore_recurrent.wrap import RecurrentWrap

from spcore import Forward, Mask, Shard


class DecoderWrap(RecurrentWrap):
    """Every layer is given the counts. A recurrent one reads another argument for its padding."""

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask:
        super().mask(forward, arguments)  # for its checks
        return mask_from_counts(forward, arguments["attention_mask"])

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        return super().split(shard, {**arguments, "attention_mask": None})  # the counts describe the whole batch
