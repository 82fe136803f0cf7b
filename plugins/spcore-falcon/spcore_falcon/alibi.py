"""Each model's ALiBi as a function of (head, query, key), on token numbers that include the cached tokens."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.models.falcon import modeling_falcon

import spcore


class _Biased(spcore.Wrap):
    """`stock_bias` is the layers' argument for the whole bias, which the mask makes unnecessary."""

    stock_bias: str

    def mask(self, forward: spcore.Forward, arguments: Mapping[str, Any]) -> spcore.Mask:
        if _Biased not in forward.memo:
            forward.memo[_Biased] = self.biased_mask(forward, arguments["attention_mask"])
        return forward.memo[_Biased]

    def split(self, shard: spcore.Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        return super().split(shard, {name: None if name == self.stock_bias else v for name, v in arguments.items()})

    def biased_mask(self, forward: spcore.Forward, given: Tensor) -> spcore.Mask:
        raise NotImplementedError


class FalconWrap(_Biased):
    """Falcon's bias is the slope times the key's position, rounded to bfloat16, so a distance would not match it.

    Positions count the real tokens of each document, as they would in a run of that document alone.
    """

    stock_bias = "alibi"

    def biased_mask(self, forward: spcore.Forward, given: Tensor) -> spcore.Mask:
        config, lengths = forward.tower.module.config, torch.from_numpy(forward.documents).to(given.device)
        heads, padding = config.num_attention_heads, forward.arguments.get("attention_mask")
        # The model counts in the dtype of the caller's mask, and a float one escapes the rounding.
        counted = torch.long if padding is None else padding.dtype
        ones = torch.ones(1, int(forward.documents.max()), dtype=counted, device=given.device)
        table = modeling_falcon.build_alibi_tensor(ones, heads, given.dtype)[:, 0]
        table = table / math.sqrt(config.hidden_size // heads)

        total = math.prod(forward.shape)
        real = lengths.new_ones(total) if forward.real_tokens is None else forward.real_tokens.to(lengths)
        before = real.cumsum(0) - real
        positions = before - before[lengths.cumsum(0) - lengths].repeat_interleave(lengths, output_size=total)
        return forward.masks[-1].with_bias(lambda head, query, key: table[head, positions[key]])


class MptWrap(_Biased):
    """MPT's bias is the slope times the key's index, padding included. A distance gives the same softmax, and keeps
    its precision at any length."""

    stock_bias = "position_bias"

    def biased_mask(self, forward: spcore.Forward, given: Tensor) -> spcore.Mask:
        model = forward.tower.module
        slopes = -model.build_mpt_alibi_tensor(model.num_heads, 2, device=given.device)[:, 0, 0]
        # The model has turned a caller's 4-D mask into bool, with true for what is hidden.
        mask = forward.masks[-1] if forward.masks else spcore.Mask.dense(~given, *forward.shape)
        return mask.with_bias(lambda head, query, key: slopes[head] * (key - query))


def check_targets(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Around a causal LM's `forward`. In stock, left padding attends evenly to its whole row, later tokens included."""
    given = {**dict(zip(inspect.signature(type(model).forward).parameters, (model, *args), strict=False)), **kwargs}
    mask, labels, shifted = (given.get(name) for name in ("attention_mask", "labels", "shift_labels"))
    if labels is not None and isinstance(mask, Tensor) and mask.ndim == 2:
        targets = labels[..., 1:] if shifted is None else shifted
        leading = (mask.bool().cumsum(1) == 0)[:, -labels.shape[-1] :][:, : targets.shape[-1]].to(targets.device)
        if leading.shape == targets.shape and bool((leading & (targets != given.get("ignore_index", -100))).any()):
            raise spcore.SpcoreError(
                f"A label is predicted from left padding, which in {type(model).__name__} sees later tokens. "
                "Pad on the right, or set the labels of the padding and of each row's first real token to -100."
            )
    return original(model, *args, **kwargs)
