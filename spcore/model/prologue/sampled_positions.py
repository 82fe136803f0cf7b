"""Runs a module that resamples a table of positions to each image's size on the shard of the patches."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from spcore.kit.selected import as_sharded, is_split
from spcore.model.prologue.rules import is_called_by_library
from spcore.model.split.call import Call


def add_positions(call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What the module's proxy does. `compat.tables.samples_positions` describes its arguments."""
    if kwargs or len(args) != 5 or call.has_prologue_hooks or not is_called_by_library():
        return module(*args, **kwargs)
    patches, lengths, grids, heights, widths = args
    if not is_split(patches) or not isinstance(lengths, Tensor) or patches.token_shape != heights.shape:
        return module(*args)
    if len(lengths) > len(grids) or int(lengths.sum()) != len(patches):  # it has to fail on every rank
        return module(*args)

    sharded = as_sharded(patches)
    tokens = sharded.token_layout.tokens(heights.device)
    stops = torch.searchsorted(tokens, lengths.cumsum(0).to(tokens.device))
    local_lengths = stops.diff(prepend=stops.new_zeros(1)).to(lengths.device)  # how many of each image are here
    with call.running_on_shard():
        local = module(sharded.local, local_lengths, grids, heights[tokens], widths[tokens])
    return sharded.with_local(local)
