"""Dense and sparse attention, and vision rotary, on Ascend NPUs. `torch_npu` is imported only for an NPU tensor."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

import spcore

if TYPE_CHECKING:
    import torch

    from spcore_npu.indexer import LightningIndexer

_DEVICE = "npu"
_FUSED_ROTARY = ("qwen2_vl", "qwen2_5_vl")


@spcore.hookimpl
def spcore_kernel(config: spcore.AttentionConfig, device: torch.device) -> spcore.Kernel | LightningIndexer | None:
    if device.type != _DEVICE:
        return None
    from spcore_npu.choice import choose_kernel

    return choose_kernel(config, device)


@spcore.hookimpl
def spcore_patch(tower: spcore.Tower) -> list[spcore.Patch] | None:
    if tower.kind != "vision" or tower.model_type.removesuffix("_vision") not in _FUSED_ROTARY:
        return None
    target = "transformers.models.{model_type}.modeling_{model_type}.apply_rotary_pos_emb_vision"
    return [spcore.Patch(target, "spcore_npu.rotary:vision_rotary", device=_DEVICE)]


def probe() -> str | None:
    """Why this backend is idle here, or None if it is usable."""
    if importlib.util.find_spec("torch_npu") is None:
        return "torch-npu is not installed; on an Ascend machine, install the release that matches its CANN"
    try:
        import torch_npu

        return None if torch_npu.npu.is_available() else "torch-npu sees no NPU"
    except Exception as error:
        return f"torch-npu does not load ({type(error).__name__}: {error}); check that CANN is set up"
