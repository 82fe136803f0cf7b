"""MiniMax-M3's choice: for each KV head, the blocks of keys whose best key scores highest.

Blocks are cut from the start of each batch row or packed document, padding included, and numbered over the whole batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from spcore_glm_dsa.fetching import upload
from spcore_glm_dsa.selection import top_k
from torch import Tensor

from spcore import Shard
from spcore_block_sparse.holding import Held, column, rows_of_blocks
from spcore_block_sparse.masks import real_tokens

# A strip is some consecutive queries, which are scored together, tile by tile. On a CPU a tile should stay in cache.
_STRIP_QUERIES_ON_CPU, _TILE_SCORES_ON_CPU = 64, 1 << 18
_STRIP_QUERIES_ON_DEVICE, _TILE_SCORES_ON_DEVICE = 1024, 1 << 26
_LONG_SEQUENCE = 512  # keys


class HeldBlocks:
    """The batch's blocks of `size` tokens, and which of the held keys are in each."""

    def __init__(self, shard: Shard, held: Held, size: int) -> None:
        self._shard = shard
        self._held = held
        real = real_tokens(shard.forward)

        lengths = shard.forward.documents
        counts = -(-lengths // size)
        place_in_document = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        self._starts = np.repeat(lengths.cumsum() - lengths, counts) + place_in_document * size
        self._most_in_a_document = int(counts.max())

        rows = rows_of_blocks(held, self._starts, np.append(self._starts[1:], len(real)))
        if shard.mask.allow is not None:  # a query's range leaves out the padding at its ends, but not that inside
            rows.masked_fill_(~upload(real, rows.device)[held.token_of[rows]], -1)
        self._rows = rows

    def choose(self, q: Tensor, keys: Tensor, k: int, local_blocks: int) -> Tensor:
        """The best `k` blocks `[n, G, k]` for the indexer's `q [n, G, D]` and the held `keys [m, D]`; -1 is none.

        The query's own block, and those just before it, come first: `local_blocks` in all.
        """
        k = min(k, self._most_in_a_document)
        return self._held.best(lambda queries, q: self._offer(queries, q, keys, k, local_blocks), q)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, scale: float, dropout: float) -> Tensor:
        """Attention from `q [n, H, D]` to the `blocks [n, G, k]` of all ranks' keys. `k` and `v` are those held."""

        def attend_here(queries: np.ndarray, q: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
            lo, hi = (column(ends, q.device) for ends in self._visible(queries))
            outs, lses = [], []
            # A kernel takes one list of keys for all of a query's heads, so each KV head has a call of its own.
            heads = zip(q.chunk(k.shape[1], dim=1), k.split(1, dim=1), v.split(1, dim=1), blocks.unbind(1), strict=True)
            for head_q, head_k, head_v, head_blocks in heads:
                rows = self._rows[head_blocks].flatten(1)
                rows.masked_fill_((rows < lo) | (rows >= hi), -1)
                out, lse = self._shard.sparse_attention(head_q, head_k, head_v, rows, scale=scale, dropout=dropout)
                outs.append(out)
                lses.append(lse)
            return torch.cat(outs, dim=1), torch.cat(lses, dim=1)

        return self._held.attend(attend_here, q, blocks)

    def _offer(self, queries: np.ndarray, q: Tensor, keys: Tensor, k: int, local_blocks: int) -> tuple[Tensor, Tensor]:
        """The scores and the numbers of the best blocks, by the held keys alone.

        A block that is among the best `k` by all keys is so too on the rank that has its best key.
        """
        mask = self._shard.mask
        first_blocks, own_blocks = self._block_of(mask.lo[queries]), self._block_of(queries)
        lo, hi = self._visible(queries)
        device_lo, device_hi, device_own = (column(values, q.device) for values in (lo, hi, own_blocks))

        heads = q.shape[1]
        best = q.new_full((len(q), heads, k), -math.inf, dtype=torch.float32)
        chosen = q.new_full((len(q), heads, k), -1, dtype=torch.int32)
        for strip in _strips(lo, hi, _STRIP_QUERIES_ON_CPU if q.is_cpu else _STRIP_QUERIES_ON_DEVICE):
            has_keys = hi[strip] > lo[strip]
            if not has_keys.any():
                continue
            first, stop = int(first_blocks[strip][has_keys].min()), int(own_blocks[strip][has_keys].max()) + 1
            scores = _block_scores(q[strip], keys, self._rows[first:stop], device_lo[strip], device_hi[strip])

            # Later blocks have no visible key, so they stay at minus infinity.
            is_local = torch.arange(first, stop, device=q.device) > device_own[strip] - local_blocks
            scores.masked_fill_(is_local[:, None] & (scores > -math.inf), math.inf)

            values, places = top_k(scores.flatten(0, 1), k)
            best[strip] = values.unflatten(0, (-1, heads))
            chosen[strip] = torch.where(places < 0, places, places + first).unflatten(0, (-1, heads))
        return best, chosen

    def _visible(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each query's range of the held keys."""
        mask = self._shard.mask
        return self._held.ranges(mask.lo[queries], mask.hi[queries])

    def _block_of(self, tokens: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, tokens, side="right") - 1


def _strips(lo: np.ndarray, hi: np.ndarray, size: int) -> Iterator[slice]:
    """At most `size` queries each. A strip scores all keys that any of them sees, so it ends with a long sequence."""
    ends_long_sequence = (lo[1:] != lo[:-1]) & (hi[:-1] - lo[:-1] >= _LONG_SEQUENCE)
    breaks = np.flatnonzero(ends_long_sequence) + 1
    for first, stop in pairwise([0, *breaks.tolist(), len(lo)]):
        for start in range(first, stop, size):
            yield slice(start, min(start + size, stop))


def _block_scores(q: Tensor, keys: Tensor, rows: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    """Each block's best score, `[n, G, blocks]`, among its `rows [blocks, width]` that are in the query's range."""
    queries, heads, _ = q.shape
    width = rows.shape[1]
    flat_q = q.flatten(0, 1).float()
    tile_scores = _TILE_SCORES_ON_CPU if q.is_cpu else _TILE_SCORES_ON_DEVICE
    parts = []
    for tile in rows.split(max(tile_scores // (len(flat_q) * width), 1)):
        tile_rows = tile.flatten()
        tile_keys = keys.index_select(0, tile_rows.clamp_min(0)).float()
        # The product goes to `out`, since a selective checkpoint would keep an ordinary one until the backward pass.
        scores = torch.mm(flat_q, tile_keys.T, out=flat_q.new_empty(len(flat_q), len(tile_rows)))
        is_hidden = (tile_rows < lo) | (tile_rows >= hi)
        scores.view(queries, heads, -1).masked_fill_(is_hidden[:, None], -math.inf)
        parts.append(scores.view(queries, heads, -1, width).amax(-1))
    return torch.cat(parts, dim=2)
