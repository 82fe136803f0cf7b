"""How fast a kernel is, for the planner."""

from __future__ import annotations

import math
from dataclasses import dataclass

from spcore.errors import SpcoreError


@dataclass(frozen=True)
class Rates:
    """A kernel's optional `rates` attribute. Without one, the planner assumes a typical fused kernel.

    flops: floating-point operations a second, on any tiles.
    dense_flops: the rate of a faster op that takes one full or causal tile a call; 0 if there is none.
    dense_call_seconds: what a tile on that op costs besides its arithmetic, forward and backward.
    """

    flops: float
    dense_flops: float = 0.0
    dense_call_seconds: float = 0.0

    def __post_init__(self) -> None:
        if not self.flops > 0 or not all(0 <= value < math.inf for value in vars(self).values()):
            raise SpcoreError(f"Invalid {self}. Give a positive `flops`, and no value that is negative or infinite.")
