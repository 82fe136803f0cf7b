"""Finds the packed documents and the padding of a batch in the caller's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from spcore.errors import SpcoreError

ARGUMENTS = ("position_ids", "attention_mask", "cu_seq_lens_q", "cu_seq_lens_k")


def real_tokens(given: Mapping[str, Any], rows: int, length: int) -> Tensor | None:
    """Bool `[rows * length]`, false at padding; None if there is no 2-D mask."""
    mask = given.get("attention_mask")
    return mask.bool().flatten() if isinstance(mask, Tensor) and mask.shape == (rows, length) else None


def document_lengths(given: Mapping[str, Any], rows: int, length: int) -> np.ndarray:
    """The lengths of the batch's documents, row after row. Padding belongs to a neighbouring document."""
    starts = [np.arange(rows + 1) * length, _offsets(given, rows * length), _resets(given, rows, length)]
    return np.diff(np.unique(np.concatenate(starts)))


def _offsets(given: Mapping[str, Any], total: int) -> np.ndarray:
    queries, keys = (given.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k"))
    if queries is None:
        return np.zeros(0, dtype=np.int64)
    offsets = np.array(queries.tolist(), dtype=np.int64).ravel()
    if keys is not None and keys.tolist() != queries.tolist():
        raise SpcoreError("cu_seq_lens_k differs from cu_seq_lens_q. Self-attention needs the same offsets in both.")
    if len(offsets) < 2 or offsets[0] != 0 or offsets[-1] != total or (np.diff(offsets) < 0).any():
        raise SpcoreError(
            f"cu_seq_lens_q must rise from 0 to the number of tokens in the batch ({total}), "
            f"but it is {np.array2string(offsets, threshold=8)}. Pass cumulative document lengths."
        )
    return offsets


def _resets(given: Mapping[str, Any], rows: int, length: int) -> np.ndarray:
    positions = given.get("position_ids")
    if isinstance(positions, Tensor) and positions.ndim == 3 and len(positions) == 4:
        positions = positions[0]  # text positions, before three rows of image coordinates that jump and repeat
    if not isinstance(positions, Tensor) or positions.shape not in ((rows, length), (1, length)):
        return np.zeros(0, dtype=np.int64)
    real = real_tokens(given, rows, length)
    tokens = np.arange(rows * length) if real is None else np.flatnonzero(real.cpu().numpy())
    values = positions.expand(rows, length).cpu().numpy().ravel()[tokens]
    # A repeat is a reset only at 0, after a document of one token.
    reset = (values[1:] < values[:-1]) | ((values[1:] == 0) & (values[:-1] == 0))
    return tokens[1:][reset & (tokens[1:] // length == tokens[:-1] // length)]
