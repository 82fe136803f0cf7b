"""The inference path for images, on `_npu_flash_attention_unpad`: no mask, no statistics and no backward pass."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spcore import TileBatch, Work
from spcore_npu.fusion import FusionKernel, plan_calls


class UnpadKernel(FusionKernel):
    """Takes whole images whose results nothing will merge or differentiate; the rest goes to the fusion op."""

    name = "npu-unpad"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[Any, Tensor, Tensor]]:
        import torch_npu

        images = [] if work.needs_lse else self._images(work, q.device)
        if not images:
            yield from super().forward(q, k, v, work)
        size = q.shape[-1]
        padding = 128 - size if 64 < size < 128 else 0
        for batch, lengths in images:
            query, key, value = (
                F.pad(t, (0, padding)).contiguous() for t in (q[batch.queries], k[batch.keys], v[batch.keys])
            )
            out = torch.empty_like(query)
            torch_npu._npu_flash_attention_unpad(
                query=query,
                key=key,
                value=value,
                seq_len=lengths,
                scale_value=work.scale,
                num_heads=q.shape[1],
                num_kv_heads=k.shape[1],
                out=out,
            )
            yield batch.queries, out[..., :size], out.new_zeros(out.shape[:2], dtype=torch.float32)

    def _images(self, work: Work, device: torch.device) -> list[tuple[TileBatch, Tensor]]:
        """Batches with their lengths on the host; none unless all tiles are full squares that share no query."""
        if (self.name, device) not in work.cache:
            squares = all(tile.is_full and tile.shape[0] == tile.shape[1] for tile in work.tiles)
            apart = all(a[1] <= b[0] for a, b in pairwise(sorted(tile[:2] for tile in work.tiles)))
            batches = [call.batch for call in plan_calls(work, device)] if squares and apart else []
            whole = sum(len(batch.tiles) for batch in batches) == len(work.tiles)  # none was cut to fit a call
            work.cache[self.name, device] = [(batch, _lengths(batch)) for batch in batches if whole]
        return work.cache[self.name, device]


def _lengths(batch: TileBatch) -> Tensor:
    return torch.tensor([tile.shape[0] for tile in batch.tiles], dtype=torch.int32, device="cpu")
