"""The arguments of layers with a recognised mixer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from spcore_generic.wrap import GenericWrap, structure_refusal
from torch import Tensor

from spcore import Forward, Mask, Shard, SpcoreError, Tower, UnsupportedModelError, Wrap


class RecurrentWrap(Wrap):
    """Checks `seq_idx` once a pass, and cuts the cached tokens off a padding mask."""

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        seq_idx = arguments.get("seq_idx")
        if seq_idx is not None and RecurrentWrap not in forward.memo:
            _check_documents_agree(forward, seq_idx)
            forward.memo[RecurrentWrap] = True
        return super().mask(forward, arguments)

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        forward = shard.forward
        padding = arguments.get("attention_mask")
        if forward.past and isinstance(padding, Tensor) and padding.shape == forward.shape:
            arguments = {**arguments, "attention_mask": padding[:, forward.past :]}
        return super().split(shard, arguments)


class _FallbackWrap(RecurrentWrap, GenericWrap):
    """For a tower that no plugin knows by name, whose other arguments may be anything."""


def fallback_wrap(tower: Tower) -> Wrap:
    refusal = structure_refusal(tower)
    if refusal is not None:
        raise UnsupportedModelError(refusal)
    return _FallbackWrap()


def _check_documents_agree(forward: Forward, seq_idx: Tensor) -> None:
    """Stock's fused convolution takes the documents from `seq_idx`, so it must mark none that spcore does not know."""
    changes = seq_idx.diff(dim=-1, prepend=seq_idx[..., :1] - 1)  # not zero at the first token of a document
    starts = changes.expand(forward.shape[0], -1).flatten().nonzero()
    known_starts = np.concatenate([[0], np.cumsum(forward.documents - forward.past)])
    if not np.isin(starts.cpu().numpy(), known_starts).all():
        raise SpcoreError(
            "seq_idx marks documents that neither position_ids nor cu_seq_lens_q marks. "
            "Restart position_ids at each document."
        )
