"""Layers that go by a token's index to rotate it. They are handed each token's own rotation, or its own index."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spcore import Patch, Shard, Wrap, current_shard


class PrefixWrap(Wrap):
    """DINOv3's rotary tables are `[patches, size]`, and its layers leave as many first tokens alone as they lack.

    Those are the class token and the registers. Here they get a rotation by zero, since a shard may have them anywhere.
    """

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        memo = shard.forward.memo
        cos, sin = arguments["position_embeddings"]
        key = (PrefixWrap, id(cos), id(sin))
        if key not in memo:
            _, length = shard.forward.shape
            prefix = (0, 0, length - len(cos), 0)
            tables = F.pad(cos, prefix, value=1.0), F.pad(sin, prefix, value=0.0)
            # The whole tables are kept too, so that no others can take their ids.
            memo[key] = (cos, sin), tuple(shard.split(table[None]) for table in tables)
        _, local_tables = memo[key]
        others = {name: value for name, value in arguments.items() if name != "position_embeddings"}
        return {**super().split(shard, others), "position_embeddings": local_tables}


def _own_indices(original: Callable[..., Any], module: nn.Module, x: Tensor, masks: Tensor | None = None) -> Any:
    """V-JEPA 2's attention counts its tokens, unless it is given their indices in their clips as `masks`."""
    if masks is None:
        shard = current_shard()
        _, length = shard.forward.shape
        masks = shard.layout.tokens(x.device)[None] % length
    return original(module, x, masks)


def _equal_indices(original: Callable[..., Any], module: nn.Module, x: Tensor, masks: Tensor | None = None) -> Any:
    """For the guard, which then proves all the rest of the layer."""
    return original(module, x, x.new_ones(x.shape[:2], dtype=torch.long) if masks is None else masks)


INDICES = Patch(
    "transformers.models.vjepa2.modeling_vjepa2.VJEPA2RopeAttention.get_position_ids",
    _own_indices,
    stand_in=_equal_indices,
)
