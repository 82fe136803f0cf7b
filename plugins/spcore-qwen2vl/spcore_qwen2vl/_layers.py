"""A check that the grids describe the patches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

import spcore


def encode_checked(
    original: Callable[..., Any], tower: PreTrainedModel, hidden_states: Tensor, grid_thw: Tensor | None, **kwargs: Any
) -> Any:
    """Around the vision tower's `forward`: refuses grids that do not describe the patches. The layout needs them."""
    grids = [] if grid_thw is None else grid_thw.tolist()
    embed = tower.patch_embed
    values_per_patch = embed.in_channels * embed.temporal_patch_size * embed.patch_size**2
    patches = hidden_states.numel() // values_per_patch
    described = sum(frames * height * width for frames, height, width in grids)
    if described != patches:
        raise spcore.SpcoreError(
            f"The pixel values hold {patches} patches, but their grids describe {described}. "
            "Pass the pixel values and `image_grid_thw` or `video_grid_thw` from one call of the processor."
        )
    merge = tower.spatial_merge_size
    for _, height, width in grids:
        if height % merge or width % merge:
            raise spcore.SpcoreError(
                f"A grid of {height} x {width} patches cannot be merged {merge} x {merge}. "
                "Resize the image with the model's own processor."
            )
    # The stock embedding takes any shape, but it is sharded along its first dimension.
    if hidden_states.shape != (patches, values_per_patch):
        hidden_states = hidden_states.reshape(patches, values_per_patch)
    return original(tower, hidden_states, grid_thw, **kwargs)
