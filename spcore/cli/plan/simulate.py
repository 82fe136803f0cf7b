"""Simulates one rank's training step on fake tensors, to predict its memory and traffic.

The model's and spcore's own code runs, so every family and option is covered without a formula. Only the parts that
need values or hardware are replaced: the other ranks, the attention kernel, the guard, and the copies to host memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spcore.api.explain import Explanation, TowerPlan, explain
from spcore.api.parallelize import restore
from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.contract import Work
from spcore.attention.kernels.indexer import NoIndexer
from spcore.attention.kernels.merge import wide
from spcore.cli.measuring import train_step
from spcore.cli.media import PIXELS
from spcore.cli.plan.fake_tensors import FakeModel
from spcore.cli.plan.trace import Count, Recorder, Stage
from spcore.distributed.group import Group, Transfer
from spcore.model.entry.attach import Parts, attach
from spcore.model.guard.guard import Guard
from spcore.model.split.offload import Fetch, HostOffload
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
    skip_layers: bool = True,
) -> Simulation:
    """Split the model with `parallelize`'s `options`, run one training step, and restore it.

    With `skip_layers`, only three layers of each kind run, and stand for the others.
    """
    recorder = Recorder(model, list(batch.values()))
    group.count = recorder.count
    parts = Parts(
        select_kernel=partial(_select_kernel, recorder.count),
        guard_class=_NoGuard,
        # On a CPU the copy stays in the rank's own memory, so it is really made, and counts towards the peak.
        offload=HostOffload() if model.on_cpu else _CountingOffload(recorder.count),
    )
    # The gradients' averaging depends on how the weights are held, and is left to `memory.py`.
    unchecked = Options(check_inputs=False, check_weights=False, sync_gradients=False, **options)
    try:
        attach(model.module, group, unchecked, parts)
        towers = parallel_of(model.module).towers
        with recorder.watching(towers, skip_layers=skip_layers), recorder:
            train_step(model.module, batch)
        plan = explain(model.module)
        plans = tuple(_with_skipped_layers(tower, recorder.templates[tower.name]) for tower in plan.towers)
        pixel_bytes = sum(batch[name].nbytes for name in PIXELS.values() if name in batch)
        return Simulation(recorder.at_full_depth(), replace(plan, towers=plans), pixel_bytes)
    finally:
        restore(model.module)
        model.module.zero_grad(set_to_none=True)


def _with_skipped_layers(tower: TowerPlan, templates: Mapping[int, int]) -> TowerPlan:
    skipped = {index: tower.layers[template] for index, template in templates.items() if template in tower.layers}
    return replace(tower, layers=dict(sorted({**tower.layers, **skipped}.items())))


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

    def __init__(self, count: Count) -> None:
        self._count = count

    def store(self, tensor: Tensor) -> Fetch:
        self._count("offloaded", tensor.nbytes)
        shape = tensor.shape
        like = tensor.new_empty(0)  # keeps the dtype and the class, and none of the memory
        return lambda: like.new_empty(shape)


def _select_kernel(count: Count, config: AttentionConfig, device: torch.device) -> Any:
    """An indexer is left to the model's plugin."""
    return NoIndexer() if config.indexer else _FakeKernel(count)


class _FakeKernel:
    """Allocates what a fused kernel returns: one result for all the queries and keys that the tiles span."""

    name = "imaginary"

    def __init__(self, count: Count) -> None:
        self._count = count

    def forward(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Iterator[tuple[slice, Tensor, Tensor]]:
        self._count("flops", _forward_flops(q, v, work))
        queries, _ = _span(work)
        tokens, heads, _ = q[queries].shape
        # Here and in `backward` the results get no names, so that the engine alone decides how long they live.
        yield queries, q.new_empty(tokens, heads, v.shape[2]), q.new_empty(tokens, heads, dtype=wide(q.dtype))

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, work: Work
    ) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor]]:
        self._count("flops", 2.5 * _forward_flops(q, v, work))  # five products, to the forward pass's two
        queries, keys = _span(work)
        yield queries, keys, q.new_empty(q[queries].shape), q.new_empty(k[keys].shape), q.new_empty(v[keys].shape)


def _forward_flops(q: Tensor, v: Tensor, work: Work) -> int:
    pairs = sum(tile.area for tile in work.tiles) if work.indices is None else work.indices.numel()
    return 2 * pairs * q.shape[1] * (q.shape[2] + v.shape[2])


def _span(work: Work) -> tuple[slice, slice]:
    """The queries and the keys from the first tile to the last. Sparse attention has no tiles, and spans all."""
    if not work.tiles:
        return slice(None), slice(None)
    queries = slice(min(tile.q_start for tile in work.tiles), max(tile.q_stop for tile in work.tiles))
    keys = slice(min(tile.k_start for tile in work.tiles), max(tile.k_stop for tile in work.tiles))
    return queries, keys
