"""Says how the last call was split."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import nn

from spcore.distributed import runs
from spcore.errors import SpcoreError
from spcore.model.report.plans import LayerPlan
from spcore.model.report.splits import TowerSplit
from spcore.model.report.whole import WholePart
from spcore.model.split.state import parallel_of


@dataclass(frozen=True)
class TowerPlan:
    """How one tower's last pass was split.

    Attributes:
        name: The tower's name in the model.
        plugin: The plugin that claimed it.
        tokens: Each rank's count.
        layers: The plan of each layer, by its index. Those that use an exchange of their own are left out.
        saved_tokens: With `share_prefixes`, how many more tokens the batch has than the ranks have computed.
        unshared: With `share_prefixes`, why the pass could not share any, if something has kept it from that.
        cross_bytes: For each layer with cross-attention, about what a rank sends for that, forward and backward.
    """

    name: str
    plugin: str
    tokens: tuple[int, ...]
    layers: dict[int, LayerPlan]
    saved_tokens: int = 0
    unshared: str = ""
    cross_bytes: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns. It is readable when printed.

    Attributes:
        ranks: The size of the group.
        towers: Those that have run split by token.
        sent_bytes: The tokens' traffic that this rank has really sent since `parallelize`.
        whole: What has run whole on every rank since then.
        splits: For each tower that has run, whether its last pass was split by token or by sample, or ran whole.
    """

    ranks: int
    towers: tuple[TowerPlan, ...]
    sent_bytes: int
    whole: tuple[WholePart, ...] = ()
    splits: tuple[TowerSplit, ...] = ()

    def __repr__(self) -> str:
        lines = []
        for tower in self.towers:
            share = _describe_range(min(tower.tokens), max(tower.tokens), " to ")
            lines.append(
                f"{tower.name} ({tower.plugin}): {sum(tower.tokens)} tokens, {share} on each of {self.ranks} ranks"
            )
            if tower.saved_tokens:
                given = sum(tower.tokens) + tower.saved_tokens
                lines.append(f"  shared prefixes save {tower.saved_tokens} of the batch's {given} tokens")
            if tower.unshared:
                lines.append(f"  unshared: {tower.unshared}")
            for plan in dict.fromkeys(tower.layers.values()):
                indices = [index for index, other in tower.layers.items() if other == plan]
                lines.append(f"  layers {_describe_indices(indices)}: {_describe_plan(plan)}")
            for sent in dict.fromkeys(tower.cross_bytes.values()):
                indices = [index for index, other in tower.cross_bytes.items() if other == sent]
                lines.append(f"  layers {_describe_indices(indices)}: cross-attention, {_describe_traffic(sent)}")
        for split in self.splits:
            if split.by == "sample":
                share = _describe_range(min(split.samples), max(split.samples), " to ")
                lines.append(
                    f"{split.name} ({split.plugin}): split by sample, {share} of {sum(split.samples)} "
                    f"on each of {self.ranks} ranks\n  not by token: {split.why}"
                )
        lines += [f"Whole on every rank: {part.what}. {part.why}" for part in self.whole]
        return "\n".join(lines)


def _describe_range(first: int, last: int, separator: str) -> str:
    return str(first) if first == last else f"{first}{separator}{last}"


def _describe_indices(indices: list[int]) -> str:
    """As in "0-2, 5"."""
    spans = runs.union((index, index + 1) for index in indices)
    return ", ".join(_describe_range(start, stop - 1, "-") for start, stop in spans)


def _describe_plan(plan: LayerPlan) -> str:
    how = f"hybrid (Ulysses over {plan.ulysses_size})" if plan.strategy == "hybrid" else plan.strategy
    if plan.latent:
        how += " on the latent"
    return (
        f"{how}, kernel {plan.kernel}, {_describe_traffic(plan.sent_bytes)}, "
        f"busiest rank {plan.imbalance:.2f}x the mean"
    )


def _describe_traffic(sent_bytes: int) -> str:
    return f"{sent_bytes / 2**20:.3g} MiB sent a rank and layer"


def explain(model: nn.Module) -> Explanation:
    """The plan of each tower's last split pass. It is readable when printed."""
    parallel = parallel_of(model)
    records = [tower.record for tower in parallel.towers if tower.record.tokens]
    splits = [encoder.last for encoder in parallel.encoders if encoder.last is not None and encoder.last.by != "token"]
    splits += [TowerSplit(record.tower, record.plugin, "token") for record in records]
    if not splits and not parallel.whole.parts:
        raise SpcoreError("The plan depends on the batch, and the model has not run split yet. Call it first.")
    towers = tuple(
        TowerPlan(
            record.tower,
            record.plugin,
            record.tokens,
            dict(record.layers),
            record.saved_tokens,
            record.unshared,
            dict(record.cross_bytes),
        )
        for record in records
    )
    return Explanation(
        parallel.group.size, towers, parallel.group.sent_bytes, tuple(parallel.whole.parts), tuple(splits)
    )
