"""Adds the weights, their gradients and the buffers that move them to a simulation's activations.

This part is a model, and no simulation: it follows what FSDP2, DDP and spcore's own averaging allocate, stage by stage.
FSDP2's units are those that transformers and accelerate make: each layer, each layer's divided experts, the embedding,
the head, and the root with all the rest.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from spcore.cli.plan.building import RankModel, planned_modules
from spcore.cli.plan.job import Job
from spcore.cli.plan.trace import Stage
from spcore.distributed.averaging import buckets

_FLOAT32 = 4
_EMBEDDING, _HEAD, _ROOT = "the embedding", "the head", "the root"  # units; the others go by their modules' names
_OUTSIDE = "outside FSDP2"


@dataclass(frozen=True)
class Weight:
    """One parameter of a rank's model.

    Attributes:
        unit: The name of those that are gathered and reduced together with it.
        size: Its number of values, as the model computes with it, and with FSDP2's padding.
        replicas: How many ranks compute with these same values.
        shards: Among how many ranks they are divided between uses.
        used_bytes: Of a value, as the model holds it in a step.
        stored_bytes: Of a value, as the optimiser updates it.
    """

    unit: str
    size: int
    replicas: int
    shards: int
    used_bytes: int
    stored_bytes: int
    trained: bool

    @property
    def stored(self) -> int:
        return self.size // self.shards * self.stored_bytes

    @property
    def used(self) -> int:
        return self.size * self.used_bytes


class Parts(NamedTuple):
    """The bytes that come and go in a step.

    Attributes:
        gradients: The rank's own, which the optimiser reads.
        activations: All that the model and spcore allocate in the two passes.
        buffers: Gathered weights, gradients before their reduction, and what the wrappers send and receive.
    """

    gradients: int
    activations: int
    buffers: int


@dataclass(frozen=True)
class Memory:
    """One rank's bytes.

    Attributes:
        at_peak: The parts at the moment when their sum is largest.
        at_most: Each part at its own largest.
    """

    weights: int
    optimizer: int
    at_peak: Parts
    at_most: Parts

    @property
    def step(self) -> int:
        return sum(self.at_peak)

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.step


def list_weights(model: RankModel, job: Job, layers: Iterable[str]) -> dict[str, Weight]:
    """By name. `layers` names those of all the towers."""
    mesh, module = job.mesh, model.module
    names = {part: name for name, part in module.named_modules()}
    sharded_layers = [module.get_submodule(name) for name in layers]
    if mesh.needs_distributed_config:  # transformers leaves what its plan does not name to the root
        planned = planned_modules(module, "fsdp")
        sharded_layers = [layer for layer in sharded_layers if layer in planned]

    # A later entry wins: a tied embedding belongs to the head, and the experts are taken out of their layers.
    units: list[tuple[nn.Module | None, str]] = []
    if module.get_output_embeddings() is not None:
        units += [(module.get_input_embeddings(), _EMBEDDING), (module.get_output_embeddings(), _HEAD)]
    units += [(part, names[part]) for part in (*sharded_layers, *model.experts)]
    unit_of = {parameter: unit for part, unit in units if part is not None for parameter in part.parameters()}
    expert_units = {names[experts] for experts in model.experts}

    weights = {}
    for name, parameter in module.named_parameters():
        unit = unit_of.get(parameter, _ROOT)
        replicas = mesh.devices // mesh.expert if unit in expert_units else mesh.replicas
        if job.lora_rank and parameter.requires_grad and mesh.needs_distributed_config:
            unit = _OUTSIDE  # adapters are added after the model has been sharded
        shards = replicas if mesh.is_sharded and unit != _OUTSIDE else 1
        rows, *others = parameter.shape or (1,)
        weights[name] = Weight(
            unit=unit,
            size=math.ceil(rows / shards) * shards * math.prod(others),
            replicas=replicas,
            shards=shards,
            used_bytes=parameter.element_size(),
            stored_bytes=_FLOAT32 if job.master_weights and parameter.requires_grad else parameter.element_size(),
            trained=parameter.requires_grad,
        )
    return weights


def resident_bytes(weights: Iterable[Weight], job: Job) -> tuple[int, int]:
    """Those of the weights, and of the optimiser's states."""
    weights = list(weights)
    trained = sum(weight.stored for weight in weights if weight.trained)
    return sum(weight.stored for weight in weights), trained * job.optimizer_states


def replay(stages: Sequence[Stage], weights: dict[str, Weight], job: Job, scale: float = 1.0) -> Memory:
    """The memory of a step in which the activations are `scale` times those of the stages."""
    ledger = _Ledger()
    holder = _Sharded(ledger, weights, job) if job.mesh.is_sharded else _Whole(ledger, weights, job)
    last_forward = [stage for stage in stages if not stage.backward][-1]
    for stage in stages:
        holder.before(stage, runs_head=stage is last_forward)
        for span in stage.spans:
            ledger.add(activations=round(span.rise * scale))
            ledger.add(activations=round(span.change * scale) - round(span.rise * scale))
            if span.gradient is not None:
                weight = weights[span.gradient]
                if job.mesh.tensor > 1 and weight.unit == _EMBEDDING:  # torch computes it for the whole vocabulary
                    ledger.borrow((job.mesh.tensor + 1) * weight.used)
                holder.gradient(weight)
        holder.after(stage)
    holder.finish()
    return Memory(*resident_bytes(weights.values(), job), ledger.at_peak, ledger.at_most)


class _Ledger:
    def __init__(self) -> None:
        self.now = self.at_peak = self.at_most = Parts(0, 0, 0)

    def add(self, *, gradients: int = 0, activations: int = 0, buffers: int = 0) -> None:
        now = self.now = Parts(
            self.now.gradients + gradients, self.now.activations + activations, self.now.buffers + buffers
        )
        self.at_most = Parts(*map(max, self.at_most, now))
        self.at_peak = max(self.at_peak, now, key=sum)

    def borrow(self, size: int) -> None:
        """A buffer that is freed at once."""
        self.add(buffers=size)
        self.add(buffers=-size)


def _by_unit(weights: Iterable[Weight]) -> dict[str | None, list[Weight]]:
    units: dict[str | None, list[Weight]] = defaultdict(list)
    for weight in weights:
        units[weight.unit].append(weight)
    return units


class _Whole:
    """Every rank holds all of its weights. With one group, spcore averages the gradients; with more, DDP does."""

    def __init__(self, ledger: _Ledger, weights: dict[str, Weight], job: Job) -> None:
        self._ledger = ledger
        self._trained = _by_unit(weight for weight in weights.values() if weight.trained)
        self._spcore_averages = job.mesh.data == 1 and job.mesh.sequence > 1
        self._in_flight = 0
        # Autocast keeps its copy of each trained weight until the forward pass ends. The simulation has only the
        # copies that are saved for the backward pass.
        self._keeps_casts = job.uses_autocast and job.checkpointing
        self._casts = 0
        if job.mesh.data > 1:  # DDP's buckets
            ledger.add(buffers=sum(weight.used for weight in weights.values() if weight.trained))

    def before(self, stage: Stage, *, runs_head: bool) -> None:
        casts = 0
        if self._keeps_casts and not stage.backward:
            casts = self._casts + sum(weight.used // 2 for weight in self._trained.get(stage.layer, ()))
        self._ledger.add(buffers=casts - self._casts)
        self._casts = casts

    def gradient(self, weight: Weight) -> None:
        self._ledger.add(gradients=weight.stored)

    def after(self, stage: Stage) -> None:
        if self._spcore_averages and stage.backward and stage.layer is not None:
            in_flight = sum(weight.size * _FLOAT32 for weight in self._trained.get(stage.layer, ()))
            self._ledger.add(buffers=in_flight - self._in_flight)
            self._in_flight = in_flight

    def finish(self) -> None:
        self._ledger.add(buffers=-self._in_flight)
        if self._spcore_averages:
            rest = [weight for unit in (_EMBEDDING, _HEAD, _ROOT) for weight in self._trained.get(unit, ())]
            self._ledger.borrow(_averaging_bytes(rest))


def _averaging_bytes(weights: list[Weight]) -> int:
    """spcore joins the gradients of a bucket, and sums them in float32."""
    dtypes = {2: torch.bfloat16, _FLOAT32: torch.float32}
    most = 0
    for bucket in buckets(
        torch.empty(weight.size, dtype=dtypes[weight.used_bytes], device="meta") for weight in weights
    ):
        size = sum(grad.numel() for grad in bucket)
        joined = size * bucket[0].element_size() if len(bucket) > 1 else 0
        widened = size * _FLOAT32 if bucket[0].element_size() < _FLOAT32 else 0
        most = max(most, joined + widened)
    return most


class _Sharded:
    """FSDP2, with its default prefetching."""

    def __init__(self, ledger: _Ledger, weights: dict[str, Weight], job: Job) -> None:
        self._ledger = ledger
        self._on_cpu = job.on_cpu
        self._units = _by_unit(weights.values())
        self._gathered: set[str] = set()
        self._receiving: dict[str, int] = {}  # the all-gathers' buffers
        self._reducing = 0  # the last reduce-scatter's input, which is kept until the next
        self._arrived: dict[str, list[Weight]] = defaultdict(list)  # the unsharded gradients
        self._finished: list[str] = []  # in the order in which their forward passes ended
        self._in_backward = False
        self._is_tied = _EMBEDDING not in self._units
        for unit in (_ROOT, _HEAD if self._is_tied else _EMBEDDING):
            self._gather_for_forward(unit)

    def before(self, stage: Stage, *, runs_head: bool) -> None:
        if runs_head:
            self._gather_for_forward(_HEAD)
        elif not stage.backward and stage.layer is not None:
            self._end_forward(_EMBEDDING)
            for unit in self._units_in(stage.layer):
                self._gather_for_forward(unit)
        elif stage.backward and not self._in_backward:
            self._in_backward = True
            self._free_receiving()
            self._prefetch()
        elif stage.layer is not None:
            if not self._is_tied:
                self._reduce(_HEAD)
            for unit in self._units_in(stage.layer):
                self._gather_for_backward(unit)
        elif stage.backward and self._finished == [_EMBEDDING]:
            self._gather_for_backward(_EMBEDDING)

    def gradient(self, weight: Weight) -> None:
        if weight.unit == _OUTSIDE:
            self._ledger.add(gradients=weight.stored)
            return
        self._ledger.add(buffers=weight.used)
        self._arrived[weight.unit].append(weight)
        is_complete = len(self._arrived[weight.unit]) == len(self._units[weight.unit])
        if is_complete and weight.unit not in (_EMBEDDING, _HEAD, _ROOT):  # the experts' comes before their layer's
            self._reduce(weight.unit)

    def after(self, stage: Stage) -> None:
        for unit in reversed(self._units_in(stage.layer)):
            if stage.backward:
                self._reduce(unit)
            else:
                self._end_forward(unit)

    def finish(self) -> None:
        for unit in (_ROOT, _EMBEDDING, _HEAD):
            self._reduce(unit)

    def _units_in(self, layer: str | None) -> list[str]:
        """The layer's own, and then its experts'."""
        return [unit for unit in self._units if unit and f"{unit}.".startswith(f"{layer}.")]

    def _size(self, unit: str) -> int:
        return sum(weight.used for weight in self._units[unit])

    def _receive(self, unit: str) -> None:
        if unit not in self._receiving and self._units[unit][0].shards > 1:
            self._receiving[unit] = self._size(unit)
            self._ledger.add(buffers=self._size(unit))
            self._borrow_for_gloo(self._size(unit))

    def _free_receiving(self, *, but: str | None = None) -> None:
        for unit in [unit for unit in self._receiving if unit != but]:
            self._ledger.add(buffers=-self._receiving.pop(unit))

    def _borrow_for_gloo(self, size: int) -> None:
        if self._on_cpu:  # its collectives work on a copy
            self._ledger.borrow(size)

    def _gather_for_forward(self, unit: str) -> None:
        """The buffer is kept until the next unit's has arrived."""
        if unit in self._units and unit not in self._gathered:
            self._receive(unit)
            self._free_receiving(but=unit)
            self._gathered.add(unit)
            self._ledger.add(buffers=self._size(unit))

    def _end_forward(self, unit: str) -> None:
        if unit in self._gathered:
            self._release(unit)
            self._finished.append(unit)

    def _gather_for_backward(self, unit: str) -> None:
        self._receive(unit)
        self._gathered.add(unit)
        self._ledger.add(buffers=self._size(unit))
        self._free_receiving()
        if unit in self._finished:
            del self._finished[len(self._finished) - 1 - self._finished[::-1].index(unit) :]
        self._prefetch()

    def _prefetch(self) -> None:
        if self._finished:
            self._receive(self._finished[-1])

    def _release(self, unit: str) -> None:
        self._gathered.remove(unit)
        self._ledger.add(buffers=-self._size(unit))

    def _reduce(self, unit: str) -> None:
        if unit not in self._gathered:
            return
        self._release(unit)
        arrived = self._arrived.pop(unit, [])
        reducing = sum(weight.size * weight.stored_bytes for weight in arrived)
        self._ledger.add(buffers=reducing - self._reducing)
        self._reducing = reducing
        self._ledger.add(buffers=-sum(weight.used for weight in arrived))
        self._ledger.add(gradients=sum(weight.stored for weight in arrived))
        if arrived and arrived[0].shards > 1:
            self._borrow_for_gloo(reducing)
