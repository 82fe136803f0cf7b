"""The memory layout that the fused ops need: they load 16 bytes at a time."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

_ELEMENTS = 8  # of two bytes each


def padded_size(size: int, multiple: int = _ELEMENTS) -> int:
    """`size`, rounded up to a multiple."""
    return (size + multiple - 1) // multiple * multiple


def aligned(tensor: Tensor, size: int) -> Tensor:
    """`[T, H, D]` -> `[T, H, size]` with aligned rows, copied only if need be. Zero channels change no score."""
    if tensor.shape[-1] != size:
        return F.pad(tensor, (0, size - tensor.shape[-1])).contiguous()
    strides = tensor.stride()[:2]
    if tensor.storage_offset() % _ELEMENTS == 0 and all(stride and stride % _ELEMENTS == 0 for stride in strides):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def dense(tensor: Tensor, size: int) -> Tensor:
    """`aligned`, with the strides of a fresh tensor, even along a dimension of one."""
    return aligned(tensor, size).contiguous().view(-1).view(*tensor.shape[:2], size)


def heads_first(tensor: Tensor, size: int) -> Tensor:
    """`[T, H, D]` -> `[1, H, T, size]`, in one fixed layout: other strides would cost a new plan or compilation."""
    return dense(tensor, size)[None].transpose(1, 2)


def tokens_first(tensor: Tensor, size: int) -> Tensor:
    """The inverse of `heads_first`."""
    return tensor[0].transpose(0, 1)[..., :size]


def upload(values: object, device: torch.device) -> Tensor:
    """Integers as int32 on the device, without waiting for it."""
    with torch.inference_mode(False):  # plans outlive an inference-mode call
        return torch.tensor(values, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
