"""Which ops serve a config: those whose limits it fits, and that pass a trial on the device."""

from __future__ import annotations

import os

import torch

from spcore import AttentionConfig, Kernel, SpcoreError, Tile
from spcore.testing import passes_trial
from spcore_npu.fusion import FusionKernel
from spcore_npu.unpad import UnpadKernel

UNPAD_SWITCH = "SPCORE_NPU_UNPAD"
_MAX_HEADS, _MAX_HEAD_SIZE = 256, 768
_TRIALS: dict[type, list[tuple[Tile, ...]]] = {
    # Each mask mode, dense and ragged, with lengths that show the diagonal's alignment and the statistics' layout.
    FusionKernel: [
        (
            Tile(0, 70, 0, 70, None, 0),
            Tile(70, 103, 20, 120, None, 0),
            Tile(0, 45, 120, 150),
            Tile(50, 53, 150, 160),
            Tile(103, 150, 70, 130, 20, 0),
            Tile(150, 180, 130, 160, 20, 0),
            Tile(103, 150, 160, 172, 3, None),
        ),
        (Tile(0, 30, 0, 50, None, 0), Tile(30, 60, 50, 100, None, 0), Tile(0, 1, 100, 140)),
        (Tile(0, 30, 0, 50), Tile(30, 60, 50, 100)),
    ],
    UnpadKernel: [(Tile(0, 40, 0, 40), Tile(40, 56, 40, 56))],
}


def choose_kernel(config: AttentionConfig, device: torch.device) -> Kernel | None:
    too_large = config.heads > _MAX_HEADS or max(config.head_size, config.value_size) > _MAX_HEAD_SIZE
    if config.needs or config.dtype == torch.float64 or too_large:
        return None

    def passes(kind: type) -> bool:
        return passes_trial(kind, config, device, *_TRIALS[kind])

    if not passes(FusionKernel):
        return None
    fits_unpad = config.masking == "none" and config.dtype != torch.float32 and config.head_size == config.value_size
    return UnpadKernel() if _wants_unpad() and fits_unpad and passes(UnpadKernel) else FusionKernel()


def _wants_unpad() -> bool:
    value = os.environ.get(UNPAD_SWITCH) or "0"
    if value not in ("0", "1"):
        raise SpcoreError(f"{UNPAD_SWITCH} is {value!r}. Set it to 1 or 0.")
    return value == "1"
