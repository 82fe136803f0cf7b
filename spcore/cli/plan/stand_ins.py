"""What a simulation runs in the place of the parts that need values, hardware or very many operations."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.contract import Work
from spcore.attention.kernels.indexer import NoIndexer, Ranges, Selection
from spcore.attention.kernels.merge import wide
from spcore.cli.plan.fake_tensors import FakeModel
from spcore.cli.plan.trace import Count, Recorder, Tally
from spcore.compat.torch import disable_current_modes
from spcore.kit.mixers.checked_scan import Scan
from spcore.model.guard.guard import Guard
from spcore.model.split.offload import Fetch, HostOffload

_INDEXER_SCORES = 1 << 28  # that an indexer holds at a time
_SAMPLE = 4096  # tokens of a recurrence


class NoGuard(Guard):
    """Proves nothing: the real guard compares values, and fake tensors have none."""

    has_values = False

    def check_model(self, *args: Any) -> None:
        pass

    def around_layer(self, *args: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def around_tokenwise(self, *args: Any) -> AbstractContextManager[None]:
        return nullcontext()


class CountingOffload(HostOffload):
    """Counts what would wait in host memory, and lets go of it."""

    def __init__(self, count: Count) -> None:
        self._count = count

    def store(self, tensor: Tensor) -> Fetch:
        self._count("offloaded", tensor.nbytes)
        shape = tensor.shape
        like = tensor.new_empty(0)  # keeps the dtype and the class, and none of the memory
        return lambda: like.new_empty(shape)


def select_kernel(count: Count, on_cpu: bool, config: AttentionConfig, device: torch.device) -> Any:
    """On a CPU, an indexer is left to the model's plugin."""
    if not config.indexer:
        return _FakeKernel(count)
    return NoIndexer() if on_cpu else _FakeIndexer(count)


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


class _FakeIndexer:
    """Allocates its results, and the scores of some queries at a time."""

    name = "imaginary"

    def __init__(self, count: Count) -> None:
        self._count = count

    def top_keys(
        self, q: Tensor, weights: Tensor, keys: Tensor, ranges: Ranges, top_k: int, needs_scores: bool
    ) -> Selection:
        lo, hi = ranges
        pairs = int((hi - lo).clip(0).sum())
        self._count("flops", 2 * pairs * q.shape[1] * q.shape[2])
        scores = weights.new_empty(min(pairs, _INDEXER_SCORES))
        rows = scores.new_empty(len(q), top_k, dtype=torch.int32)
        return rows, scores.new_empty(rows.shape) if needs_scores else None


class _ScanSample(NamedTuple):
    """A recurrence's forward pass on `_SAMPLE` tokens.

    Attributes:
        out: Its output, without a graph.
        saved: The bytes that it has left for the backward pass.
        tally: Its work.
    """

    out: Tensor
    saved: int
    tally: Tally


class SampledScans:
    """A recurrence in PyTorch takes operations in proportion to the length. So a sample of it stands for a long one."""

    def __init__(self, model: FakeModel, count: Count) -> None:
        self._model = model
        self._count = count
        self._samples: dict[Hashable, _ScanSample] = {}

    def scan(self, scan: Scan, inputs: list[Tensor], heads: slice, state: Tensor | None) -> Any:
        if inputs[0].shape[1] <= 2 * _SAMPLE:
            return scan(inputs, heads, state)
        sample = self._sample("scan", lambda starts: scan(starts, heads, None)[0], inputs)
        shape = (*inputs[0].shape[:2], *sample.out.shape[2:])
        return _LongScan.apply(sample, self._count, shape, *inputs), None

    def summarize(self, summarize: Callable[[list[Tensor]], Tensor], inputs: list[Tensor]) -> Tensor:
        if inputs[0].shape[1] <= 2 * _SAMPLE:
            return summarize(inputs)
        sample = self._sample("summarize", summarize, inputs)
        return _LongScan.apply(sample, self._count, sample.out.shape, *inputs)

    def _sample(self, name: str, function: Callable[[list[Tensor]], Tensor], inputs: list[Tensor]) -> _ScanSample:
        key = (name, *((len(tensor), tensor.shape[2:], tensor.dtype) for tensor in inputs))
        if key in self._samples:
            return self._samples[key]
        # Neither the step's recorder nor a checkpoint may see this.
        keeping = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        with disable_current_modes(), torch.enable_grad(), keeping:
            starts = [tensor.detach()[:, :_SAMPLE].requires_grad_(tensor.is_floating_point()) for tensor in inputs]
            with Recorder(self._model, starts) as recorder:
                out = function(starts)
            self._samples[key] = _ScanSample(out.detach(), max(recorder.now - out.nbytes, 0), recorder.stages[0].tally)
        return self._samples[key]


class _LongScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sample: _ScanSample, count: Count, shape: tuple[int, ...], *inputs: Tensor) -> Tensor:
        length = inputs[0].shape[1]
        ctx.count = count
        ctx.tally = {what: amount * length / _SAMPLE for what, amount in sample.tally.items()}
        ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in inputs]
        for what, amount in ctx.tally.items():
            count(what, amount)
        ctx.save_for_backward(sample.out.new_empty(sample.saved * length // _SAMPLE, dtype=torch.uint8))
        return sample.out.new_empty(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (saved,) = ctx.saved_tensors
        for what, amount in ctx.tally.items():
            ctx.count(what, 2 * amount)
        return None, None, None, *(saved.new_empty(shape, dtype=dtype) for shape, dtype in ctx.inputs)
