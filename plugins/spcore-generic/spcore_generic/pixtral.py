"""Pixtral's vision tower, which many models borrow. It would build a patches x patches mask to keep images apart."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from spcore import Family, Forward, Mask, Patch, Shard, Tower, UnsupportedModelError, Wrap

PIXTRAL = Family(
    {"PixtralVisionModel": Tower(layers="transformer.layers", kind="vision", tokenwise=("ln_pre",), priority=-1)}
)


@dataclass(frozen=True)
class _Images:
    """Takes the place of that mask."""

    mask: Mask


def _describe_images(original: Callable[..., Any], patch_embeds_list: Sequence[int], tensor: Tensor) -> _Images:
    """It is given the number of patches in each image."""
    return _Images(Mask.sequences(patch_embeds_list, causal=False))


BLOCK_MASK = Patch(
    "transformers.models.pixtral.modeling_pixtral.generate_block_attention_mask", _describe_images, shares_prefixes=True
)


class PixtralWrap(Wrap):
    """Takes the mask from `_describe_images`."""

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
