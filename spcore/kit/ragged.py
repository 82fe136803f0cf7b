"""Towers that run all images, frames or clips as one sequence, and tell each layer where the edges are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcore.attention.mask import Mask
from spcore.errors import SpcoreError
from spcore.kit.forward import Forward
from spcore.kit.shard import Shard
from spcore.kit.wrap import Wrap

_EDGES = "cu_seqlens"


class RaggedWrap(Wrap):
    """The `Wrap` for an encoder whose layers take `cu_seqlens`, and attend in both directions between those edges.

    The edges may differ between layers, as those of windows and of frames do. A layer that gets none, and any layer of
    a text tower, is treated as by `Wrap`.
    """

    ignored = frozenset({"max_seqlen", "max_window_seqlen"})

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        """Attention within each segment.

        Raises:
            SpcoreError: The edges do not cover the tokens.
        """
        if not _has_edges(forward, arguments):
            return None
        edges = arguments[_EDGES]
        key = (RaggedWrap, id(edges))
        if key not in forward.memo:
            numbers = np.array(edges.tolist(), dtype=np.int64)
            mask = _segments(forward, numbers)
            if not forward.masks:
                forward.masks.append(_segments(forward, _widest_edges(forward, numbers)))
            forward.memo[key] = edges, mask  # the tensor is kept too, so that no other can take its id
        _, mask = forward.memo[key]
        return mask

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        """Told of a single segment, a layer attends in one call, and the mask keeps the real segments apart."""
        if not _has_edges(shard.forward, arguments):
            return super().split(shard, arguments)
        shard.has_segments = True
        others = {name: value for name, value in arguments.items() if name != _EDGES}
        # On the CPU, since the layer turns the edges into a list.
        segment = torch.tensor([0, shard.layout.rows], dtype=torch.int32, device="cpu")
        return {**super().split(shard, others), _EDGES: segment}


def _has_edges(forward: Forward, arguments: Mapping[str, Any]) -> bool:
    return forward.tower.kind != "text" and isinstance(arguments.get(_EDGES), Tensor)


def _segments(forward: Forward, edges: np.ndarray) -> Mask:
    batch_size, length = forward.shape
    lengths = np.diff(edges)
    if lengths.sum() != length or (lengths < 0).any():
        raise SpcoreError(
            f"The edges of the frames or windows must rise from 0 to the number of patches ({length}), but they "
            f"cover {lengths.sum()}. Pass the grids, and any precomputed cu_seqlens, that belong to these inputs."
        )
    return Mask.sequences(np.tile(lengths, batch_size), causal=False)


def _widest_edges(forward: Forward, first_edges: np.ndarray) -> np.ndarray:
    """The layout is fixed at the first layer. If that one has windows, it would miss the costlier frames."""
    grids = forward.arguments.get("grid_thw")
    if not isinstance(grids, Tensor) or grids.shape[1:] != (3,):
        return first_edges
    frames, height, width = np.array(grids.tolist()).T
    frame_edges: np.ndarray = np.r_[0, np.repeat(height * width, frames).cumsum()]
    has_windows = frame_edges[-1] == first_edges[-1] and np.isin(frame_edges, first_edges).all()
    return frame_edges if has_windows else first_edges
