"""The second sequence that cross-attention reads, such as an encoder's output, and the mask over it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from spcore.attention.mask import Mask, check_mask_values
from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError


@dataclass(frozen=True)
class Memory:
    """How a layer's memory is split.

    Attributes:
        layout: Which rank holds which of its tokens.
        rows: The length of the shard that the layer is given. It may end in rows that stand for no token.
        mask: For each of the layer's own tokens, the tokens of the memory that it sees.
        is_masked: Whether the stock layer would have a mask for it. Otherwise a token sees all of its row.
        is_joint: Whether the layer attends to its own keys and then the memory's, in one softmax.
    """

    layout: Layout
    rows: int
    mask: Mask
    is_masked: bool
    is_joint: bool


def memory_mask(
    given: Tensor | None, memory_rows: np.ndarray, length: int, memory_length: int, *, in_parts: bool = False
) -> Mask:
    """A mask whose queries are the batch's tokens, and whose keys are the memory's. It waits for the device.

    Args:
        given: `[batch or 1, heads or 1, length or 1, keys]`, bool or additive, as for `Mask.dense`.
        memory_rows: For each batch row, the row of the memory that it reads.
        length: The number of queries in a batch row.
        memory_length: The number of tokens in a row of the memory.
        in_parts: Whether `given` may have an entry for each of some equal parts of a row, such as images.
    """
    batch_size = len(memory_rows)

    def token_numbers(positions: np.ndarray | int) -> np.ndarray:
        return np.broadcast_to(positions + memory_rows[:, None] * memory_length, (batch_size, length)).ravel()

    if given is None:
        return Mask(token_numbers(0), token_numbers(memory_length))
    _check_fits(given, batch_size, length, memory_length, in_parts)
    parts = given.shape[-1]
    part_length = memory_length // parts
    is_bool = given.dtype == torch.bool
    visible = given.clone() if is_bool else given > torch.finfo(given.dtype).min

    on_host = visible.cpu().numpy()
    in_any_head = np.asarray(on_host.any(1))
    first = in_any_head.argmax(-1)
    stop = np.where(in_any_head.any(-1), parts - in_any_head[..., ::-1].argmax(-1), first)
    has_holes = bool((on_host.sum(-1) != (stop - first)[:, None]).any())
    has_bias = not is_bool and bool((visible & (given != 0)).any())

    def entry(table: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        rows = table.expand(batch_size, -1, length, -1)
        part = key % memory_length // part_length
        return rows[query // length, head if table.shape[1] > 1 else 0, query % length, part]

    return Mask(
        token_numbers(first * part_length),
        token_numbers(stop * part_length),
        allow=(lambda head, query, key: entry(visible, head, query, key)) if has_holes else None,
        bias=(lambda head, query, key: entry(given, head, query, key)) if has_bias else None,
    )


def _check_fits(mask: Tensor, batch_size: int, length: int, memory_length: int, in_parts: bool) -> None:
    has_queries = mask.ndim == 4 and mask.shape[0] in (1, batch_size) and mask.shape[2] in (1, length)
    parts = mask.shape[-1]
    has_keys = parts > 0 and memory_length % parts == 0 if in_parts else parts in (1, memory_length)
    if not has_queries or not has_keys:
        raise SpcoreError(
            f"The mask for cross-attention has shape {list(mask.shape)}, but {batch_size} rows of {length} tokens "
            f"attend to {memory_length} tokens each. Pass [{batch_size}, {memory_length}]."
        )
    check_mask_values(mask)
