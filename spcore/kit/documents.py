"""Finds the packed documents and the padding of a batch in the caller's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcore.errors import SpcoreError

_ARGUMENTS = ("position_ids", "attention_mask", "cu_seq_lens_q", "cu_seq_lens_k")


def marks(arguments: Mapping[str, Any], *, packing: bool) -> dict[str, Any]:
    """Those of a call's arguments that mark its documents and padding."""
    given = {name: arguments[name] for name in _ARGUMENTS if isinstance(arguments.get(name), Tensor)}
    mask = arguments.get("attention_mask")
    masks = mask.values() if isinstance(mask, Mapping) else [mask]  # a model may take one for each kind of layer
    # A 4-D mask has the last word. Beside a tree of continuations, say, positions go back without starting a document.
    if not packing or any(type(each) is Tensor and each.ndim == 4 for each in masks):
        given.pop("position_ids", None)
    return {name: value for name, value in given.items() if name != "attention_mask" or value.ndim == 2}


def is_packed(given: Mapping[str, Any]) -> bool:
    if "cu_seq_lens_q" in given:
        return True
    positions = given.get("position_ids")
    if positions is None or positions.ndim < 2:
        return False
    rows, length = given["attention_mask"].shape if "attention_mask" in given else positions.shape[-2:]
    return bool(len(_resets(given, rows, length)))


def stop_cuts_at_jumps(arguments: dict[str, Any], *, packing: bool, withheld: bool) -> None:
    """transformers starts a document wherever positions do not rise by one, unless it has a cache or a mask.

    Give it a mask of ones if the user wants no documents, or if it lacks only a cache that spcore has `withheld`.
    """
    positions = arguments.get("position_ids")
    tokens = arguments["input_ids"] if arguments.get("input_ids") is not None else arguments.get("inputs_embeds")
    if (
        not isinstance(positions, Tensor)
        or not isinstance(tokens, Tensor)
        or arguments.get("attention_mask") is not None
    ):
        return
    if not packing or (withheld and not is_packed(marks(arguments, packing=True)) and (positions.diff() != 1).any()):
        arguments["attention_mask"] = torch.ones(tokens.shape[:2], dtype=torch.long, device=tokens.device)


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
