"""Rehearses one rank's training step on tensors that have shapes and no values, to predict its memory and traffic.

The model's and spcore's own code runs, so every family and option is covered without a formula. Only the peers and
the attention kernel are imaginary.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from spcore.api.explain import Explanation, explain
from spcore.api.parallelize import parallelize, restore
from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.contract import Work
from spcore.attention.kernels.indexer import NoIndexer
from spcore.attention.kernels.merge import wide
from spcore.cli.measuring import train_step
from spcore.cli.plan.fake_tensors import Hollow, HollowWeights, LiveBytes
from spcore.distributed.group import Group, Transfer
from spcore.model.guard import guard
from spcore.model.patching.overrides import shadowed
from spcore.model.split import memory
from spcore.model.split.state import parallel_of

_GUARDS = ("check_model", "layer", "tokenwise")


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
    offloaded = []

    def to_host(shape: torch.Size, tensor: Tensor) -> Any:
        if tensor.shape != shape:
            return tensor.detach
        offloaded.append(tensor.numel() * tensor.element_size())
        like = tensor.new_empty(0)
        return lambda: like.new_empty(shape)

    changes: dict[tuple[object, str], Any] = {(guard, name): _unguarded for name in _GUARDS}  # they compare values
    if not on_host:
        changes.update({(memory, "to_host"): to_host, (memory, "from_host"): lambda fetch: fetch()})
    weights = HollowWeights(model)
    existing = [*weights.twins.values(), *model.buffers(), *batch.values()]
    try:
        with shadowed(changes), mock.patch.object(Hollow, "is_cpu", on_host):
            parallelize(model, group, check_inputs=False, **options)
            changes = {(parallel_of(model).engine, "kernel"): _kernel}
            with shadowed(changes), LiveBytes(existing) as live, weights:
                train_step(model, batch)
        return Rehearsal(live.peak, sum(offloaded), explain(model))
    finally:
        restore(model).zero_grad(set_to_none=True)


def _kernel(config: AttentionConfig, device: torch.device) -> Any:
    """An indexer is left to the model's plugin."""
    return NoIndexer() if config.indexer else _HollowKernel()


def _unguarded(*args: Any, **kwargs: Any) -> Any:
    return nullcontext()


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
