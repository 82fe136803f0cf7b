"""Simulates one rank's training step on fake tensors, to predict its memory and traffic.

The model's and spcore's own code runs, so every family and option is covered without a formula. Only the parts that
need values or hardware are replaced: the other ranks, the attention kernel, the guard, and the copies to host memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spcore.api.explain import Explanation, explain
from spcore.api.parallelize import restore
from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.contract import Work
from spcore.attention.kernels.indexer import NoIndexer
from spcore.attention.kernels.merge import wide
from spcore.cli.measuring import train_step
from spcore.cli.plan.fake_tensors import FakeModel, LiveBytes
from spcore.distributed.group import Group, Transfer
from spcore.model.entry.attach import Parts, attach
from spcore.model.guard.guard import Guard
from spcore.model.split.offload import Fetch, HostOffload
from spcore.model.split.state import Options


@dataclass(frozen=True)
class Simulation:
    """What one rank's step would take.

    Attributes:
        memory: The step's peak in bytes, above the weights and with their gradients.
        offloaded: The bytes that wait in host memory.
        plan: How the towers were split, and what the rank sent.
    """

    memory: int
    offloaded: int
    plan: Explanation


class ImaginaryGroup(Group):
    """One rank of a group whose other ranks agree with it and send nothing. What it sends is only counted."""

    def __init__(self, rank: int, size: int, ranks_per_host: int | None = None) -> None:
        super().__init__(None)
        self.rank = rank
        self.size = size
        ranks_per_node = ranks_per_host or size
        self.nodes = tuple(peer - peer % ranks_per_node for peer in range(size))  # each node goes by its first rank

    def transfer(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer:
        sent = [tensor.contiguous() for tensor in sends.values()]
        self.sent_bytes += sum(tensor.numel() * tensor.element_size() for tensor in sent)
        return Transfer(sent=sent)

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


def simulate(model: FakeModel, batch: Mapping[str, Any], group: Group, options: Mapping[str, Any]) -> Simulation:
    """Split the model with `parallelize`'s `options`, run one training step, and restore it."""
    counter = _CountingOffload()
    # On a CPU the copy stays in the rank's own memory, so it is really made, and counts towards the peak.
    offload = HostOffload() if model.on_cpu else counter
    parts = Parts(select_kernel=_select_kernel, guard_class=_NoGuard, offload=offload)
    existing = [*model.tensors(), *batch.values()]
    try:
        attach(model.module, group, Options(check_inputs=False, check_weights=False, **options), parts)
        with LiveBytes(existing) as live, model.fake_weights():
            train_step(model.module, batch)
        return Simulation(live.peak, counter.bytes, explain(model.module))
    finally:
        restore(model.module)
        model.module.zero_grad(set_to_none=True)


class _NoGuard(Guard):
    """Proves nothing: the real guard compares values, and fake tensors have none."""

    def check_model(self, *args: Any) -> None:
        pass

    def around_layer(self, *args: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def around_tokenwise(self, *args: Any) -> AbstractContextManager[None]:
        return nullcontext()


class _CountingOffload(HostOffload):
    """Counts what would wait in host memory, and lets go of it."""

    def __init__(self) -> None:
        self.bytes = 0

    def store(self, tensor: Tensor) -> Fetch:
        self.bytes += tensor.numel() * tensor.element_size()
        shape = tensor.shape
        like = tensor.new_empty(0)  # keeps the dtype and the class, and none of the memory
        return lambda: like.new_empty(shape)


def _select_kernel(config: AttentionConfig, device: torch.device) -> Any:
    """An indexer is left to the model's plugin."""
    return NoIndexer() if config.indexer else _FakeKernel()


class _FakeKernel:
    """Allocates what a fused kernel returns: one result for all the queries and keys that the tiles span."""

    name = "imaginary"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[slice, Tensor, Tensor]]:
        queries, _ = _span(work)
        tokens, heads, _ = q[queries].shape
        # Here and in `backward` the results get no names, so that the engine alone decides how long they live.
        yield queries, q.new_empty(tokens, heads, v.shape[2]), q.new_empty(tokens, heads, dtype=wide(q.dtype))

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor]]:
        queries, keys = _span(work)
        yield queries, keys, q.new_empty(q[queries].shape), q.new_empty(k[keys].shape), q.new_empty(v[keys].shape)


def _span(work: Work) -> tuple[slice, slice]:
    """The queries and the keys from the first tile to the last. Sparse attention has no tiles, and spans all."""
    if not work.tiles:
        return slice(None), slice(None)
    queries = slice(min(tile.q_start for tile in work.tiles), max(tile.q_stop for tile in work.tiles))
    keys = slice(min(tile.k_start for tile in work.tiles), max(tile.k_stop for tile in work.tiles))
    return queries, keys
