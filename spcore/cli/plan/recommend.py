"""Chooses a mesh and options for a number of devices and their memory, in few tries: each one is a simulation."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from spcore.cli.options import MAX_RANKS
from spcore.cli.plan.building import count_experts, most_tensor_ranks
from spcore.cli.plan.job import Job, Mesh
from spcore.cli.plan.predict import Prediction, Predictor
from spcore.model.split.chunked_mlp import find_mlps

USABLE = 0.9  # of a device's memory; the rest is for the allocator's gaps and the libraries' buffers
_AMPLE_TOKENS = 8192  # with so many, a rank computes for longer than the weights travel
_MUCH_WAITING = 0.1  # of a step
_KEPT_IN_A_LAYER = 8  # hidden states that wait for the backward pass at least, without checkpointing


@dataclass(frozen=True)
class Recommendation:
    """The fastest job that was found to fit, or else the leanest.

    Attributes:
        job: That job.
        fits: Whether it is within the devices' memory.
        enough_devices: If it is not: a number of devices on which a job does fit, if there is one.
    """

    job: Job
    fits: bool
    enough_devices: int | None = None


def recommend(predictor: Predictor, asked: Job, devices: int, memory: int, length: int) -> Recommendation:
    """`asked` has the options that must be kept. Its tensor and expert sizes are kept if they are above 1."""
    found = _recommend(_Search(predictor, length, int(USABLE * memory), on_last_rank=False), asked, devices, memory)
    extremes = predictor.extremes(found.job, length).values()
    if found.fits and max(rank.memory.total for rank in extremes) > memory:  # the last rank is much the fuller
        return _recommend(_Search(predictor, length, int(USABLE * memory), on_last_rank=True), asked, devices, memory)
    return found


def _recommend(search: _Search, asked: Job, devices: int, memory: int) -> Recommendation:
    tried = []
    for widest in _widest_jobs(search.predictor, asked, devices):
        found = search.fastest(widest)
        if found is not None:
            return Recommendation(found.job, fits=True)
        tried.append(search.leanest(widest))
        if tried[-1].memory.at_most.activations > memory:  # the other jobs only shrink the gathered weights
            break

    leanest = min(tried, key=lambda prediction: prediction.memory.total)
    if leanest.memory.total <= memory:
        return Recommendation(leanest.job, fits=True)
    return Recommendation(leanest.job, fits=False, enough_devices=search.enough_devices(leanest))


def _widest_jobs(predictor: Predictor, asked: Job, devices: int) -> Iterator[Job]:
    """Jobs in which all devices share one sequence: first the one with the least traffic, then the leanest."""
    host = math.gcd(devices, asked.mesh.ranks_per_host)
    model = predictor.module(replace(asked, mesh=Mesh(sequence=1)))
    experts = count_experts(model)

    def divided(tensor: int, most_expert: int) -> Job:
        expert = asked.mesh.expert if asked.mesh.expert > 1 else math.gcd(experts or 1, most_expert)
        if asked.mesh.expert == 1 and expert % tensor:
            expert = 1
        mesh = replace(asked.mesh, sequence=devices // tensor, tensor=tensor, expert=expert, shard_weights=True)
        # With a balancing loss, every rank would otherwise gather all the router logits.
        return replace(asked, mesh=mesh, gather_outputs=asked.gather_outputs and expert == 1)

    tensor = asked.mesh.tensor
    jobs = [divided(tensor, host), divided(tensor, devices)]
    if tensor == 1 and not experts:  # only this shrinks a gathered dense layer
        jobs.append(divided(math.gcd(most_tensor_ranks(model), host), devices))
    yield from dict.fromkeys(jobs)


class _Search:
    """`room` is the bytes that a job may take. Only the first rank of a group is simulated, or only the last."""

    def __init__(self, predictor: Predictor, length: int, room: int, *, on_last_rank: bool) -> None:
        self.predictor = predictor
        self._length = length
        self._room = room
        self._on_last_rank = on_last_rank
        self._tokens = length * predictor.workload.batch_size

    def fastest(self, widest: Job) -> Prediction | None:
        """Among the jobs that differ from `widest` in their sequence size and their savings."""
        ranks = widest.mesh.sequence
        sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
        start = max(size for size in sizes if size == 1 or self._tokens // size >= _AMPLE_TOKENS)
        smaller, larger = [size for size in sizes if size < start], [size for size in sizes if size > start]
        savings = self._savings(widest)

        best = self._first_that_fits(savings, start)
        if best is None:
            if self.leanest(widest).memory.total > self._room:
                return None
            return next(filter(None, (self._first_that_fits(savings, size) for size in larger)), None)

        # A smaller group sends less. A larger one may do without checkpointing, the one saving that costs much time.
        if smaller and best.seconds.waiting > _MUCH_WAITING * best.seconds.total:
            return _faster(best, self._first_that_fits([best.job], smaller[-1]))
        if larger and best.job.checkpointing:
            return _faster(best, self._first_that_fits(savings[:1], larger[0]))
        return best

    def leanest(self, widest: Job) -> Prediction:
        return self._predict(self._savings(widest)[-1])

    def enough_devices(self, leanest: Prediction) -> int | None:
        """Doubles the group. Only a size that a guess leaves hope for is simulated."""
        known, mesh = leanest, leanest.job.mesh
        while 2 * mesh.devices <= MAX_RANKS:
            mesh = replace(mesh, sequence=2 * mesh.sequence)
            job = replace(leanest.job, mesh=mesh)
            if self.predictor.guess_memory(known, job) <= self._room:
                known = self._predict(job)
                if known.memory.total <= self._room:
                    return mesh.devices
        return None

    def _predict(self, job: Job) -> Prediction:
        return self.predictor.predict(job, self._length, job.mesh.sequence - 1 if self._on_last_rank else 0)

    def _savings(self, job: Job) -> list[Job]:
        """The job with more and more of the options that save memory, the cheapest in time first."""
        model = self.predictor.module(job)
        jobs = [job]
        if model.supports_gradient_checkpointing:
            jobs.append(replace(job, checkpointing=True))
        if find_mlps(model.get_decoder(), skipped=[]):
            jobs.append(replace(jobs[-1], tile_mlp=True))
        if jobs[-1].checkpointing and not job.on_cpu:
            jobs.append(replace(jobs[-1], offload_activations=True))
        return list(dict.fromkeys(jobs))

    def _first_that_fits(self, jobs: list[Job], sequence: int) -> Prediction | None:
        for job in jobs:
            job = _resized(job, sequence)
            if self._least_memory(job) > self._room:
                continue
            prediction = self._predict(job)
            if prediction.memory.total <= self._room:
                return prediction
        return None

    def _least_memory(self, job: Job) -> int:
        """A lower bound, which spares a simulation."""
        model = self.predictor.module(job)
        config = model.config.get_text_config()
        kept = 0 if job.offload_activations else 1 if job.checkpointing else _KEPT_IN_A_LAYER // job.mesh.tensor
        width = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)  # of all layers together
        values = kept * width * self._tokens // job.mesh.sequence
        return self.predictor.resident_bytes(job) + values * self.predictor.workload.item_bytes


def _resized(job: Job, sequence: int) -> Job:
    """The same devices, in groups of `sequence` ranks."""
    return replace(job, mesh=replace(job.mesh, sequence=sequence, data=job.mesh.replicas // sequence))


def _faster(best: Prediction, other: Prediction | None) -> Prediction:
    """By sequences a second."""
    return max(best, other or best, key=lambda prediction: prediction.job.mesh.data / prediction.seconds.total)
