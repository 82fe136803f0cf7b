"""The inference path for images, on `_npu_flash_attention_unpad`: no mask, no statistics and no backward pass."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from spcore import Rows, TileBatch, Work
from spcore_npu.fusion import FusionKernel, plan_calls


class UnpadKernel(FusionKernel):
    """Takes whole images whose results nothing will merge or differentiate; the rest goes to the fusion op."""

    name = "npu-unpad"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[Rows, Tensor, Tensor]]:
        import torch_npu

        images = [] if work.needs_lse else self._images(work, q.device)
        if not images:
            yield from super().forward(q, k, v, work)
            return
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
            unread_lse = out.new_zeros(out.shape[:2], dtype=torch.float32)
            yield batch.queries, out[..., :size], unread_lse

    def _images(self, work: Work, device: torch.device) -> list[tuple[TileBatch, Tensor]]:
        key = (self.name, device)
        if key not in work.cache:
            work.cache[key] = [(batch, _lengths(batch)) for batch in _batches_of_images(work, device)]
        return work.cache[key]


def _batches_of_images(work: Work, device: torch.device) -> list[TileBatch]:
    """Empty unless all tiles are full squares that share no query."""
    are_squares = all(tile.is_full and tile.shape[0] == tile.shape[1] for tile in work.tiles)
    query_ranges = sorted((tile.q_start, tile.q_stop) for tile in work.tiles)
    are_apart = all(stop <= next_start for (_, stop), (next_start, _) in pairwise(query_ranges))
    if not are_squares or not are_apart:
        return []
    batches = [call.batch for call in plan_calls(work, device)]
    are_whole = sum(len(batch.tiles) for batch in batches) == len(work.tiles)  # none was divided to fit a call
    return batches if are_whole else []


def _lengths(batch: TileBatch) -> Tensor:
    """The images' lengths, on the CPU, where the op reads them."""
    return torch.tensor([tile.shape[0] for tile in batch.tiles], dtype=torch.int32, device="cpu")
