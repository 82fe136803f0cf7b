"""Whether a tower was last split by token or by sample, or ran whole."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class TowerSplit:
    """What the ranks divided in one tower's last pass: an item of `Explanation.splits`.

    Attributes:
        name: The tower's name in the model.
        plugin: The plugin that claimed it.
        by: "token", "sample" (whole images or clips), or "whole" if every rank ran all of it.
        why: Why it was not split by token and, if it ran whole, why not by sample.
        samples: Each rank's count, if it was split by sample.
    """

    name: str
    plugin: str
    by: Literal["token", "sample", "whole"]
    why: str = ""
    samples: tuple[int, ...] = ()
