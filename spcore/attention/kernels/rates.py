"""How fast a kernel is, for the planner."""

from __future__ import annotations

import math
from dataclasses import dataclass

from spcore.errors import SpcoreError


@dataclass(frozen=True)
class Rates:
    """How fast a kernel is, given as its optional `rates` attribute. The planner weighs this against communication.

    Without one, the planner assumes a typical fused kernel. On CPUs it is not read. All ranks go by the first rank's.

    Attributes:
        flops: Floating-point operations a second, on any tiles.
        dense_flops: The rate of a faster op that takes one full or causal tile a call; 0 if there is none.
        dense_call_seconds: What a tile on that op costs besides its arithmetic, forward and backward.
    """

    flops: float
    dense_flops: float = 0.0
    dense_call_seconds: float = 0.0

    def __post_init__(self) -> None:
        if not self.flops > 0 or not all(0 <= value < math.inf for value in vars(self).values()):
            raise SpcoreError(f"Invalid {self}. Give a positive `flops`, and no value that is negative or infinite.")
