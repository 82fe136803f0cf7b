"""The embedding of each token's last few ids. It is a causal function of a short window, as a convolution is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import spcore


@torch.compiler.disable
def ngram_embedding(
    original: Callable[..., Tensor], module: Any, input_ids: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Around the n-gram embedding's `forward`: `[1, n]` -> `[1, n, size]`.

    Stock puts EOS before a document's first token, and a halo has zeros there. So the ids travel less EOS.
    """
    eos = module.eos_token_id
    kwargs.pop("seq_idx", None)  # the halos keep the documents apart

    def embed(sequence: Tensor) -> Tensor:
        return original(module, sequence[:, 0] + eos, *args, **kwargs).mT

    local = input_ids.long().T - eos
    return spcore.causal_convolution(spcore.current_shard(), embed, local, halo=module.context_len)[None]
