"""LFM3-VL's vision tower, some of whose layers convolve each frame's grid of patches in place of attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spcore import Layout, Patch, Runs, Tower, current_shard

_MIXER = "transformers.models.lfm3_vl.modeling_lfm3_vl.Lfm3VlVisionShortConv"


@dataclass(frozen=True)
class _Bands:
    """The parts of the frames that the ranks convolve: the lines that hold their patches, and those in reach.

    Attributes:
        wanted: For each rank, the patches of its bands.
        grids: This rank's bands, each as a frame of its own: `[1, height, width]`.
        places: Where this rank's own patches are in them.
    """

    wanted: list[Runs]
    grids: list[list[int]]
    places: np.ndarray


def convolution_patches(tower: Tower) -> list[Patch]:
    """Empty unless the tower has such layers."""
    classes = {type(module) for module in tower.module.modules()}
    names = {f"{base.__module__}.{base.__name__}" for cls in classes for base in cls.__mro__}
    return [Patch(f"{_MIXER}.forward", _convolve_bands)] if _MIXER in names else []


@torch.compiler.disable
def _convolve_bands(
    original: Callable[..., Tensor], module: Any, hidden_states: Tensor, grid_thw: list[list[int]], **kwargs: Any
) -> Tensor:
    """The module pads a band with zeros where the frame goes on. That spoils only the lines that are not kept."""
    shard = current_shard()
    merge = module.spatial_merge_size
    reach = math.ceil(_kernel_height(module) // 2 / merge)
    key = (_Bands, reach)
    if key not in shard.forward.memo:
        shard.forward.memo[key] = _find_bands(shard.layout, grid_thw, merge, reach)
    bands: _Bands = shard.forward.memo[key]
    convolved = original(module, shard.layout.fetch(hidden_states, bands.wanted), bands.grids, **kwargs)
    return convolved[torch.from_numpy(bands.places).to(convolved.device, non_blocking=True)]


def _kernel_height(module: nn.Module) -> int:
    """An adapter may have wrapped the convolution."""
    return max(inner.kernel_size[0] for inner in module.modules() if isinstance(inner, nn.Conv2d))


def _find_bands(layout: Layout, grids: Sequence[Sequence[int]], merge: int, reach: int) -> _Bands:
    """Patches come in lines of `merge` rows. The kernel sees `reach` such lines above and below its own."""
    frames = np.array([(height, width) for count, height, width in grids for _ in range(count)])
    heights, widths = frames.T
    frame_of_line = np.repeat(np.arange(len(frames)), heights // merge)
    line_edges = np.r_[0, (widths[frame_of_line] * merge).cumsum()]

    bands_by_rank = []
    for own in layout.runs:
        is_needed = np.zeros(len(frame_of_line), dtype=bool)
        for start, stop in own or ((0, 1),):  # a rank without patches holds a copy of the first
            first, last = np.searchsorted(line_edges, [start, stop - 1], side="right") - 1
            near = np.arange(max(first - reach, 0), min(last + reach + 1, len(is_needed)))
            in_same_frames = (frame_of_line[near] >= frame_of_line[first]) & (
                frame_of_line[near] <= frame_of_line[last]
            )
            is_needed[near[in_same_frames]] = True
        lines = np.flatnonzero(is_needed)
        starts_band = (np.diff(lines) > 1) | (np.diff(frame_of_line[lines]) > 0)
        bands_by_rank.append(np.split(lines, np.flatnonzero(starts_band) + 1))

    wanted = [
        tuple((int(line_edges[band[0]]), int(line_edges[band[-1] + 1])) for band in bands) for bands in bands_by_rank
    ]
    own_grids = [[1, len(band) * merge, int(widths[frame_of_line[band[0]]])] for band in bands_by_rank[layout.rank]]
    fetched = np.concatenate([np.arange(start, stop) for start, stop in wanted[layout.rank]])
    places = np.searchsorted(fetched, layout.tokens(torch.device("cpu")).numpy())
    return _Bands(wanted, own_grids, places)
