"""The kinds of positions in an `AttentionConfig`: rotary, in both channel orders, and ALiBi."""

from __future__ import annotations

import torch
from torch import Tensor

from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.merge import wide
from spcore.attention.mask import Pointwise


def rotate(
    q: Tensor, k: Tensor, positions: Tensor, frequencies: Tensor | None, config: AttentionConfig
) -> tuple[Tensor, Tensor]:
    """Rotate each pair of channels of `[tokens, heads, size]` by `positions[token] * frequencies[pair]` radians."""
    size = config.rotary_size
    angle_dtype = wide(q.dtype)
    if frequencies is None:
        exponents = torch.arange(0, size, 2, dtype=angle_dtype, device=q.device) / size
        frequencies = 1 / config.rotary_theta**exponents
    angles = positions[:, None, None].to(angle_dtype) * frequencies.to(angle_dtype)
    cos, sin = angles.cos(), angles.sin()
    # The channels are unflattened so that one dimension, of size 2, runs over the members of a pair.
    if config.positions == "rotate_half":
        channels_shape, pair_dim = (2, size // 2), 2
    else:
        channels_shape, pair_dim = (size // 2, 2), 3

    def rotated(tensor: Tensor) -> Tensor:
        x, y = tensor[..., :size].unflatten(2, channels_shape).unbind(pair_dim)
        result = torch.stack([x * cos - y * sin, y * cos + x * sin], dim=pair_dim).flatten(2).to(tensor.dtype)
        if size == config.head_size:
            return result
        return torch.cat([result, tensor[..., size:]], dim=2)

    return rotated(q), rotated(k)


def alibi(slopes: Tensor | None, config: AttentionConfig, device: torch.device) -> Pointwise:
    """The bias `-slopes[head] * |query - key|`. Within a sequence, token numbers differ as positions do."""
    dtype = wide(config.dtype)
    if slopes is None:
        slopes = _usual_slopes(config.heads, dtype, device)
    negated_slopes = -slopes.detach().to(dtype)
    return lambda head, query, key: negated_slopes[head] * (query - key).abs()


def _usual_slopes(heads: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A geometric series for a power of two of heads. Further heads take every other slope of the next such series."""
    power_of_two = 1 << (heads.bit_length() - 1)
    head = torch.arange(heads, dtype=dtype, device=device)
    steps = torch.where(head < power_of_two, head + 1, head - power_of_two + 0.5)
    return torch.exp2(-8 / power_of_two * steps)
