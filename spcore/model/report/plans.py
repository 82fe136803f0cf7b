"""The plan that a tower last ran under, for the log and for `explain`."""

from __future__ import annotations

from dataclasses import dataclass, field

from spcore.attention.planning.planner import Plan
from spcore.distributed.layout import Layout
from spcore.log import get_logger

log = get_logger("spcore.plan")


@dataclass(frozen=True)
class LayerPlan:
    """`sent_bytes` is the mean over ranks for one layer, forward and backward. `imbalance` is busiest over mean."""

    strategy: str
    ulysses_size: int
    latent: bool
    kernel: str
    sent_bytes: int
    imbalance: float


@dataclass
class Record:
    tower: str
    plugin: str
    rank: int
    tokens: tuple[int, ...] = ()
    layers: dict[int, LayerPlan] = field(default_factory=dict)

    def start(self, layout: Layout) -> None:
        self.tokens, self.layers = layout.counts, {}

    def note(self, layer: int, plan: Plan, kernel: str) -> None:
        cost = plan.estimate
        noted = LayerPlan(plan.strategy, cost.ulysses_size, cost.latent, kernel, round(cost.sent_bytes), cost.imbalance)
        if noted not in self.layers.values():
            fields = {"rank": self.rank, "tower": self.tower, "plugin": self.plugin, "tokens": self.tokens[self.rank]}
            log.debug("planned", **fields, strategy=noted.strategy, ulysses_size=noted.ulysses_size, kernel=kernel)
        self.layers[layer] = noted
