"""The keys that sparse attention reads, picked by `npu_lightning_indexer`."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from spcore import AttentionConfig, Mask, Tile, TileBatch
from spcore_npu.fusion import MAX_SEQUENCES

_MAX_HEADS = 64
_HEAD_SIZE = 128
_MAX_CALLS = 32  # beyond this many, the model's plugin is faster with its strips
_SCORED_AT_ONCE = 1 << 18  # pairs of a query and a chosen key
_NO_MASK, _CAUSAL_FROM_BOTTOM_RIGHT = 0, 3  # values of `sparse_mode`


def fits_indexer(config: AttentionConfig) -> bool:
    fits_top_k = config.top_k in range(1, 2049) or config.top_k in range(3072, 8193, 1024)
    fits_heads = config.heads <= _MAX_HEADS and config.head_size == _HEAD_SIZE
    return fits_top_k and fits_heads and config.dtype in (torch.float16, torch.bfloat16)


class LightningIndexer:
    """The answer to `spcore_kernel` for an indexer. `Shard.top_keys` describes the arguments."""

    name = "npu-indexer"

    def top_keys(
        self,
        q: Tensor,
        weights: Tensor,
        keys: Tensor,
        ranges: tuple[np.ndarray, np.ndarray],
        top_k: int,
        needs_scores: bool,
    ) -> tuple[Tensor, Tensor | None] | None:
        import torch_npu

        batches = _plan(ranges, q.device)
        if batches is None:
            return None
        places = q.new_full((len(q), top_k), -1, dtype=torch.int32)
        for batch in batches:
            q_ends = _upload(batch.q_offsets[1:], q.device)
            k_ends = _upload(batch.k_offsets[1:], q.device)
            chosen, _ = torch_npu.npu_lightning_indexer(
                q[batch.queries].contiguous(),
                keys[batch.keys].contiguous()[:, None],
                weights[batch.queries].contiguous(),
                actual_seq_lengths_query=q_ends,
                actual_seq_lengths_key=k_ends,
                layout_query="TND",
                layout_key="TND",
                sparse_count=top_k,
                sparse_mode=_NO_MASK if batch.right is None else _CAUSAL_FROM_BOTTOM_RIGHT,
            )
            places[batch.queries] = chosen[:, 0]
        # The op counts from each sequence's first key, and may fill a short row with keys from the query's future.
        lo, hi = _upload(np.stack(ranges), q.device)[..., None]
        rows = (places + lo).masked_fill_((places < 0) | (places >= hi - lo), -1)
        scores = _scores(q, weights, keys, rows) if needs_scores else None
        return rows, scores


def _plan(ranges: tuple[np.ndarray, np.ndarray], device: torch.device) -> list[TileBatch] | None:
    """Calls of full and causal sequences, which read the keys where they lie. None if the ranges do not fit."""
    tiles = []
    for tile in Mask(*ranges).tiles:
        if tile.left is None:
            tiles.append(tile)
        elif (tile.left, tile.right) == (0, 0):  # documents of one token look like a window of one key
            pairs = zip(range(tile.q_start, tile.q_stop), range(tile.k_start, tile.k_stop), strict=True)
            tiles += [Tile(query, query + 1, key, key + 1) for query, key in pairs]
        else:
            return None
    batches = TileBatch.pack(tiles, device, max_tiles=MAX_SEQUENCES, key_gaps=True)
    return batches if len(batches) <= _MAX_CALLS else None


def _scores(q: Tensor, weights: Tensor, keys: Tensor, rows: Tensor) -> Tensor:
    """The chosen keys' scores in float32. The op's own are in the query's dtype: too coarse to merge ranks' offers."""
    step = max(_SCORED_AT_ONCE // rows.shape[1], 1)
    parts = []
    for some_q, some_weights, some_rows in zip(q.split(step), weights.split(step), rows.split(step), strict=True):
        chosen = keys.index_select(0, some_rows.clamp_min(0).flatten()).unflatten(0, some_rows.shape)
        by_head = (some_q.float() @ chosen.float().mT).relu_()  # [queries, H, top_k]
        parts.append(some_weights[:, None] @ by_head)
    return torch.cat(parts).squeeze(1).masked_fill_(rows < 0, -torch.inf)


def _upload(numbers: np.ndarray | tuple[int, ...], device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(numbers, dtype=np.int32)).to(device, non_blocking=True)
