"""Absorbed sparse attention on `npu_sparse_flash_attention` and its gradient op."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from spcore import AttentionConfig, Rows, Work, portable_kernel

_LATENT, _ROTARY = 512, 64  # the channels of a key; the first ones are also its value
_HEADS = (1, 2, 4, 8, 16, 32, 64, 128)
_SLOT_MULTIPLE = 1024  # some chips' gradient op takes no other numbers of slots
# Single tokens, no causal mask on top of the indices (the default has one), and the absorbed form.
_MODES = {"sparse_block_size": 1, "sparse_mode": 0, "attention_mode": 2}


def fits_sparse(config: AttentionConfig) -> bool:
    fits_sizes = (config.kv_heads, config.head_size, config.value_size) == (1, _LATENT + _ROTARY, _LATENT)
    return fits_sizes and config.heads in _HEADS and config.dtype in (torch.float16, torch.bfloat16)


class SparseForwardKernel:
    """For a CANN release that has the op for inference only. The op knows no values but the keys' own."""

    name = "npu-sparse-forward"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterable[tuple[Rows, Tensor, Tensor]]:
        import torch_npu

        if not work.tied:
            return portable_kernel.forward(q, k, v, work)
        slots, empty = _slots(work)
        if slots.numel() < len(k):  # as in decoding: the op's layout takes a copy, so copy the chosen keys alone
            k = k.index_select(0, slots.clamp_min(0).flatten())
            places = torch.arange(slots.numel(), dtype=torch.int32, device=slots.device).view_as(slots)
            slots = places.masked_fill_(slots < 0, -1)
        query, latent, indices, rotary = _operands(q, k, slots)
        out, peak, total = torch_npu.npu_sparse_flash_attention(
            query, latent, latent, indices, work.scale, **rotary, **_MODES, return_softmax_lse=True
        )
        lse = (peak + total.log())[0, 0].masked_fill_(empty, -torch.inf)
        return [(slice(None), out[0].masked_fill_(empty[..., None], 0), lse)]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterable[tuple[Rows, Rows, Tensor, Tensor, Tensor]]:
        return portable_kernel.backward(grad, q, k, v, out, lse, work)


class SparseKernel(SparseForwardKernel):
    """With the gradient op too."""

    name = "npu-sparse"

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterable[tuple[Rows, Rows, Tensor, Tensor, Tensor]]:
        import torch_npu

        if not work.tied:
            return super().backward(grad, q, k, v, out, lse, work)
        slots, empty = _slots(work)
        # A query without keys reads the spare key of zeros: its gradient stays zero, and the key's is dropped.
        slots[:, :1].masked_fill_(empty, len(k))
        query, latent, indices, rotary = _operands(q, k, slots)
        # The op's weights are exp(score - peak) / total, so the log-sum-exp is a peak with a total of 1.
        peak = lse.masked_fill(empty, 0).contiguous()[None, None]
        merged = (grad.contiguous()[None], out.contiguous()[None], peak, torch.ones_like(peak))
        dq, dk, dv, dq_rotary, dk_rotary = torch_npu.npu_sparse_flash_attention_grad(
            query, latent, latent, indices, *merged, work.scale, **rotary, **_MODES
        )
        dq = torch.cat([dq, dq_rotary], dim=-1)
        dk = torch.cat([dk, dk_rotary], dim=-1)
        return [(slice(None), slice(None), dq[0], dk[0, : len(k)], dv[0, : len(k)])]


def _slots(work: Work) -> tuple[Tensor, Tensor]:
    """The indices with each row's empty slots last, since the op stops at a -1, and `[n, 1]`: which rows had no key.

    The op defines no result for such a row, so it gets key 0.
    """
    assert work.indices is not None
    # Only float32 is sorted on the NPU's own cores, and it holds these flags exactly.
    order = (work.indices < 0).float().argsort(dim=1)
    slots = work.indices.int().gather(1, order)
    empty = slots[:, :1] < 0
    slots[:, :1].clamp_min_(0)
    return slots, empty


def _operands(q: Tensor, k: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
    """The query, the latent, the indices and the rotary parts, each contiguous and with a batch of one.

    There is a spare key, and there are more keys than slots: with fewer, the gradient op takes a query's keys to be
    the first ones, whatever its indices say.
    """
    missing_slots = -slots.shape[1] % _SLOT_MULTIPLE
    indices = F.pad(slots, (0, missing_slots), value=-1).contiguous()
    spare = max(indices.shape[1] - len(k), 0) + 1
    query, query_rope = (part.contiguous()[None] for part in q.split([_LATENT, _ROTARY], dim=-1))
    latent, key_rope = (
        F.pad(part, (0, 0, 0, 0, 0, spare)).contiguous()[None] for part in k.split([_LATENT, _ROTARY], dim=-1)
    )
    return query, latent, indices[None, :, None], {"query_rope": query_rope, "key_rope": key_rope}
