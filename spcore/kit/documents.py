"""Finds the packed documents and the padding of a batch in the caller's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcore.compat.conventions import text_positions
from spcore.errors import SpcoreError

# Those of a call's arguments that mark its documents and its padding, by name.
Marks = Mapping[str, Tensor]

_MARKING_ARGUMENTS = ("position_ids", "attention_mask", "cu_seq_lens_q", "cu_seq_lens_k")


def find_marks(arguments: Mapping[str, Any], *, packing: bool) -> dict[str, Tensor]:
    """Without `packing`, positions mark no documents."""
    marks = {name: arguments[name] for name in _MARKING_ARGUMENTS if isinstance(arguments.get(name), Tensor)}
    if "attention_mask" in marks and marks["attention_mask"].ndim != 2:
        del marks["attention_mask"]
    # A 4-D mask has the last word. Beside a tree of continuations, say, positions go back without starting a document.
    if not packing or _has_4d_mask(arguments):
        marks.pop("position_ids", None)
    return marks


def _has_4d_mask(arguments: Mapping[str, Any]) -> bool:
    mask = arguments.get("attention_mask")
    masks = mask.values() if isinstance(mask, Mapping) else [mask]  # a model may take one for each kind of layer
    return any(type(each) is Tensor and each.ndim == 4 for each in masks)


def padding_only(marks: Marks) -> dict[str, Tensor]:
    """As in transformers, a call with a cache is never packed: the next step could not tell the documents apart."""
    return {name: value for name, value in marks.items() if name == "attention_mask"}


def is_packed(marks: Marks) -> bool:
    if "cu_seq_lens_q" in marks:
        return True
    positions = marks.get("position_ids")
    if positions is None or positions.ndim < 2:
        return False
    batch_size, length = marks["attention_mask"].shape if "attention_mask" in marks else positions.shape[-2:]
    return len(_position_resets(marks, batch_size, length)) > 0


def refuse_packed_pair(model: str, arguments: Mapping[str, Any], *, packing: bool) -> None:
    """For an encoder-decoder: self-attention would keep its documents apart, and cross-attention would mix them."""
    prefix = "decoder_"
    of_decoder = {name.removeprefix(prefix): value for name, value in arguments.items() if name.startswith(prefix)}
    if any(is_packed(find_marks(side, packing=packing)) for side in (arguments, of_decoder)):
        raise SpcoreError(
            f"{model} got a packed batch, but cross-attention does not keep documents apart. Pass one document a row, "
            "without cu_seq_lens_q. If the positions start again for another reason, parallelize with packing=False."
        )


def prevent_packing_at_jumps(arguments: dict[str, Any], *, packing: bool, cache_withheld: bool) -> None:
    """transformers starts a document wherever positions do not rise by one, unless it has a cache or a mask.

    So add a mask of ones to `arguments` if the user wants no documents, or if the stock model would have had a cache
    that spcore has withheld.
    """
    positions = arguments.get("position_ids")
    tokens = arguments.get("input_ids")
    if tokens is None:
        tokens = arguments.get("inputs_embeds")
    has_mask = arguments.get("attention_mask") is not None
    if has_mask or not isinstance(positions, Tensor) or not isinstance(tokens, Tensor):
        return
    if not packing or (cache_withheld and _jumps_without_packing(arguments, positions)):
        arguments["attention_mask"] = torch.ones(tokens.shape[:2], dtype=torch.long, device=tokens.device)


def _jumps_without_packing(arguments: Mapping[str, Any], positions: Tensor) -> bool:
    return not is_packed(find_marks(arguments, packing=True)) and bool((positions.diff() != 1).any())


def real_tokens(marks: Marks, batch_size: int, length: int) -> Tensor | None:
    """Bool `[batch_size * length]`, false at padding; None if there is no 2-D mask."""
    mask = marks.get("attention_mask")
    if mask is None or mask.shape != (batch_size, length):
        return None
    return mask.bool().flatten()


def document_lengths(marks: Marks, batch_size: int, length: int) -> np.ndarray:
    """The lengths of the batch's documents, row after row. Padding belongs to a neighbouring document."""
    row_edges = np.arange(batch_size + 1) * length
    edges = [row_edges, _given_offsets(marks, batch_size * length), _position_resets(marks, batch_size, length)]
    return np.diff(np.unique(np.concatenate(edges)))


def _given_offsets(marks: Marks, total: int) -> np.ndarray:
    queries, keys = marks.get("cu_seq_lens_q"), marks.get("cu_seq_lens_k")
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


def _position_resets(marks: Marks, batch_size: int, length: int) -> np.ndarray:
    """The numbers of the tokens at which the positions start again, within a batch row. Padding is skipped."""
    positions = text_positions(marks["position_ids"]) if "position_ids" in marks else None
    if positions is None or positions.shape not in ((batch_size, length), (1, length)):
        return np.zeros(0, dtype=np.int64)
    real = real_tokens(marks, batch_size, length)
    tokens = np.arange(batch_size * length) if real is None else np.flatnonzero(real.cpu().numpy())
    values = positions.expand(batch_size, length).cpu().numpy().ravel()[tokens]

    previous, current = values[:-1], values[1:]
    # A repeat is a reset only at 0, after a document of one token.
    is_reset = (current < previous) | ((current == 0) & (previous == 0))
    in_same_row = tokens[1:] // length == tokens[:-1] // length
    return tokens[1:][is_reset & in_same_row]
