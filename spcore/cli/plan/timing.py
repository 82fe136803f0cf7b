"""Estimates a step's time from what the simulation counted, and from stated rates. Nothing here is measured."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from spcore.attention.planning import cost
from spcore.cli.plan.job import Job
from spcore.cli.plan.memory import Weight
from spcore.cli.plan.simulate import Simulation

# The planner's machines lack these two.
_CPU_MEMORY_BYTES = 1e10
_HOST_BYTES = 2.5e10


@dataclass(frozen=True)
class Hardware:
    """What one device does in a second.

    Attributes:
        flops: In matrix products and attention.
        memory_bytes: Read and written by all other operations.
        local_bytes: Sent within a node.
        remote_bytes: Sent to other nodes.
        host_bytes: Copied to or from host memory.
        hidden: The part of a transfer that can overlap with computation.
    """

    flops: float
    memory_bytes: float
    local_bytes: float
    remote_bytes: float
    host_bytes: float
    hidden: float

    @classmethod
    def assumed(cls, *, on_cpu: bool, given: Mapping[str, float]) -> Hardware:
        """The rates by which the attention planner goes, but for those that are `given`."""
        machine = cost.CPU if on_cpu else cost.ACCELERATOR
        memory_bytes = _CPU_MEMORY_BYTES if on_cpu else machine.memory_bytes
        rates = (machine.rates.flops, memory_bytes, machine.local_bytes, machine.remote_bytes, _HOST_BYTES)
        return replace(cls(*rates, machine.hidden), **given)


@dataclass(frozen=True)
class Seconds:
    """Where a step's time goes.

    Attributes:
        computing: All operations, recomputation included.
        waiting: For other ranks' tensors.
        offloading: The copies to host memory and back.
    """

    computing: float
    waiting: float
    offloading: float

    @property
    def total(self) -> float:
        return self.computing + self.waiting + self.offloading


def estimate(simulation: Simulation, weights: Iterable[Weight], job: Job, hardware: Hardware) -> Seconds:
    def seconds(what: str, rate: float) -> float:
        return simulation.total(what) / rate

    computing = seconds("flops", hardware.flops) + seconds("memory", hardware.memory_bytes)
    blocking = seconds("blocking_local", hardware.local_bytes) + seconds("blocking_remote", hardware.remote_bytes)
    attention = seconds("local", hardware.local_bytes) + seconds("remote", hardware.remote_bytes)
    sending = attention + sum(weight_traffic(weight) / _rate(weight, job, hardware) for weight in weights)
    overlapped = min(sending * hardware.hidden, computing)
    return Seconds(computing, blocking + sending - overlapped, 2 * seconds("offloaded", hardware.host_bytes))


def weight_traffic(weight: Weight) -> int:
    """The bytes that a rank sends to gather the weight, and to average its gradient."""
    gradient = weight.size * weight.stored_bytes if weight.trained else 0
    # FSDP2 has an all-gather in each pass, and a reduce-scatter. An all-reduce is one of each.
    moved = 2 * weight.used + gradient if weight.shards > 1 else 2 * gradient
    return moved - moved // weight.replicas


def _rate(weight: Weight, job: Job, hardware: Hardware) -> float:
    """The ranks of a node that use the same weight share the work of bringing it in, each over its own link."""
    mesh = job.mesh
    if mesh.devices <= mesh.ranks_per_host:
        return hardware.local_bytes
    sharing = max(mesh.ranks_per_host * weight.replicas // mesh.devices, 1)
    return min(hardware.local_bytes, sharing * hardware.remote_bytes)
