"""The plan that a tower last ran under, for the log and for `explain`."""

from __future__ import annotations

from dataclasses import dataclass, field

from spcore.attention.planning.planner import Plan
from spcore.distributed.layout import Layout
from spcore.log import get_logger

log = get_logger("spcore.plan")


@dataclass(frozen=True)
class LayerPlan:
    """How one layer's attention was exchanged: a value of `TowerPlan.layers`.

    Attributes:
        strategy: "ulysses", "ring" or "hybrid".
        ulysses_size: How many ranks share an all-to-all.
        latent: Whether the keys and values travelled in their compressed form.
        kernel: The kernel's name.
        sent_bytes: The mean over the ranks, for the forward and the backward pass of this layer.
        imbalance: The busiest rank's attention work over the mean.
    """

    strategy: str
    ulysses_size: int
    latent: bool
    kernel: str
    sent_bytes: int
    imbalance: float


@dataclass
class PlanRecord:
    """One tower's last pass: each rank's count of tokens, and the plan of each layer by its index.

    Attributes:
        saved_tokens: How many it has not computed, since they were in a shared prefix.
        unshared: Why it could not share prefixes, though it was to.
        cross_bytes: By the layer's index, what a rank sends for its cross-attention.
    """

    tower: str
    plugin: str
    rank: int
    tokens: tuple[int, ...] = ()
    layers: dict[int, LayerPlan] = field(default_factory=dict)
    saved_tokens: int = 0
    unshared: str = ""
    cross_bytes: dict[int, int] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    def start(self, layout: Layout) -> None:
        self.tokens = layout.counts
        self.layers = {}
        self.cross_bytes = {}
        self.saved_tokens = 0
        self.unshared = ""

    def note_unshared(self, why: str) -> None:
        self.unshared = why
        if why not in self._warned:
            self._warned.add(why)
            log.warning("runs_unshared", tower=self.tower, why=why)

    def note(self, layer: int, plan: Plan, kernel: str) -> None:
        cost = plan.estimate
        noted = LayerPlan(plan.strategy, cost.ulysses_size, cost.latent, kernel, round(cost.sent_bytes), cost.imbalance)
        if noted not in self.layers.values():
            log.debug(
                "planned",
                rank=self.rank,
                tower=self.tower,
                plugin=self.plugin,
                tokens=self.tokens[self.rank],
                strategy=noted.strategy,
                ulysses_size=noted.ulysses_size,
                kernel=kernel,
            )
        self.layers[layer] = noted
