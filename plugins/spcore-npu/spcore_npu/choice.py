"""Which ops serve a config: those whose limits it fits, and that pass a trial on the device."""

from __future__ import annotations

import os
from dataclasses import replace

import torch

from spcore import AttentionConfig, Kernel, SpcoreError, Tile
from spcore.testing import passes_trial
from spcore_npu.fusion import FusionKernel, InPlaceKernel
from spcore_npu.indexer import LightningIndexer, fits_indexer
from spcore_npu.sparse import SparseForwardKernel, SparseKernel, fits_sparse
from spcore_npu.unpad import UnpadKernel

UNPAD_SWITCH = "SPCORE_NPU_UNPAD"
_MAX_HEADS = 256
_MAX_HEAD_SIZE = 768
_TRIAL_TOP_K = 12  # a layer's own varies with the length, and each would be tried anew
# Only their sizes count: the first has more slots than keys, and the second, like a decoding step, has fewer.
_SPARSE_TRIALS: list[tuple[Tile, ...]] = [(Tile(0, 12, 0, 30),), (Tile(0, 2, 0, 30),)]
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
    # Rows of a cache, with unused keys between them, in each mask mode.
    InPlaceKernel: [
        (Tile(0, 2, 0, 30), Tile(2, 4, 40, 70), Tile(4, 5, 85, 100)),
        (Tile(0, 3, 2, 30, None, 0), Tile(3, 8, 40, 70, None, 0)),
        (Tile(0, 3, 2, 13, 8, 0), Tile(3, 8, 40, 53, 8, 0)),
    ],
    SparseKernel: _SPARSE_TRIALS,
    SparseForwardKernel: _SPARSE_TRIALS,
    # Causal documents, then full ones and a short one among unused keys.
    LightningIndexer: [
        (Tile(0, 30, 0, 30, None, 0), Tile(30, 45, 30, 90, None, 0), Tile(45, 50, 100, 140, None, 0)),
        (Tile(0, 3, 0, 40), Tile(3, 4, 50, 90), Tile(4, 6, 95, 100)),
    ],
    UnpadKernel: [(Tile(0, 40, 0, 40), Tile(40, 56, 40, 56))],
}


def choose_kernel(config: AttentionConfig, device: torch.device) -> Kernel | LightningIndexer | None:
    """The answer to `spcore_kernel`."""
    if config.needs <= {"dropout"} and config.dropout < 1:
        return _choose_dense(config, device)
    if config.needs == {"sparse"} and fits_sparse(config):
        kinds: list[type] = [SparseKernel, SparseForwardKernel]
    elif config.needs == {"indexer"} and fits_indexer(config):
        kinds = [LightningIndexer]
    else:
        return None
    small = replace(config, top_k=_TRIAL_TOP_K)
    for kind in kinds:
        if passes_trial(kind, small, device, *_TRIALS[kind]):
            return kind()
    return None


def _choose_dense(config: AttentionConfig, device: torch.device) -> Kernel | None:
    too_large = config.heads > _MAX_HEADS or max(config.head_size, config.value_size) > _MAX_HEAD_SIZE
    if config.dtype == torch.float64 or too_large:
        return None

    def passes(kind: type) -> bool:
        return passes_trial(kind, config, device, *_TRIALS[kind])

    if not passes(FusionKernel):
        return None
    if config.dropout:  # the others only speed up inference
        return FusionKernel()
    fits_unpad = config.masking == "none" and config.dtype != torch.float32 and config.head_size == config.value_size
    if _wants_unpad() and fits_unpad and passes(UnpadKernel):
        return UnpadKernel()
    return InPlaceKernel() if passes(InPlaceKernel) else FusionKernel()


def _wants_unpad() -> bool:
    value = os.environ.get(UNPAD_SWITCH) or "0"
    if value not in ("0", "1"):
        raise SpcoreError(f"{UNPAD_SWITCH} is {value!r}. Set it to 1 or 0.")
    return value == "1"
