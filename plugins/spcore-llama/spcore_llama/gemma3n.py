"""Gemma 3n. The core splits its four streams and its inputs for each layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spcore import Patch, Shard, Wrap


class SharedKeysWrap(Wrap):
    """Two layers leave their keys and values for the later ones in `shared_kv_states`. Those are split already."""

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        return super().split(shard, {name: value for name, value in arguments.items() if name != "shared_kv_states"})


def _embed_by_table(
    original: Callable[..., Tensor], self: Any, input_ids: Tensor | None = None, inputs_embeds: Tensor | None = None
) -> Tensor:
    """The model embeds the whole text as if it were image tokens, and again as audio tokens.

    There are only 128 of each. Embedding those and looking them up keeps no activations for each token of the text.
    """
    if input_ids is None or inputs_embeds is not None or input_ids.numel() <= self.vocab_size:
        return original(self, input_ids, inputs_embeds)
    ids = torch.arange(self.vocab_size, device=input_ids.device) + self.vocab_offset
    table = original(self, ids[None])[0]
    return torch.nn.functional.embedding(input_ids - self.vocab_offset, table)


EMBEDDER = Patch("transformers.models.gemma3n.modeling_gemma3n.Gemma3nMultimodalEmbedder.forward", _embed_by_table)
