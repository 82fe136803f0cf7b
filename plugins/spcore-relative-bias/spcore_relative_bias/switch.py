"""Switch Transformers' router, whose experts take only the first tokens of each batch row that choose them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.models.switch_transformers.modeling_switch_transformers import SwitchTransformersTop1Router

import spcore

# Kept for a checkpoint's recomputation, which must not communicate here: it ends early on a rank whose tokens the
# experts have all dropped.
_admitted: WeakKeyDictionary[spcore.Shard, Tensor] = WeakKeyDictionary()


def route(
    original: Callable[..., Any], self: SwitchTransformersTop1Router, hidden_states: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Around the router's `forward`, which has counted the shard's tokens. The ranks' choices are counted again."""
    shard = spcore.current_shard()
    _ = shard.cache  # the model counts anew in each call, so there is nothing to keep there
    _, probability, logits = original(self, hidden_states)
    choices = logits.softmax(-1, dtype=self.dtype).to(hidden_states.dtype).argmax(-1)
    if shard not in _admitted:
        _admitted[shard] = _within_capacity(shard, choices, self.expert_capacity)
    return nn.functional.one_hot(choices, self.num_experts) * _admitted[shard][..., None], probability, logits


def _within_capacity(shard: spcore.Shard, choices: Tensor, capacity: int) -> Tensor:
    """For the shard's `choices [1, n]`, whether the expert still has room. A collective."""
    # Sorted by expert, a token's place in the queue is its distance from the first with the same choice.
    in_order, tokens = shard.gather(choices[..., None])[..., 0].sort(dim=1, stable=True)
    places = torch.arange(tokens.shape[1], device=tokens.device) - torch.searchsorted(in_order, in_order)
    return shard.split(torch.empty_like(places).scatter_(1, tokens, places) < capacity)
