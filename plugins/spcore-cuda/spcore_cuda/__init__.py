"""Attention on NVIDIA GPUs: torch's own fused kernels, and Triton ones for sparse attention."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

import spcore

if TYPE_CHECKING:
    import torch

    from spcore_cuda.indexer import TritonIndexer

_DEVICE = "cuda"


@spcore.hookimpl
def spcore_kernel(config: spcore.AttentionConfig, device: torch.device) -> spcore.Kernel | TritonIndexer | None:
    if device.type != _DEVICE or probe() is not None:
        return None
    if config.needs & {"sparse", "indexer"}:
        if importlib.util.find_spec("triton") is None:
            return None
        from spcore_cuda.sparse_choice import choose_sparse

        return choose_sparse(config, device)
    from spcore_cuda.choice import choose_kernel

    return choose_kernel(config, device)


def probe() -> str | None:
    """Why this backend is idle here, or None if it is usable."""
    import torch

    if torch.version.hip is not None:
        return "this is a ROCm build of torch, whose fused ops follow other conventions"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    return None if torch.cuda.is_available() else "torch sees no CUDA device"
