"""What runs around the vision blocks: their mask and arguments, and a check of the grids."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

import spcore
from spcore import Forward, Mask, Shard


class VisionWrap(spcore.Wrap):
    """The blocks take no mask, but `cu_seqlens`: the edges of the frames, or of the windows inside them."""

    ignored = frozenset({"max_window_seqlen"})

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask:
        if not forward.masks:
            # The layout is fixed at the first block. If that one has windows, it would miss the costlier frames.
            forward.masks.append(_frames(forward))
        edges = arguments["cu_seqlens"]
        if id(edges) not in forward.memo:
            # The tensor is kept too, so that no other can take its id.
            forward.memo[id(edges)] = edges, _segments(forward, edges)
        return forward.memo[id(edges)][1]

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        # Told of a single segment, a block attends in one call, and the mask keeps the real segments apart.
        # The edges stay on the CPU, where the block wants them.
        segment = torch.tensor([0, shard.layout.rows], dtype=torch.int32, device="cpu")
        rotary = tuple(shard.split_if_tokens(table) for table in arguments["position_embeddings"])
        return {**arguments, "cu_seqlens": segment, "position_embeddings": rotary}


def _frames(forward: Forward) -> Mask:
    """Attention within each frame of each image and video."""
    edges = forward.arguments.get("cu_seqlens")
    if edges is None:
        frames, height, width = np.array(forward.arguments["grid_thw"].tolist()).T
        frame_lengths = np.repeat(height * width, frames)
        edges = np.concatenate([[0], frame_lengths.cumsum()])
    return _segments(forward, edges)


def _segments(forward: Forward, edges: Tensor | np.ndarray) -> Mask:
    """Attention in both directions, between each edge and the next."""
    lengths = np.diff(edges.tolist())
    patches = forward.shape[1]
    if lengths.sum() != patches or (lengths < 0).any():
        raise spcore.SpcoreError(
            f"The edges of the frames or windows must rise from 0 to the number of patches ({patches}), but they "
            f"cover {lengths.sum()}. Pass the grids, and any precomputed cu_seqlens, that belong to these pixel values."
        )
    return Mask.sequences(lengths, causal=False)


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
