"""Rehearses one rank's training step on tensors that have shapes and no values, to predict its memory and traffic.

The model's and spcore's own code runs, so every family and option is covered without a formula. Only the peers and
the attention kernel are imaginary.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from spcore.api.explain import Explanation, explain
from spcore.api.parallelize import restore
from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.contract import Work
from spcore.attention.kernels.indexer import NoIndexer
from spcore.attention.kernels.merge import wide
from spcore.cli.measuring import train_step
from spcore.cli.plan.fake_tensors import Hollow, HollowWeights, LiveBytes
from spcore.distributed.group import Group, Transfer
from spcore.model.entry.attach import Parts, attach
from spcore.model.guard.guard import Guard
from spcore.model.split.offload import Fetch, HostOffload
from spcore.model.split.state import Options


@dataclass(frozen=True)
class Rehearsal:
    """memory: the step's peak above the weights, gradients included. offloaded: what waits in host memory."""

    memory: int
    offloaded: int
    plan: Explanation


class ImaginaryGroup(Group):
    """One rank of a group whose other ranks agree with it and send nothing. What it sends is only counted."""

    def __init__(self, rank: int, size: int, ranks_per_host: int | None = None) -> None:
        super().__init__(None)
        self.rank, self.size = rank, size
        self.nodes = tuple(peer - peer % (ranks_per_host or size) for peer in range(size))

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


def rehearse(model: nn.Module, batch: Mapping[str, Any], group: Group, *, on_host: bool, **options: Any) -> Rehearsal:
    """One step of a `hollow` model, with `parallelize`'s options. Not thread-safe."""
    counting = _CountingOffload()
    parts = Parts(select_kernel=_kernel, guard_class=_NoGuard, offload=HostOffload() if on_host else counting)
    weights = HollowWeights(model)
    existing = [*weights.twins.values(), *model.buffers(), *batch.values()]
    try:
        with mock.patch.object(Hollow, "is_cpu", on_host):
            attach(model, group, Options(check_inputs=False, check_weights=False, **options), parts)
            with LiveBytes(existing) as live, weights:
                train_step(model, batch)
        return Rehearsal(live.peak, counting.bytes, explain(model))
    finally:
        restore(model).zero_grad(set_to_none=True)


class _NoGuard(Guard):
    """The real one compares values."""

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
        shape, like = tensor.shape, tensor.new_empty(0)
        return lambda: like.new_empty(shape)


def _kernel(config: AttentionConfig, device: torch.device) -> Any:
    """An indexer is left to the model's plugin."""
    return NoIndexer() if config.indexer else _HollowKernel()


class _HollowKernel:
    """Allocates what a fused kernel returns: one result for all the rows that the tiles span."""

    name = "imaginary"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for queries, _ in _spans(work):
            shape = q[queries].shape[:2]
            yield queries, q.new_empty(*shape, v.shape[2]), q.new_empty(shape, dtype=wide(q.dtype))

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor]]:
        for queries, keys in _spans(work):
            yield queries, keys, *(q.new_empty(part.shape) for part in (q[queries], k[keys], v[keys]))  # type: ignore[misc]


def _spans(work: Work) -> list[tuple[slice, slice]]:
    if not work.tiles:
        return [(slice(None), slice(None))]
    q_starts, q_stops, k_starts, k_stops, _, _ = zip(*work.tiles, strict=True)
    return [(slice(min(q_starts), max(q_stops)), slice(min(k_starts), max(k_stops)))]
