"""Sparse attention on a CPU, for queries that name much the same keys.

Gathering a key for each query that names it costs more than the products with it. So where a block of queries names
only a few times `top_k` keys in all, those are gathered once, and torch's fused op attends to them under a mask.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from spcore.attention.kernels.contract import Work
from spcore.attention.kernels.merge import wide

BLOCK_QUERIES = 256
# Below these sizes, finding the shared keys takes longer than it saves.
_FEWEST_QUERIES = 32
_FEWEST_SLOTS = 256
_MOST_KEYS_A_SLOT = 8  # so that work still grows as queries x top_k
_GATHER_COST = 24  # of one key, counted in one query head's products with it


def may_share_keys(q: Tensor, v: Tensor, work: Work) -> bool:
    """Whether the fused op can do this work, and the indices can be read without a wait."""
    assert work.indices is not None
    has_values = type(work.indices) is Tensor and q.is_cpu  # a plan's fake tensors have none
    is_plain = work.softcap is None and work.bias is None and work.allow is None and work.dropout is None
    is_large = len(q) >= _FEWEST_QUERIES and work.indices.shape[1] >= _FEWEST_SLOTS
    return has_values and is_plain and is_large and q.shape[2] == v.shape[2]


@dataclass(frozen=True)
class SharedKeys:
    """The keys that a block of queries names. The methods take that block's rows, and all keys and values.

    Attributes:
        rows: `[shared]`, their rows among all keys.
        mask: `[queries, shared]`, 0 where a query names a key, and minus infinity elsewhere.
    """

    rows: Tensor
    mask: Tensor

    @classmethod
    def find(cls, q: Tensor, k: Tensor, indices: Tensor) -> SharedKeys | None:
        """None if each query should gather its own."""
        slots = indices.flatten() + 1  # empty slots take place 0
        is_named = slots.bincount() > 0
        is_named[0] = False
        rows = is_named[1:].nonzero()[:, 0]
        heads_in_group = q.shape[1] // k.shape[1]
        keys_a_slot = min(1 + _GATHER_COST / heads_in_group, _MOST_KEYS_A_SLOT)
        if not 0 < len(rows) <= keys_a_slot * indices.shape[1]:
            return None

        columns = is_named.cumsum(0).index_select(0, slots).view(indices.shape)
        mask = q.new_full((len(indices), len(rows) + 1), -math.inf, dtype=wide(q.dtype))
        mask = mask.scatter_(1, columns, 0.0)[:, 1:].contiguous()
        has_repeats = mask.numel() - mask.count_nonzero() < slots.count_nonzero()  # which a mask would count once
        return None if has_repeats else cls(rows, mask)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """`out [queries, heads, size]` and `lse [queries, heads]`."""
        q, k, v = self._batched(q, k[self.rows], v[self.rows])
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=self.mask, scale=scale)
        sees_nothing = self.mask.amax(1, keepdim=True).isneginf()  # the op's lse is 0 there
        out = out[0].transpose(0, 1).masked_fill(sees_nothing[..., None], 0.0)
        return out, lse[0].T.masked_fill(sees_nothing, -math.inf)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> list[Tensor]:
        """The gradients of `q`, `k[rows]` and `v[rows]`."""
        tensors = self._batched(grad, q, k[self.rows], v[self.rows], out, lse)
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, dropout_p=0.0, is_causal=False, attn_mask=self.mask, scale=scale
        )
        return [gradient[0].transpose(0, 1) for gradient in gradients]

    def _batched(self, *tensors: Tensor) -> list[Tensor]:
        """`[tokens, heads, ...]` -> `[1, heads, tokens, ...]`, in the mask's dtype."""
        return [tensor.to(self.mask.dtype).transpose(0, 1)[None] for tensor in tensors]
