"""States whose terms have exponential weights. The last column is the logarithm of the others' common scale."""

from __future__ import annotations

import torch
from torch import Tensor


def advance(summary: Tensor, state: Tensor) -> Tensor:
    """The state after some tokens. Their `summary` is the state that they leave from zero, and one more column.

    That column is the logarithm of the factor by which an entering state decays.
    """
    added, added_scale, log_decay = summary.tensor_split([-2, -1], dim=-1)
    kept, kept_scale = state.tensor_split([-1], dim=-1)
    kept_scale = kept_scale + log_decay
    scale = torch.maximum(kept_scale, added_scale)
    terms = kept * torch.exp(kept_scale - scale) + added * torch.exp(added_scale - scale)
    return torch.cat([terms, scale], dim=-1)
