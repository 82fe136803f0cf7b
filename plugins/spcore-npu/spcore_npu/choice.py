"""Which ops serve a config: those whose limits it fits, and that pass a trial on the device."""

from __future__ import annotations

import logging
import os
from functools import cache

import torch

import spcore
from spcore import AttentionConfig, Kernel, SpcoreError, Tile
from spcore_npu.fusion import FusionKernel
from spcore_npu.unpad import UnpadKernel

log = logging.getLogger("spcore.npu")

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
    # Only what picks an op's code is kept, so that layers and models share a trial.
    heads = 2 if config.heads == config.kv_heads else 4
    small = AttentionConfig(heads, config.head_size, kv_heads=2, value_size=config.value_size, dtype=config.dtype)
    if not _passes(FusionKernel, small, device):
        return None
    fits_unpad = config.masking == "none" and config.dtype != torch.float32 and config.head_size == config.value_size
    return UnpadKernel() if _wants_unpad() and fits_unpad and _passes(UnpadKernel, small, device) else FusionKernel()


def _wants_unpad() -> bool:
    value = os.environ.get(UNPAD_SWITCH) or "0"
    if value not in ("0", "1"):
        raise SpcoreError(f"{UNPAD_SWITCH} is {value!r}. Set it to 1 or 0.")
    return value == "1"


@cache
def _passes(kind: type, config: AttentionConfig, device: torch.device) -> bool:
    """The ops' conventions vary with the chip and CANN, so each proves itself on a small input first."""
    try:
        for tiles in _TRIALS[kind]:
            spcore.testing.check_kernel(kind(), config, device=device, tiles=tiles)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.warning("%s failed its trial on %s, so a slower kernel takes its place: %s", kind.__name__, device, error)
        return False
    return True
