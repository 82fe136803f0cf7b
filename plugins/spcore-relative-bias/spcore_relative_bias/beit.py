"""BEiT and data2vec-vision, whose bias goes by the offset between two patches in the image's grid."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.models.beit.modeling_beit import BeitAttention, BeitRelativePositionBias
from transformers.models.data2vec.modeling_data2vec_vision import Data2VecVisionSelfAttention

import spcore

_CLASS_ENTRIES = 3  # a table ends with those from the class token, to it, and from it to itself


@dataclass(frozen=True)
class GridBias:
    """What the model gets in place of its bias.

    Attributes:
        tables: Each `[entries, heads]`: the layer's own, the shared one, or both.
        height: That of the grid, in patches.
        width: Likewise.
    """

    tables: tuple[Tensor, ...]
    height: int
    width: int

    def __add__(self, other: GridBias | Tensor | None) -> GridBias:
        """The model adds its biases, and its mask, which the shard already has."""
        if isinstance(other, GridBias):
            return replace(self, tables=self.tables + other.tables)
        if is_real_mask(other):
            refuse_mask()
        return self

    def on(self, mask: spcore.Mask, device: torch.device) -> spcore.Mask:
        table = torch.stack([table.to(device) for table in self.tables]).sum(0)
        height, width, entries = self.height, self.width, len(table)
        length = height * width + 1

        def place(token: Tensor) -> Tensor:
            """In a grid as wide as that of the offsets, so that the difference of two places numbers their offset."""
            patch = token % length - 1
            return patch // width * (2 * width - 1) + patch % width

        def index(query: Tensor, key: Tensor) -> Tensor:
            no_offset = (entries - _CLASS_ENTRIES) // 2
            from_class, to_class = query % length == 0, key % length == 0
            columns = torch.where(from_class, entries - 3, place(query) + no_offset - place(key))
            return torch.where(to_class, entries - 2 + from_class, columns)

        return mask.with_learned_bias(table.T, index)


def is_real_mask(mask: object) -> bool:
    """Whether it is more than the placeholder that spcore has transformers pass around."""
    return isinstance(mask, Tensor) and mask.shape != (1, 1, 1, 1)


def refuse_mask() -> NoReturn:
    raise spcore.SpcoreError(
        "BEiT adds `attention_mask` to its relative bias, so a bool mask hides nothing there, and spcore takes none. "
        "Leave it out; `bool_masked_pos` does work."
    )


def grid_bias(
    original: Callable[..., Tensor], self: BeitRelativePositionBias, window_size: tuple[int, int], *_: Any, **__: Any
) -> GridBias:
    """In place of `BeitRelativePositionBias.forward`, whose `interpolate_pos_encoding` changes no size, nor value."""
    table = self.relative_position_bias_table
    old_height, old_width = (2 * side - 1 for side in self.window_size)
    height, width = window_size
    # The model reads its table with the width first, and a checkpoint has been trained so.
    offsets = table[:-_CLASS_ENTRIES].T.reshape(1, -1, old_width, old_height)
    resized = nn.functional.interpolate(offsets, size=(2 * height - 1, 2 * width - 1), mode="bilinear")
    return GridBias((torch.cat([resized[0].flatten(1).T, table[-_CLASS_ENTRIES:]]),), height, width)


def attention(
    original: Callable[..., Any],
    self: BeitAttention,
    hidden_states: Tensor,
    attention_mask: GridBias | Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Around `BeitAttention.forward`, which gets the bias as its mask."""
    if not isinstance(attention_mask, GridBias):
        return original(self, hidden_states, attention_mask, **kwargs)
    mask = attention_mask.on(spcore.current_shard().mask, hidden_states.device)
    return original(self, hidden_states, mask, **kwargs)


def data2vec_attention(
    original: Callable[..., Any],
    self: Data2VecVisionSelfAttention,
    hidden_states: Tensor,
    output_attentions: bool = False,
    relative_position_bias: GridBias | None = None,
    interpolate_pos_encoding: bool = False,
    resolution: tuple[int, int] = (0, 0),
) -> tuple[Tensor]:
    """In place of `Data2VecVisionSelfAttention.forward`: `[1, n, hidden]` in and out."""
    shard = spcore.current_shard()
    bias = relative_position_bias
    if self.has_relative_position_bias:
        grid = tuple(side // self.config.patch_size for side in resolution)
        bias = self.relative_position_bias(grid) + bias
    mask = shard.mask if bias is None else bias.on(shard.mask, hidden_states.device)
    q, k, v = (
        projection(hidden_states)[0].unflatten(1, (-1, self.attention_head_size))
        for projection in (self.query, self.key, self.value)
    )
    out = shard.attention(q, (k, v), mask=mask, dropout=self.dropout.p if self.dropout.training else 0.0)
    return (out.flatten(1)[None],)
