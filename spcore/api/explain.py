"""Says how the last call was split."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from spcore.distributed import runs
from spcore.errors import SpcoreError
from spcore.model.report.plans import LayerPlan
from spcore.model.report.whole import WholePart
from spcore.model.split.state import parallel_of


@dataclass(frozen=True)
class TowerPlan:
    """`tokens` has each rank's count. `layers` leaves out those that use an exchange of their own."""

    name: str
    plugin: str
    tokens: tuple[int, ...]
    layers: dict[int, LayerPlan]


@dataclass(frozen=True, repr=False)
class Explanation:
    """`sent_bytes` counts the tokens' traffic that this rank has really sent since `parallelize`.

    `whole` lists what has run whole on every rank since then.
    """

    ranks: int
    towers: tuple[TowerPlan, ...]
    sent_bytes: int
    whole: tuple[WholePart, ...] = ()

    def __repr__(self) -> str:
        lines = []
        for tower in self.towers:
            low, high = min(tower.tokens), max(tower.tokens)
            share = f"{low}" if low == high else f"{low} to {high}"
            lines.append(
                f"{tower.name} ({tower.plugin}): {sum(tower.tokens)} tokens, {share} on each of {self.ranks} ranks"
            )
            for plan in dict.fromkeys(tower.layers.values()):
                spans = runs.union((index, index + 1) for index, other in tower.layers.items() if other == plan)
                layers = ", ".join(f"{start}" if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in spans)
                how = f"hybrid (Ulysses over {plan.ulysses_size})" if plan.strategy == "hybrid" else plan.strategy
                lines.append(
                    f"  layers {layers}: {how}{' on the latent' * plan.latent}, kernel {plan.kernel}, "
                    f"{plan.sent_bytes / 2**20:.3g} MiB sent a rank and layer, "
                    f"busiest rank {plan.imbalance:.2f}x the mean"
                )
        lines += [f"Whole on every rank: {part.what}. {part.why}" for part in self.whole]
        return "\n".join(lines)


def explain(model: nn.Module) -> Explanation:
    """The plan of each tower's last split pass. It is readable when printed."""
    parallel = parallel_of(model)
    records = [tower.record for tower in parallel.towers if tower.record.tokens]
    if not records and not parallel.whole.parts:
        raise SpcoreError("The plan depends on the batch, and the model has not run split yet. Call it first.")
    towers = tuple(TowerPlan(r.tower, r.plugin, r.tokens, dict(r.layers)) for r in records)
    return Explanation(parallel.group.size, towers, parallel.group.sent_bytes, tuple(parallel.whole.parts))
