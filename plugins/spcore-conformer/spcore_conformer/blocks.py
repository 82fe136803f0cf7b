"""Attention within short blocks of tokens: Gemma's audio towers, and Granite Speech's.

A block's result depends only on its own tokens and a few around it, and not on where in the clip it is. So each rank
widens its stretches to whole blocks, runs the stock module on those excerpts, and keeps the results of its own tokens.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spcore import Layout, Shard, current_shard
from spcore_conformer.masks import is_visible
from spcore_conformer.stretches import Stretch, numbers, stretches_of, union
from spcore_conformer.wraps import PADDING


class _Blocks(NamedTuple):
    """Blocks of `size` queries, which also see the `past` keys before them and the `future` keys after them."""

    size: int
    past: int = 0
    future: int = 0

    def around(self, stretch: Stretch, length: int) -> tuple[int, int]:
        """The excerpt that a stretch needs. It starts where a block does."""
        start = (stretch.start - stretch.clip_start) // self.size * self.size
        stop = -(-(stretch.stop - stretch.clip_start) // self.size) * self.size
        start = max(start - self.past, 0) // self.size * self.size
        return stretch.clip_start + start, stretch.clip_start + min(stop + self.future, length)


@torch.compiler.disable
def granite_forward(
    original: Callable[..., Tensor], module: Any, hidden_states: Tensor, attention_dists: Tensor
) -> Tensor:
    def attend(excerpts: Tensor, tokens: Tensor) -> Tensor:
        return original(module, excerpts, attention_dists)

    return _on_excerpts(current_shard(), _Blocks(module.context_size), attend, hidden_states)


@torch.compiler.disable
def gemma3n_forward(
    original: Callable[..., Tensor], module: Any, audio_encodings: Tensor, audio_mel_mask: Tensor
) -> Tensor:
    shard = current_shard()

    def attend(excerpts: Tensor, tokens: Tensor) -> Tensor:
        return original(module, excerpts, shard.forward.memo[PADDING][tokens])

    return _on_excerpts(shard, _gemma_blocks(module.attn), attend, audio_encodings)


@torch.compiler.disable
def gemma4_forward(
    original: Callable[..., tuple[Tensor, Tensor]],
    module: Any,
    hidden_states: Tensor,
    position_embeddings: Tensor,
    attention_mask: Tensor | None = None,
) -> tuple[Tensor, None]:
    shard, blocks = current_shard(), _gemma_blocks(module)
    takes_bools = shard.forward.tower.module._supports_sdpa  # as in transformers 5.17

    def attend(excerpts: Tensor, tokens: Tensor) -> Tensor:
        visible = _blocked_mask(shard, blocks, tokens)
        mask = visible if takes_bools else torch.where(visible, 0.0, torch.finfo(torch.float32).min)
        out, _ = original(module, excerpts, position_embeddings, mask)
        return out

    return _on_excerpts(shard, blocks, attend, hidden_states), None


def _gemma_blocks(attention: Any) -> _Blocks:
    return _Blocks(attention.chunk_size, attention.max_past_horizon, attention.max_future_horizon)


def _blocked_mask(shard: Shard, blocks: _Blocks, tokens: Tensor) -> Tensor:
    """For `[excerpts, length]` tokens: `[excerpts, 1, blocks, size, past + size + future]`, true for what is seen."""
    firsts = tokens[:, None, :: blocks.size, None, None]
    queries = firsts + torch.arange(blocks.size, device=tokens.device)[:, None]
    keys = firsts + torch.arange(-blocks.past, blocks.size + blocks.future, device=tokens.device)
    # The module fills the last block up with queries whose results it drops.
    return is_visible(shard, queries.clamp(max=shard.layout.total - 1), keys)


def _on_excerpts(shard: Shard, blocks: _Blocks, attend: Callable[[Tensor, Tensor], Tensor], local: Tensor) -> Tensor:
    """`[1, n, hidden]` in and out. `attend` gets `[excerpts, length, hidden]`, and the numbers of those tokens."""
    memo, key = shard.forward.memo, (_Excerpts, blocks, local.device)
    if key not in memo:
        memo[key] = _Excerpts(shard.layout, shard.forward.shape[1], blocks, local.device)
    excerpts: _Excerpts = memo[key]
    fetched = shard.layout.fetch(local[0], excerpts.wanted)
    results = []
    for rows, tokens in excerpts.batches:
        batch = fetched.index_select(0, rows).unflatten(0, tokens.shape)
        results.append(attend(batch, tokens).flatten(0, 1))
    return torch.cat(results).index_select(0, excerpts.own)[None]


class _Excerpts:
    """All layers of a pass share this.

    Attributes:
        wanted: For each rank, the tokens of its excerpts.
        batches: For the excerpts of each length, their rows among the fetched tokens, and their tokens' numbers.
        own: For each of the shard's tokens, its row among the results of all batches.
    """

    def __init__(self, layout: Layout, length: int, blocks: _Blocks, device: torch.device) -> None:
        def upload(index: np.ndarray) -> Tensor:
            return torch.from_numpy(index).to(device, non_blocking=True)

        self.wanted = [
            union(blocks.around(stretch, length) for stretch in stretches_of(layout, rank, length))
            for rank in range(layout.size)
        ]
        fetched = numbers(self.wanted[layout.rank])
        stretches = stretches_of(layout, layout.rank, length)
        by_size: dict[int, dict[Stretch, int]] = {}
        for stretch in stretches:
            start, stop = blocks.around(stretch, length)
            by_size.setdefault(stop - start, {})[stretch] = start

        self.batches = []
        own_rows = {}
        row = 0
        for size, starts in by_size.items():
            tokens = np.array(list(starts.values()))[:, None] + np.arange(size)
            self.batches.append((upload(np.searchsorted(fetched, tokens.flatten())), upload(tokens)))
            for stretch, start in starts.items():
                own_rows[stretch] = row + np.arange(stretch.start, stretch.stop) - start
                row += size
        self.own = upload(np.concatenate([own_rows[stretch] for stretch in stretches]))
