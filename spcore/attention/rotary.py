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
    """Turn each pair of channels of `[tokens, heads, size]` by `positions[token] * frequencies[pair]` radians."""
    size, exact = config.rotary_size, wide(q.dtype)
    if frequencies is None:
        frequencies = 1 / config.rotary_theta ** (torch.arange(0, size, 2, dtype=exact, device=q.device) / size)
    angles = positions[:, None, None].to(exact) * frequencies.to(exact)
    cos, sin = angles.cos(), angles.sin()
    pairs, axis = ((2, size // 2), 2) if config.positions == "rotate_half" else ((size // 2, 2), 3)

    def turn(tensor: Tensor) -> Tensor:
        x, y = tensor[..., :size].unflatten(2, pairs).unbind(axis)
        turned = torch.stack([x * cos - y * sin, y * cos + x * sin], dim=axis).flatten(2).to(tensor.dtype)
        return turned if size == config.head_size else torch.cat([turned, tensor[..., size:]], dim=2)

    return turn(q), turn(k)


def alibi(slopes: Tensor | None, config: AttentionConfig, device: torch.device) -> Pointwise:
    """The bias `-slope * |query - key|`. Within a sequence, token numbers differ as positions do."""
    exact = wide(config.dtype)
    if slopes is None:
        # A geometric series for a power of two; further heads take every other slope of the next such series.
        base = 1 << (config.heads.bit_length() - 1)
        head = torch.arange(config.heads, dtype=exact, device=device)
        slopes = torch.exp2(-8 / base * torch.where(head < base, head + 1, head - base + 0.5))
    falling = -slopes.detach().to(exact)
    return lambda head, query, key: falling[head] * (query - key).abs()
