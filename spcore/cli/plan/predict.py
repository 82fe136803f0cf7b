"""The figures of `spcore plan`, from simulations of single ranks."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import PreTrainedModel

from spcore.cli.limits import require_plan
from spcore.cli.media import PIXELS, media_tokens
from spcore.cli.output import Show, explained, refusing_out_of_memory
from spcore.cli.plan.building import RankModel, build
from spcore.cli.plan.fake_tensors import FakeModel, ValuesNeeded
from spcore.cli.plan.job import Job
from spcore.cli.plan.memory import Memory, Weight, list_weights, replay, resident_bytes
from spcore.cli.plan.search import longest
from spcore.cli.plan.simulate import ImaginaryGroup, Simulation, simulate
from spcore.cli.plan.timing import Hardware, Seconds, estimate
from spcore.cli.workload import Workload, is_language_model
from spcore.errors import SpcoreError

_MANY_DOCUMENTS = 4_000_000


@dataclass(frozen=True)
class Prediction:
    """One rank's step.

    Attributes:
        job: What it is for.
        simulation: The rank's activations and operations.
        weights: The rank's.
        hardware: The rates for the estimate of its time.
    """

    job: Job
    simulation: Simulation
    weights: dict[str, Weight]
    hardware: Hardware

    @cached_property
    def memory(self) -> Memory:
        return replay(self.simulation.stages, self.weights, self.job)

    @cached_property
    def seconds(self) -> Seconds:
        return estimate(self.simulation, self.weights.values(), self.job, self.hardware)


class Predictor:
    """Predicts a workload's training step, for any job and length. It keeps its models and simulations.

    Args:
        workload: The model and its batches.
        hardware: The rates for the estimates of time.
        show: Is told of each simulation.
        shortcuts: Those of `simulate`.
    """

    def __init__(self, workload: Workload, hardware: Hardware, show: Show, *, shortcuts: bool = True) -> None:
        self.workload = workload
        self.hardware = hardware
        self.show = show
        self.shortcuts = shortcuts
        self._models: dict[Hashable, tuple[RankModel, FakeModel]] = {}
        self._simulations: dict[tuple[Job, int, int], Simulation] = {}

    def module(self, job: Job) -> PreTrainedModel:
        return self._model(job)[0].module

    def lora_targets(self, job: Job) -> list[str]:
        return self._model(job)[0].lora_targets

    def resident_bytes(self, job: Job) -> int:
        """Those of a rank's weights and optimiser. This needs no simulation."""
        return sum(resident_bytes(list_weights(self._model(job)[0], job, layers=()).values(), job))

    def predict(self, job: Job, length: int, rank: int = 0) -> Prediction:
        if (job, length, rank) not in self._simulations:
            self._simulations[job, length, rank] = self._simulate(job, length, rank)
        return self._prediction(job, self._simulations[job, length, rank])

    def extremes(self, job: Job, length: int) -> dict[int, Prediction]:
        """The first and last ranks: the extremes of a causal layout, and of heads that are shared out unevenly."""
        return {rank: self.predict(job, length, rank) for rank in sorted({0, job.mesh.sequence - 1})}

    def guess_memory(self, known: Prediction, job: Job) -> int:
        """Without a simulation, from one with a smaller group. It errs low: some activations do not shrink."""
        weights = self._prediction(job, known.simulation).weights
        return replay(known.simulation.stages, weights, job, known.job.mesh.sequence / job.mesh.sequence).total

    def longest_length(self, job: Job, budget: int, start: int) -> int:
        """The longest sequence that fits `budget` bytes a rank, or 0. The search begins at the length `start`."""
        extremes = self.extremes(job, start)
        fullest = max(extremes, key=lambda rank: extremes[rank].memory.total)
        shortest = 2 * max(self.workload.documents, job.mesh.sequence)
        if self.workload.media is not None:
            shortest = max(shortest, media_tokens(self.module(job), self.workload.media) + 1)
        return longest(lambda length: self.predict(job, length, fullest).memory.total, budget, start, shortest)

    def _prediction(self, job: Job, simulation: Simulation) -> Prediction:
        layers = {stage.layer for stage in simulation.stages if stage.layer is not None}
        weights = list_weights(self._model(job)[0], job, layers)
        if sum(resident_bytes(weights.values(), job)) > sys.float_info.max:
            raise SpcoreError("--optimizer-states gives more bytes than a float can count. AdamW keeps 2.")
        return Prediction(job, simulation, weights, self.hardware)

    def _model(self, job: Job) -> tuple[RankModel, FakeModel]:
        mesh = job.mesh
        across_nodes = mesh.spans_nodes(mesh.tensor), mesh.spans_nodes(mesh.expert)
        precision = job.master_weights, job.uses_autocast
        key = (mesh.tensor, mesh.expert, across_nodes, precision, job.lora_rank, job.checkpointing, job.on_cpu)
        if key not in self._models:
            model = build(self.workload, job)
            self._models[key] = model, FakeModel(model.module, on_cpu=job.on_cpu)
        return self._models[key]

    def _simulate(self, job: Job, length: int, rank: int) -> Simulation:
        workload, mesh = self.workload, job.mesh
        model, fake = self._model(job)
        if is_language_model(model.module):
            # `batch` refuses more documents than half the tokens.
            require_plan(length, min(workload.documents, length // 2), workload.batch_size)
        batch = self._batch(fake, length)
        warning = (
            f", which takes minutes for {workload.documents:,} documents"
            if workload.documents > _MANY_DOCUMENTS
            else ""
        )
        self.show(f"Simulating {length:,} tokens on rank {rank} of {mesh.sequence}{warning}")

        name = workload.source.name
        remedy = "Measure a real step with `spcore bench`."
        out_of_memory = (
            "The plan itself ran out of memory: its masks and tiles are real. "
            "Use fewer --documents, or a shorter --length."
        )
        group = ImaginaryGroup(rank, mesh.sequence, max(mesh.ranks_per_host // mesh.tensor, 1))
        model.links.count = lambda what, amount: group.count(what, amount)
        with explained(f"Cannot simulate a step of {name}", remedy), refusing_out_of_memory(out_of_memory):
            try:
                with self._precision(job):
                    return simulate(fake, batch, group, job.options, shortcuts=self.shortcuts)
            except ValuesNeeded as error:
                raise SpcoreError(
                    f"Cannot plan {name}: it reads the values of its activations, and a plan knows only their "
                    f"shapes. {remedy}"
                ) from error

    def _batch(self, model: FakeModel, length: int) -> dict[str, Any]:
        batch = self.workload.batch(model.module, length)
        for name in PIXELS.values():
            # Lists of patches can be huge. Whole images stay real, since models look for blank ones among them.
            if self.workload.media is not None and name in batch and batch[name].ndim == 2:
                batch[name] = model.fake(batch[name])
        return batch

    def _precision(self, job: Job) -> AbstractContextManager[object]:
        if not job.uses_autocast:
            return nullcontext()
        return torch.autocast("cpu", getattr(torch, self.workload.dtype), cache_enabled=False)
