"""Attention to keys given by index, in one Triton launch for each pass. No gathered key is written to memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from spcore import AttentionConfig, Work
from spcore_cuda import sparse_triton


class Blocks(NamedTuple):
    """How many heads a program takes, how many keys it reads at once, and its pipeline's stages."""

    heads: int
    keys: int
    stages: int


# For the forward and the backward pass, by compute capability: blocks whose widest rows fit in shared memory.
_BLOCKS = {
    80: (Blocks(64, 32, 2), Blocks(32, 16, 2)),
    90: (Blocks(64, 64, 2), Blocks(32, 32, 2)),
    100: (Blocks(32, 32, 2), Blocks(32, 32, 2)),
}
_SMALL_BLOCKS = Blocks(32, 16, 2), Blocks(16, 16, 1)  # within the 99 KB that every GPU since Ampere has
_MAX_KEY_BYTES, _MAX_VALUE_BYTES = 1152, 1024


@cache
def capability(device: torch.device) -> int:
    """90 for sm_90; 0 for a device that is no GPU."""
    if device.type != "cuda":
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def block_size(size: int) -> int:
    """Triton's matrix products take powers of two, from 16 up."""
    return max(triton.next_power_of_2(size), 16)


class TritonSparseKernel:
    """The answer to `spcore_kernel` for sparse attention."""

    name = "triton-sparse"

    @staticmethod
    def fits(config: AttentionConfig) -> bool:
        size, value_size = config.head_size, config.value_size
        itemsize = config.dtype.itemsize
        # Only a call tells whether the values are the front of the keys, so both forms must fit.
        fronts = [_front(size, value_size, tied=False)]
        if value_size <= size:
            fronts.append(_front(size, value_size, tied=True))
        key_size = max(block_size(front) + block_size(size - front) for front in fronts)
        return key_size * itemsize <= _MAX_KEY_BYTES and block_size(value_size) * itemsize <= _MAX_VALUE_BYTES

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[slice, Tensor, Tensor]]:
        out = q.new_empty(*q.shape[:2], v.shape[2])
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        _launch(sparse_triton.forward, q, k, v, work, out, lse)
        yield slice(None), out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor]]:
        dq = q.new_empty(q.shape)
        dk = k.new_zeros(k.shape, dtype=torch.float32)
        dv = v.new_zeros(v.shape, dtype=v.dtype if work.tied else torch.float32)
        _launch(
            sparse_triton.backward, q, k, v, work, out.contiguous(), lse.contiguous(), grad.contiguous(), dq, dk, dv
        )
        yield slice(None), slice(None), dq, dk, dv


def _front(size: int, value_size: int, tied: bool) -> int:
    """How many of a key's channels are in the first of its two parts."""
    if tied:
        return value_size
    return 1 << (size.bit_length() - 1)  # the largest power of two that fits


def _blocks(program: triton.JITFunction, q: Tensor, share: int, tied: bool) -> Blocks:
    """The blocks for one of the two programs, if `share` heads have one KV head."""
    # float32 products do without tensor cores, and large blocks of them overflow the registers.
    forward, backward = _SMALL_BLOCKS if q.dtype == torch.float32 else _BLOCKS.get(capability(q.device), _SMALL_BLOCKS)
    heads, keys, stages = forward if program is sparse_triton.forward else backward
    # Separate values take as much room again as the keys.
    return Blocks(min(heads, block_size(share)), keys if tied else min(keys, 32), stages)


def _launch(program: triton.JITFunction, q: Tensor, k: Tensor, v: Tensor, work: Work, *tensors: Tensor) -> None:
    assert work.indices is not None
    indices = work.indices.int().contiguous()
    queries, heads, size = q.shape
    _, groups, value_size = v.shape
    front = _front(size, value_size, work.tied)
    blocks = _blocks(program, q, heads // groups, work.tied)
    grid = queries, groups * triton.cdiv(heads // groups, blocks.heads)
    with torch.cuda.device_of(q):
        program[grid](
            *(q, k, v, indices, *tensors),
            *(*q.stride()[:2], *k.stride()[:2], *v.stride()[:2], indices.shape[1], float(work.scale)),
            HEADS=heads,
            GROUPS=groups,
            SIZE=size,
            FRONT=front,
            VALUE=value_size,
            TIED=work.tied,
            BLOCK_FRONT=block_size(front),
            BLOCK_BACK=block_size(size - front),
            BLOCK_VALUE=block_size(value_size),
            BLOCK_HEADS=blocks.heads,
            BLOCK_KEYS=blocks.keys,
            num_warps=8,
            num_stages=blocks.stages,
        )
