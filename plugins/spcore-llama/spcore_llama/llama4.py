"""Llama 4 goes by a token's index in its row in two places: for its chunks of attention, and to scale queries.

Neither reads `position_ids`. Here both count from the start of the token's document.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spcore import Forward, Mask, Patch, Shard, SpcoreError, Wrap, current_shard

# Keys in `Forward.memo`.
_OFFSETS = (__name__, "offsets")
_CHUNKS = (__name__, "chunks")
_FIRST_MASK = (__name__, "the first layer's mask")


class DecoderWrap(Wrap):
    """Starts the chunks afresh in each packed document, and works out each token's index for `_attend`."""

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        batch_size, _ = forward.shape
        is_callers_mask = not forward.masks
        if len(forward.documents) == batch_size or is_callers_mask or not _is_chunked(forward, arguments):
            return None
        if _CHUNKS not in forward.memo:
            _refuse_gaps_in_positions(forward)
            forward.memo[_CHUNKS] = _chunks_of_documents(forward)
        mask: Mask = forward.memo[_CHUNKS]
        return mask

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        memo = shard.forward.memo
        if _OFFSETS not in memo:  # outside the layer, so that a checkpoint's recomputation runs the same operations
            indices = _indices_in_documents(shard, arguments["position_embeddings"].device)
            memo[_OFFSETS] = indices - torch.arange(len(indices), device=indices.device)
        return super().split(shard, arguments)


class VisionWrap(Wrap):
    """The rotary table is `[patches, 1, size]`, and serves all images."""

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        return {"freqs_ci": shard.split(arguments["freqs_ci"][None])[0]}


def _is_chunked(forward: Forward, arguments: Mapping[str, Any]) -> bool:
    """A layer's arguments do not name its type. But there are only two types, and each has one mask."""
    given = id(arguments["attention_mask"])
    is_like_first = given == forward.memo.setdefault(_FIRST_MASK, given)
    first_is_chunked = forward.tower.module.config.layer_types[0] == "chunked_attention"
    return bool(first_is_chunked if is_like_first else not first_is_chunked)


def _refuse_gaps_in_positions(forward: Forward) -> None:
    """Without a 2-D mask, transformers starts a document at every gap, and spcore only where positions go back."""
    positions = forward.arguments.get("position_ids")
    if forward.real_tokens is not None or positions is None:
        return
    has_gap_before = np.zeros(forward.shape, dtype=bool)
    has_gap_before[:, 1:] = np.diff(positions.cpu().numpy()) != 1
    has_gap_before.flat[_starts(forward)] = False
    if has_gap_before.any():
        raise SpcoreError(
            "The position_ids of a packed document do not rise by one, so Llama 4's chunks of attention are unclear. "
            "Start each document at 0. To keep the gaps inside the documents, also pass an attention_mask of ones."
        )


def _starts(forward: Forward) -> np.ndarray:
    starts: np.ndarray = forward.documents.cumsum() - forward.documents
    return starts


def _chunks_of_documents(forward: Forward) -> Mask:
    """As in a row of its own, a document's first chunk begins at its first real token."""
    causal = forward.default_mask(causal=True)
    origins = _starts(forward)
    if forward.real_tokens is not None:
        real = np.r_[np.flatnonzero(forward.real_tokens.cpu().numpy()), len(causal)]
        origins = real[np.searchsorted(real, origins)]
    queries = np.arange(len(causal))
    places = (queries - np.repeat(origins, forward.documents)) % forward.tower.module.config.attention_chunk_size
    chunks = Mask(np.maximum(causal.lo, queries - places), causal.hi)
    return chunks if forward.real_tokens is None else chunks.with_keys(forward.real_tokens)


def _indices_in_documents(shard: Shard, device: torch.device) -> Tensor:
    """For each of the shard's tokens, how many come before it. As in the stock model, padding counts."""
    forward = shard.forward
    batch_size, length = forward.shape
    tokens = shard.layout.tokens(device)
    if len(forward.documents) == batch_size:
        return tokens % (length - forward.past) + forward.past
    starts = torch.from_numpy(_starts(forward)).to(device, non_blocking=True)
    return tokens - starts[torch.searchsorted(starts, tokens, right=True) - 1]


@dataclass(frozen=True)
class _EmptyCache:
    """The attention module adds a cache's length to `arange(n)`. This one has another length for each token."""

    offsets: Tensor

    def get_seq_length(self, layer_idx: int) -> Tensor:
        return self.offsets

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def _scales_queries(attention: Any) -> bool:
    return bool(attention.attn_temperature_tuning and not attention.use_rope)


def _attend(original: Callable[..., Any], self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A split layer is given no cache, so that argument is free to carry the tokens' indices."""
    if _scales_queries(self):
        name = "cache" if "cache" in kwargs else "past_key_values"  # the latter in transformers 5.17
        kwargs[name] = _EmptyCache(current_shard().forward.memo[_OFFSETS])
    return original(self, *args, **kwargs)


def _attend_unscaled(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """For the guard, which then proves all of the module but the scale."""
    tuning, self.attn_temperature_tuning = self.attn_temperature_tuning, False
    try:
        return original(self, *args, **kwargs)
    finally:
        self.attn_temperature_tuning = tuning


ATTENTION = Patch(
    "transformers.models.llama4.modeling_llama4.Llama4TextAttention.forward", _attend, stand_in=_attend_unscaled
)
