"""Each model's ALiBi as a function of (head, query, key), on token numbers that include the cached tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.bloom import modeling_bloom
from transformers.models.falcon import modeling_falcon

import spcore


class _Biased(spcore.Wrap):
    """Puts a model's ALiBi into the layers' mask.

    Attributes:
        stock_bias: The layers' argument for the whole bias, which the mask makes unnecessary.
    """

    stock_bias: str

    def mask(self, forward: spcore.Forward, arguments: Mapping[str, Any]) -> spcore.Mask:
        if _Biased not in forward.memo:
            forward.memo[_Biased] = self.biased_mask(forward, arguments["attention_mask"])
        return forward.memo[_Biased]

    def split(self, shard: spcore.Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        if self.stock_bias in arguments:
            arguments = {**arguments, self.stock_bias: None}
        return super().split(shard, arguments)

    def biased_mask(self, forward: spcore.Forward, given: Tensor) -> spcore.Mask:
        """The pass's mask, with the bias. `given` is the layers' `attention_mask`."""
        raise NotImplementedError


class FalconWrap(_Biased):
    """Falcon's bias is the slope times the key's position, rounded to bfloat16, so a distance would not match it.

    Positions count the real tokens of each document, as they would in a run of that document alone.
    """

    stock_bias = "alibi"

    def biased_mask(self, forward: spcore.Forward, given: Tensor) -> spcore.Mask:
        config = forward.tower.module.config
        heads = config.num_attention_heads
        # The model counts in the dtype of the caller's mask, and a float one escapes the rounding.
        padding = forward.arguments.get("attention_mask")
        count_dtype = torch.long if padding is None else padding.dtype
        dtype = torch.promote_types(count_dtype, torch.bfloat16)
        two_tokens = torch.ones(1, 2, dtype=torch.long, device=given.device)
        slopes = modeling_falcon.build_alibi_tensor(two_tokens, heads, dtype)[:, 0, 1]

        positions = positions_in_documents(forward, given.device).to(dtype)
        final_dtype, divisor = given.dtype, math.sqrt(config.hidden_size // heads)

        def bias(slopes: Tensor, positions: Tensor) -> Tensor:
            return (slopes * positions).to(final_dtype) / divisor

        if dtype != torch.bfloat16:
            return forward.masks[-1].with_bias(lambda head, query, key: bias(slopes[head], positions[key]))
        # A compiled kernel would skip the rounding, so it gets a table. That is small: bfloat16 has few integers.
        distinct, columns = positions.unique(return_inverse=True)
        table = bias(slopes[:, None], distinct)
        return forward.masks[-1].with_bias(lambda head, query, key: table[head, columns[key]])


def short_bias(original: Callable[..., Tensor], attention_mask: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """In place of `build_alibi_tensor`. No layer reads the model's own bias, and two keys show the slopes."""
    return original(attention_mask[:, :2], *args, **kwargs)


def short_mpt_bias(
    original: Callable[..., Tensor], model: PreTrainedModel, num_heads: int, sequence_length: int, **kwargs: Any
) -> Tensor:
    """The same, in place of `MptModel.build_mpt_alibi_tensor`."""
    return original(model, num_heads, min(sequence_length, 2), **kwargs)


def positions_in_documents(forward: spcore.Forward, device: torch.device) -> Tensor:
    """For each token of the batch, how many real tokens of its document come before it."""
    lengths = torch.from_numpy(forward.documents).to(device)
    total = math.prod(forward.shape)
    is_real = lengths.new_ones(total) if forward.real_tokens is None else forward.real_tokens.to(lengths)
    real_before = is_real.cumsum(0) - is_real
    document_starts = lengths.cumsum(0) - lengths
    return real_before - real_before[document_starts].repeat_interleave(lengths, output_size=total)


class MptWrap(_Biased):
    """MPT's bias is the slope times the key's index, padding included.

    A distance gives the same softmax, and keeps its precision at any length.
    """

    stock_bias = "position_bias"

    def biased_mask(self, forward: spcore.Forward, given: Tensor) -> spcore.Mask:
        model = forward.tower.module
        # In a sequence of two tokens, the first key's bias is minus the slope.
        slopes = -model.build_mpt_alibi_tensor(model.num_heads, 2, device=given.device)[:, 0, 0]
        # The model has turned a caller's 4-D mask into bool, with true for what is hidden.
        mask = forward.masks[-1] if forward.masks else spcore.Mask.dense(~given, *forward.shape)
        return mask.with_bias(lambda head, query, key: slopes[head] * (key - query))


class BloomWrap(_Biased):
    """Bloom's bias is the slope times the number of real tokens before the key. Here too, a distance stands for it."""

    stock_bias = "alibi"

    def biased_mask(self, forward: spcore.Forward, given: Tensor) -> spcore.Mask:
        two_tokens = torch.ones(1, 2, dtype=torch.long, device=given.device)
        slopes = modeling_bloom.build_alibi_tensor(two_tokens, forward.tower.module.num_heads, torch.float32)[:, 0, 1]
        mask, padding = forward.masks[-1], forward.arguments.get("attention_mask")
        if padding is None:
            return mask.with_bias(lambda head, query, key: slopes[head] * (key - query))
        counts = padding.to(given.device).long().cumsum(1).flatten()
        return mask.with_bias(lambda head, query, key: slopes[head] * (counts[key] - counts[query]))
