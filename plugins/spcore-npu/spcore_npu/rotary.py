"""The vision rotary embedding of Qwen2-VL and Qwen2.5-VL, on `npu_rotary_mul`."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

_MAX_HEADS = 999
_MAX_HEAD_SIZE = 895


def vision_rotary(
    original: Callable[..., tuple[Tensor, Tensor]], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """`q` and `k` are `[T, H, D]`, `cos` and `sin` are `[T, D]`. Like the original, it rotates in float32."""
    import torch_npu

    tokens, heads, size = q.shape
    fits_op = tokens > 0 and heads <= _MAX_HEADS and size <= _MAX_HEAD_SIZE and size % 2 == 0
    if not fits_op or cos.shape != (tokens, size):
        return original(q, k, cos, sin)
    tables = [table.float().reshape(1, tokens, 1, size).contiguous() for table in (cos, sin)]

    def rotate(tensor: Tensor) -> Tensor:
        return torch_npu.npu_rotary_mul(tensor.float().contiguous()[None], *tables)[0].to(tensor.dtype)

    return rotate(q), rotate(k)
