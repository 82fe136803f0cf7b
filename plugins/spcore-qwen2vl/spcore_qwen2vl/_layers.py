"""What runs around the layers: the vision blocks' arguments, and the features added between decoder layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import spcore
from spcore import Forward, Mask, Shard


class VisionWrap(spcore.Wrap):
    """The blocks take no mask, but `cu_seqlens`: the edges of the frames, or of the windows inside them."""

    ignored = frozenset({"max_window_seqlen"})

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask:
        if not forward.masks:
            # The layout is fixed at the first block. If that one has windows, it would not see the dearer frames.
            forward.masks.append(_frames(forward))
        edges = arguments["cu_seqlens"]
        if id(edges) not in forward.memo:
            # The tensor is kept too, so that no other can take its id.
            forward.memo[id(edges)] = edges, _segments(forward, edges)
        return forward.memo[id(edges)][1]

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        # Told of a single segment, a block attends in one call, and the mask keeps the real segments apart.
        # The edges stay on the host, where the block wants them.
        segment = torch.tensor([0, shard.layout.rows], dtype=torch.int32, device="cpu")
        rotary = tuple(shard.split_if_tokens(table) for table in arguments["position_embeddings"])
        return {**arguments, "cu_seqlens": segment, "position_embeddings": rotary}


def _frames(forward: Forward) -> Mask:
    if (edges := forward.arguments.get("cu_seqlens")) is not None:
        return _segments(forward, edges)
    frames, height, width = np.array(forward.arguments["grid_thw"].tolist()).T
    return _segments(forward, np.r_[0, np.repeat(height * width, frames).cumsum()])


def _segments(forward: Forward, edges: Tensor | np.ndarray) -> Mask:
    lengths, patches = np.diff(edges.tolist()), forward.shape[1]
    if lengths.sum() != patches or (lengths < 0).any():
        raise spcore.SpcoreError(
            f"The edges of the frames or windows must rise from 0 to the number of patches ({patches}), but they "
            f"cover {lengths.sum()}. Pass the grids, and any precomputed cu_seqlens, that belong to these pixel values."
        )
    return Mask.sequences(lengths, causal=False)


def encode_checked(
    original: Callable[..., Any], tower: Any, hidden_states: Tensor, grid_thw: Tensor | None, **kwargs: Any
) -> Any:
    """Refuse grids that do not describe the patches. The layout, and the cuts between merge groups, rely on them."""
    grids = [] if grid_thw is None else grid_thw.tolist()
    embed, merge = tower.patch_embed, tower.spatial_merge_size
    values = embed.in_channels * embed.temporal_patch_size * embed.patch_size**2
    patches = hidden_states.numel() // values
    described = sum(frames * height * width for frames, height, width in grids)
    if described != patches:
        raise spcore.SpcoreError(
            f"The pixel values hold {patches} patches, but their grids describe {described}. "
            "Pass the pixel values and `image_grid_thw` or `video_grid_thw` from one call of the processor."
        )
    for _, height, width in grids:
        if height % merge or width % merge:
            raise spcore.SpcoreError(
                f"A grid of {height} x {width} patches cannot be merged {merge} x {merge}. "
                "Resize the image with the model's own processor."
            )
    # The stock embedding takes any shape, but it is shared out by rows.
    return original(tower, hidden_states.reshape(patches, values), grid_thw, **kwargs)


def add_deepstack(
    original: Callable[..., Tensor],
    decoder: nn.Module,
    hidden_states: Tensor,
    visual_pos_masks: Tensor,
    visual_embeds: Tensor,
) -> Tensor:
    """Add `visual_embeds [visual tokens, D]` where `visual_pos_masks [B, S]` is true, to this rank's tokens only."""
    shard = spcore.current_shard()
    visual = visual_pos_masks.to(visual_embeds.device)
    feature_numbers = visual.flatten().cumsum(0).view_as(visual) - 1
    mine = shard.split(visual)
    # A rank with no visual token selects no rows, and so still joins the vision tower's backward pass.
    features = visual_embeds[shard.split(feature_numbers)[mine]]
    return shard.gather(original(decoder, shard.split(hidden_states), mine, features))
