"""The encoders' masks, and the arguments of their layers that the default would split wrongly."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from spcore import Forward, Mask, Shard, Wrap
from spcore_conformer.masks import chunk_mask

# Keys of `Forward.memo`.
PADDING = "spcore_conformer.padding"
BIAS = "spcore_conformer.bias"
_WHOLE_BIAS = "spcore_conformer.whole_bias"
_MASK = "spcore_conformer.mask"
_POSITIONS = "spcore_conformer.positions"


class _EncoderWrap(Wrap):
    """All layers of a pass get the same mask and the same table of positions, so each is worked out once.

    Attributes:
        positions: The name of the argument that holds the table.
    """

    positions = ""

    def first_mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        return None

    def split_positions(self, shard: Shard, table: Tensor) -> Tensor:
        return table

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        if _MASK not in forward.memo:
            forward.memo[_MASK] = self.first_mask(forward, arguments)
        return forward.memo[_MASK]

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        split = super().split(shard, {name: value for name, value in arguments.items() if name != self.positions})
        table, memo = arguments.get(self.positions), shard.forward.memo
        if table is not None:
            if _POSITIONS not in memo:
                memo[_POSITIONS] = self.split_positions(shard, table)
            split[self.positions] = memo[_POSITIONS]
        return split


class Gemma4Wrap(_EncoderWrap):
    positions = "position_embeddings"


class Gemma3nWrap(_EncoderWrap):
    """This mask and Granite's only balance the ranks. The stock attention applies its own."""

    def first_mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask:
        forward.memo[PADDING] = arguments["audio_mel_mask"].flatten()
        return chunk_mask(forward, forward.tower.module.config.conf_attention_chunk_size, earlier_chunks=1)


class GraniteWrap(_EncoderWrap):
    positions = "attention_dists"

    def first_mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask:
        return chunk_mask(forward, len(arguments[self.positions]), earlier_chunks=0)


class TwoMasksWrap(_EncoderWrap):
    """The convolution has a 4-D mask of its own, which hides the same padding as transformers' does."""

    def first_mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask:
        return forward.masks[-1]


class ParakeetWrap(_EncoderWrap):
    positions = "position_embeddings"

    def first_mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        """Padding is seen by no query, and sees no key."""
        if arguments.get("attention_mask") is None:
            return None
        is_real = arguments["attention_mask"].any(2).flatten()
        mask = forward.default_mask(causal=False).with_keys(is_real)
        return replace(mask, hi=np.where(is_real.cpu().numpy(), mask.hi, mask.lo))

    def split_positions(self, shard: Shard, table: Tensor) -> Tensor:
        return _two_for_each_token(shard, table)


class Wav2Vec2Wrap(_EncoderWrap):
    positions = "relative_position_embeddings"

    def split_positions(self, shard: Shard, table: Tensor) -> Tensor:
        if shard.forward.tower.module.config.position_embeddings_type == "relative":
            return _two_for_each_token(shard, table)
        _, length = shard.forward.shape
        return table.index_select(1, shard.layout.tokens(table.device) % length)  # rotary: [2, length, 1, 1, size]


class SeamlessV2Wrap(_EncoderWrap):
    def first_mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        config = forward.tower.module.config
        if config.speech_encoder_chunk_size is None:
            return None
        _, length = forward.shape
        earlier = config.speech_encoder_left_chunk_num
        return forward.masks[-1] & chunk_mask(
            forward, config.speech_encoder_chunk_size, length if earlier < 0 else earlier
        )


class Phi4Wrap(_EncoderWrap):
    """Its "mask" hides nothing: it is a learned bias, plus 1 for each pair that is meant to be seen.

    The model cuts its input into pieces of at most 500 tokens, so that tensor grows only in proportion to the length.
    """

    def first_mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask:
        forward.memo[_WHOLE_BIAS] = arguments["attention_mask"]
        return forward.default_mask(causal=False)

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        memo = shard.forward.memo
        if _WHOLE_BIAS in memo:
            bias = memo.pop(_WHOLE_BIAS)
            batch_size, length = shard.forward.shape
            tokens = shard.layout.tokens(bias.device)
            memo[BIAS] = bias.expand(batch_size, -1, -1, -1)[tokens // length, :, tokens % length]  # [n, heads, length]
        return super().split(shard, arguments)


def _two_for_each_token(shard: Shard, table: Tensor) -> Tensor:
    """Transformer-XL's `[batch or 1, 2 * length - 1, hidden]` -> `[1, n, 2 * hidden]`.

    Token `i` carries the rows `2i` and `2i + 1`. So the ranks share their projection, and they travel with the keys.
    """
    return shard.split(F.pad(table, (0, 0, 0, 1)).reshape(len(table), -1, 2 * table.shape[2]))
