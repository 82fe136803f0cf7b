"""torch's own fused attention kernels on NVIDIA GPUs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import spcore

if TYPE_CHECKING:
    import torch

_DEVICE = "cuda"


@spcore.hookimpl
def spcore_kernel(config: spcore.AttentionConfig, device: torch.device) -> spcore.Kernel | None:
    if device.type != _DEVICE or probe() is not None:
        return None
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
