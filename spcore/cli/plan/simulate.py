"""Simulates one rank's training step on fake tensors, to predict its memory and traffic.

The model's and spcore's own code runs, so every family and option is covered without a formula. Only the parts that
need values or hardware are replaced: the other ranks, and those in `stand_ins.py`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spcore.api.explain import Explanation, TowerPlan, explain
from spcore.api.parallelize import restore
from spcore.cli.measuring import train_step
from spcore.cli.media import PIXELS
from spcore.cli.plan.fake_tensors import FakeModel
from spcore.cli.plan.stand_ins import CountingOffload, NoGuard, SampledScans, select_kernel
from spcore.cli.plan.trace import Count, Recorder, Stage
from spcore.distributed.group import Group, Transfer
from spcore.kit.mixers.checked_scan import scan_runner
from spcore.model.entry.attach import Parts, attach
from spcore.model.split.offload import HostOffload
from spcore.model.split.state import Options, parallel_of


@dataclass(frozen=True)
class Simulation:
    """What one rank's step would take, besides the weights and their gradients.

    Attributes:
        stages: Of all the layers, in the order in which they run.
        plan: How the towers were split.
        pixel_bytes: The size of the batch's images and video, which is not part of any stage.
    """

    stages: list[Stage]
    plan: Explanation
    pixel_bytes: int

    @property
    def memory(self) -> int:
        """The peak of the activations, in bytes."""
        now = peak = 0
        for stage in self.stages:
            for span in stage.spans:
                peak = max(peak, now + span.rise)
                now += span.change
        return peak

    @property
    def offloaded(self) -> int:
        """The bytes that wait in host memory."""
        return self.total("offloaded")

    @property
    def sent(self) -> int:
        """The bytes that the rank sends to others of its group."""
        return self.total("local") + self.total("remote")

    def total(self, what: str) -> int:
        return round(sum(stage.tally[what] for stage in self.stages))


class ImaginaryGroup(Group):
    """One rank of a group whose other ranks agree with it and send nothing. What it sends is only counted."""

    def __init__(self, rank: int, size: int, ranks_per_host: int | None = None) -> None:
        super().__init__(None)
        self.rank = rank
        self.size = size
        ranks_per_node = ranks_per_host or size
        self.nodes = tuple(peer - peer % ranks_per_node for peer in range(size))  # each node goes by its first rank
        self.count: Count = lambda what, amount: None

    def transfer(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer:
        for peer, tensor in sends.items():
            self.sent_bytes += tensor.nbytes
            self.count("local" if self.nodes[peer] == self.nodes[self.rank] else "remote", tensor.nbytes)
        return Transfer(sent=[tensor.contiguous() for tensor in sends.values()])

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        return tensor

    def start_all_reduce_(self, tensor: Tensor) -> Transfer:
        return Transfer(sent=[tensor])

    def broadcast_(self, tensor: Tensor) -> Tensor:
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        return torch.stack([tensor] * self.size)

    def all_gather_objects(self, value: Any) -> list[Any]:
        return [value] * self.size


def simulate(
    model: FakeModel,
    batch: Mapping[str, Any],
    group: ImaginaryGroup,
    options: Mapping[str, Any],
    *,
    shortcuts: bool = True,
) -> Simulation:
    """Split the model with `parallelize`'s `options`, run one training step, and restore it.

    With `shortcuts`, three layers of each kind stand for all, and the start of a long recurrence for the whole.
    """
    recorder = Recorder(model, list(batch.values()))
    group.count = recorder.count
    parts = Parts(
        select_kernel=partial(select_kernel, recorder.count, model.on_cpu),
        guard_class=NoGuard,
        # On a CPU the copy stays in the rank's own memory, so it is really made, and counts towards the peak.
        offload=HostOffload() if model.on_cpu else CountingOffload(recorder.count),
    )
    # The gradients' averaging depends on how the weights are held, and is left to `memory.py`.
    unchecked = Options(check_inputs=False, check_weights=False, sync_gradients=False, **options)
    try:
        attach(model.module, group, unchecked, parts)
        towers = parallel_of(model.module).towers
        scans = SampledScans(model, recorder.count) if shortcuts else None
        with recorder.watching(towers, skip_layers=shortcuts), scan_runner.set_to(scans), recorder:
            train_step(model.module, batch)
        plan = explain(model.module)
        plans = tuple(_with_skipped_layers(tower, recorder.templates[tower.name]) for tower in plan.towers)
        pixel_bytes = sum(batch[name].nbytes for name in PIXELS.values() if name in batch)
        return Simulation(recorder.at_full_depth(), replace(plan, towers=plans), pixel_bytes)
    finally:
        restore(model.module)
        model.module.zero_grad(set_to_none=True)


def _with_skipped_layers(tower: TowerPlan, templates: Mapping[int, int]) -> TowerPlan:
    def filled_in(by_layer: dict[int, Any]) -> dict[int, Any]:
        skipped = {index: by_layer[template] for index, template in templates.items() if template in by_layer}
        return dict(sorted({**by_layer, **skipped}.items()))

    return replace(tower, layers=filled_in(tower.layers), cross_bytes=filled_in(tower.cross_bytes))
