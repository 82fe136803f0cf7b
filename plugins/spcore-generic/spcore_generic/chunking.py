"""`chunk_size_feed_forward`, with which stock raises on a rank whose tokens are no multiple of the size."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
from torch import Tensor

from spcore import Patch, Tower

_FUNCTION = "apply_chunking_to_forward"


def chunking_patches(tower: Tower) -> list[Patch]:
    """Empty unless the tower's layers run their MLPs in chunks."""
    modules = tower.module.get_submodule(tower.layers).modules()
    homes = {type(module).__module__ for module in modules if getattr(module, "chunk_size_feed_forward", 0)}
    return [
        Patch(f"{home}.{_FUNCTION}", _in_uneven_chunks, shares_prefixes=True)
        for home in sorted(homes)
        if hasattr(sys.modules[home], _FUNCTION)
    ]


def _in_uneven_chunks(
    original: Callable[..., Tensor], forward_fn: Callable[..., Tensor], chunk_size: int, chunk_dim: int, *inputs: Tensor
) -> Tensor:
    if chunk_size <= 0:
        return original(forward_fn, chunk_size, chunk_dim, *inputs)
    chunks = zip(*(tensor.split(chunk_size, chunk_dim) for tensor in inputs), strict=True)
    return torch.cat([forward_fn(*chunk) for chunk in chunks], chunk_dim)
