"""The figures of `spcore plan`, from simulations of single ranks."""

from __future__ import annotations

import sys
from dataclasses import asdict
from typing import Any

from spcore.api.explain import Explanation, TowerPlan
from spcore.cli.limits import require_plan
from spcore.cli.output import Show, explained, refusing_out_of_memory
from spcore.cli.plan.fake_tensors import FakeModel, ValuesNeeded
from spcore.cli.plan.search import longest
from spcore.cli.plan.simulate import ImaginaryGroup, Simulation, simulate
from spcore.cli.workload import Workload, is_language_model
from spcore.errors import SpcoreError

_MANY_DOCUMENTS = 4_000_000


class Predictor:
    """Predicts a workload's training step on a group of ranks, at any length.

    Args:
        workload: The model and its batches.
        ranks: The size of the group.
        ranks_per_node: How many consecutive ranks share a node.
        on_cpu: The ranks run on CPUs, and not on accelerators.
        optimizer_states: How many copies of the weights the optimiser keeps.
        options: For `parallelize`.
        show: Is told of each simulation.
    """

    def __init__(
        self,
        workload: Workload,
        *,
        ranks: int,
        ranks_per_node: int,
        on_cpu: bool,
        optimizer_states: int,
        options: dict[str, Any],
        show: Show,
    ) -> None:
        self.workload = workload
        self.ranks = ranks
        self.ranks_per_node = ranks_per_node
        self.options = options
        self.show = show
        self.model = FakeModel(workload.model("meta"), on_cpu=on_cpu)
        self.weight_bytes = sum(weight.numel() * weight.element_size() for weight in self.model.module.parameters())
        self.optimizer_bytes = self.weight_bytes * optimizer_states
        if self.weight_bytes + self.optimizer_bytes > sys.float_info.max:
            raise SpcoreError("--optimizer-states gives more bytes than a float can count. AdamW keeps 2.")
        # The first and last ranks hold the extremes of a causal layout, and of heads that are shared out unevenly.
        self._extreme_ranks = sorted({0, ranks - 1})
        self._simulations: dict[tuple[int, int], Simulation] = {}

    def plan(self, length: int) -> Explanation:
        """How each tower and layer would be split."""
        return self._simulate(length, rank=0).plan

    def figures(self, length: int) -> dict[str, Any]:
        """The report's entries for one step. Each number is that of the rank where it is largest."""
        steps = [self._simulate(length, rank) for rank in self._extreme_ranks]
        peak = max(step.memory for step in steps)
        return {
            "towers": [_describe_tower(tower) for tower in self.plan(length).towers],
            "sent_bytes": max(step.plan.sent_bytes for step in steps),
            "memory_bytes": {
                "weights": self.weight_bytes,
                "optimizer": self.optimizer_bytes,
                "step": peak,
                "total": self.weight_bytes + self.optimizer_bytes + peak,
            },
            "offloaded_bytes": max(step.offloaded for step in steps),
        }

    def longest_length(self, budget: int, start: int) -> int:
        """The longest sequence that fits `budget` bytes a rank, or 0. The search begins at the length `start`."""
        fullest = max(self._extreme_ranks, key=lambda rank: self._simulate(start, rank).memory)

        def total_memory(length: int) -> int:
            return self.weight_bytes + self.optimizer_bytes + self._simulate(length, fullest).memory

        shortest = 2 * max(self.workload.documents, self.ranks)
        return longest(total_memory, budget, start, shortest)

    def _simulate(self, length: int, rank: int) -> Simulation:
        if (length, rank) not in self._simulations:
            self._simulations[length, rank] = self._run_simulation(length, rank)
        return self._simulations[length, rank]

    def _run_simulation(self, length: int, rank: int) -> Simulation:
        documents = self.workload.documents
        if is_language_model(self.model.module):
            require_plan(length, min(documents, length // 2))  # `batch` refuses more documents than that
        batch = self.workload.batch(self.model.module, length)
        warning = f", which takes minutes for {documents:,} documents" if documents > _MANY_DOCUMENTS else ""
        self.show(f"Simulating {length:,} tokens on rank {rank}{warning}")

        name = self.workload.source.name
        remedy = "Measure a real step with `spcore bench`."
        out_of_memory = (
            "The plan itself ran out of memory: its masks and tiles are real. "
            "Use fewer --documents, or a shorter --length."
        )
        with explained(f"Cannot simulate a step of {name}", remedy), refusing_out_of_memory(out_of_memory):
            group = ImaginaryGroup(rank, self.ranks, self.ranks_per_node)
            try:
                return simulate(self.model, batch, group, self.options)
            except ValuesNeeded as error:
                raise SpcoreError(
                    f"Cannot plan {name}: it reads the values of its activations, and a plan knows only their "
                    f"shapes. {remedy}"
                ) from error


def _describe_tower(tower: TowerPlan) -> dict[str, Any]:
    """Layers that have the same plan share an entry."""
    attention = []
    for plan in dict.fromkeys(tower.layers.values()):
        layers = [index for index, layer_plan in tower.layers.items() if layer_plan == plan]
        entry = {"layers": layers, **asdict(plan)}
        del entry["kernel"]  # the simulation's own, which says nothing about a real run
        attention.append(entry)
    return {"name": tower.name, "tokens": list(tower.tokens), "attention": attention}
