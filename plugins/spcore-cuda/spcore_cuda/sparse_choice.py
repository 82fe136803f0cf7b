"""Whether the Triton kernels serve a sparse attention or its indexer: they must fit it, and pass a trial."""

from __future__ import annotations

from dataclasses import replace

import torch

from spcore import AttentionConfig, Tile
from spcore.testing import passes_trial
from spcore_cuda import sparse
from spcore_cuda.indexer import TritonIndexer
from spcore_cuda.sparse import TritonSparseKernel

# `top_k` changes with the length and picks no code, so all trials take this one. It fills more than a block of keys.
_TRIAL_TOP_K = 70
_SPARSE_TRIAL = (Tile(0, 4, 0, 100),)
_INDEXER_TRIAL = (Tile(0, 4, 0, 1100, None, 0), Tile(5, 70, 30, 130, None, 0))


def choose_sparse(config: AttentionConfig, device: torch.device) -> TritonSparseKernel | TritonIndexer | None:
    if config.dtype == torch.float64 or sparse.capability(device) < 80:
        return None
    trial = replace(config, top_k=_TRIAL_TOP_K)
    if config.needs == {"indexer"} and TritonIndexer.fits(config):
        return TritonIndexer() if passes_trial(TritonIndexer, trial, device, _INDEXER_TRIAL) else None
    if torch.are_deterministic_algorithms_enabled():
        return None  # atomic sums come in no fixed order; the portable kernel's `index_add_` obeys torch's switch
    if config.needs == {"sparse"} and TritonSparseKernel.fits(config):
        return TritonSparseKernel() if passes_trial(TritonSparseKernel, trial, device, _SPARSE_TRIAL) else None
    return None
