"""A decoder with recurrent layers between its sparse ones, such as GLM-5-Next. spcore-recurrent splits those."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import spcore_recurrent
import transformers
from spcore_recurrent.wrap import RecurrentWrap
from torch import Tensor

from spcore import Forward, Mask, Patch, Tower, UnsupportedModelError, Wrap
from spcore_glm_dsa.masks import SparseWrap
from spcore_glm_dsa.patches import sparse_patches
from spcore_glm_dsa.stock import modeling_of


class _HybridWrap(SparseWrap, RecurrentWrap):
    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        given = arguments.get("attention_mask")
        # A recurrent layer gets a padding mask, or none. A running count has one more entry than there are tokens.
        is_padding = isinstance(given, Tensor) and given.ndim == 2 and given.shape[1] <= forward.shape[1]
        if given is None or is_padding:
            return RecurrentWrap.mask(self, forward, arguments)
        return super().mask(forward, arguments)


def hybrid_wrap(tower: Tower) -> Wrap:
    # In transformers 5.17, the indexer pools its keys in code that no patch reaches.
    if not hasattr(modeling_of(tower.module), "prepare_compression_groups"):
        raise UnsupportedModelError(
            f"spcore cannot split the indexer of {type(tower.module).__name__} as transformers "
            f"{transformers.__version__} writes it. Upgrade transformers to 5.27 or later."
        )
    return _HybridWrap()


def hybrid_patches(tower: Tower) -> list[Patch]:
    return sparse_patches(tower) + spcore_recurrent.patches(tower)
