"""The masks of these models' vision towers, in which each image attends to itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import spcore_qwen2vl
from torch import Tensor

from spcore import Forward, Mask, Shard, UnsupportedModelError, Wrap


class GridWrap(Wrap):
    """For blocks that take the edges of the images, as Qwen's do. These may have no rotary positions."""

    def __init__(self) -> None:
        self._qwen = spcore_qwen2vl.vision_wrap()

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        return self._qwen.mask(forward, arguments)

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        local = self._qwen.split(shard, {"position_embeddings": (), **arguments})
        return {name: local[name] for name in arguments}


@dataclass(frozen=True)
class _Images:
    """Takes the place of Pixtral's patches x patches mask."""

    mask: Mask


def describe_images(original: Callable[..., Any], patch_embeds_list: Sequence[int], tensor: Tensor) -> _Images:
    """In place of Pixtral's `generate_block_attention_mask`, which is given the number of patches in each image."""
    return _Images(Mask.sequences(patch_embeds_list, causal=False))


class PixtralWrap(Wrap):
    """Takes the mask from `describe_images`."""

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask:
        images = arguments["attention_mask"]
        if not isinstance(images, _Images):
            raise UnsupportedModelError(
                f"{type(forward.tower.module).__name__} did not get its mask from `generate_block_attention_mask`, so "
                "spcore cannot tell its images apart. Undo the change that replaced it."
            )
        return images.mask

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        # The tables are `[patches, size]`, though the hidden states have a batch dimension.
        rotary = tuple(shard.split(table[None])[0] for table in arguments["position_embeddings"])
        return {"attention_mask": None, "position_embeddings": rotary}
