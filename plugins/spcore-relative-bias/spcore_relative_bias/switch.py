"""Switch Transformers' router, whose experts take only the first tokens of each batch row that choose them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.switch_transformers.modeling_switch_transformers import SwitchTransformersTop1Router

import spcore


def route(
    original: Callable[..., Any], self: SwitchTransformersTop1Router, hidden_states: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Around the router's `forward`, which has counted the shard's tokens. The ranks' choices are counted again."""
    shard = spcore.current_shard()
    _ = shard.cache  # the model counts anew in each call, so there is nothing to keep there
    _, probability, logits = original(self, hidden_states)
    choices = logits.softmax(-1, dtype=self.dtype).to(hidden_states.dtype).argmax(-1)
    chosen = nn.functional.one_hot(choices, self.num_experts)

    # `[batch, length]`: sorted by expert, a token's place in the queue is its distance from the first of its kind.
    in_order, tokens = shard.gather(choices[..., None])[..., 0].sort(dim=1, stable=True)
    places = torch.arange(tokens.shape[1], device=tokens.device) - torch.searchsorted(in_order, in_order)
    has_room = torch.empty_like(places).scatter_(1, tokens, places) < self.expert_capacity
    return chosen * shard.split(has_room)[..., None], probability, logits
