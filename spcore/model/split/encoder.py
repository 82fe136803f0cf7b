"""What a parallel model keeps for each tower that may be split by sample."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from spcore.kit.family import Tower
from spcore.model.discovery.towers import label_of
from spcore.model.report.splits import TowerSplit


@dataclass
class Encoder:
    """A plugin's `Tower` with `by_sample`. Unless it is `replicated`, the model also has a `SplitTower` for it.

    Attributes:
        spec: What the plugin declared.
        verdicts: What rehearsals and proofs have shown, for each form of call.
        last: How its last pass was split, for `explain`.
    """

    spec: Tower
    verdicts: dict[Hashable, Any] = field(default_factory=dict)
    last: TowerSplit | None = None

    @property
    def label(self) -> str:
        return label_of(self.spec)
