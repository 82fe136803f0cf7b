"""The experiments that show whether a tower's results for a sample depend on that sample alone.

They run the stock tower in the guard's sandbox, on pairs of the batch's samples with made-up values.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from spcore.compat.torch import TorchDispatchMode, tree_leaves
from spcore.model.encoders.samples import Axis, Samples
from spcore.model.encoders.stock import Arguments, EncoderCall, Results
from spcore.model.guard.sandbox import is_machine_failure, python_modules
from spcore.model.patching.overrides import shadowed
from spcore.model.replicas.randomness import host_fingerprint
from spcore.model.wrappers.gathering import gathering_hooks
from spcore.nested import list_tensors

# For each tensor in a tower's results, the dimension along which the samples' results lie end to end.
SampleDims = tuple[int, ...]

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_MIXES = "a sample's result depends on the other samples, or on its place among them"
_DRAWS_ON_HOST = "it draws from Python's or NumPy's generator, which all ranks must do alike"


class _Dependent(Exception):
    """Its text says why the tower cannot be split by sample."""


def prove_independence(tower: EncoderCall, samples: Samples, hooks: Collection[int]) -> SampleDims | str:
    """Where the results have their samples; or else, as a clause, why the tower cannot be split by sample."""
    sharded = [module for module in python_modules(tower.module) if gathering_hooks(module)]
    try:
        _check_batch_norms(tower.module)
        with tower.in_sandbox(hooks) as weights:
            for chosen in _telling_pairs(samples):
                pair = _made_up_pair(samples, chosen)
                dims, first_lengths = _compare_with_single_runs(tower, pair, sharded)
                _check_in_own_mode(tower, pair, dims, first_lengths)
        if weights.has_skipped_write:
            raise _Dependent("it writes to its own weights, which all ranks must do alike")
    except _Dependent as fault:
        return str(fault)
    except Exception as error:
        if is_machine_failure(error):
            raise
        return f"on some of the samples alone it fails with {type(error).__name__}: {str(error).strip().rstrip('.')}"
    return dims


def _check_batch_norms(root: nn.Module) -> None:
    """The experiments would find these too, but could not name them."""
    for name, module in root.named_modules():
        if isinstance(module, _BATCH_NORMS) and (module.training or module.running_mean is None):
            remedy = ", unless it is in eval mode" if module.running_mean is not None else ""
            raise _Dependent(f"`{name}` ({type(module).__name__}) normalises over all samples{remedy}")


def _telling_pairs(samples: Samples) -> list[tuple[int, int]]:
    """Between them, they differ in every way in which the samples do."""
    pairs = {frozenset(pair): pair for pair in samples.contrasts().values()}
    return list(pairs.values()) or [(0, 1)]


def _made_up_pair(samples: Samples, chosen: tuple[int, int]) -> Samples:
    """With random signals of unlike mean and scale. The real ones may be equal."""
    axes = {name: Axis(axis.dim, tuple(axis.lengths[index] for index in chosen)) for name, axis in samples.axes.items()}
    arguments = samples.take(chosen)
    generator = torch.Generator().manual_seed(0)
    for name in samples.signals:
        values = torch.randn(arguments[name].shape, generator=generator, device="cpu")
        _second_of(values, axes[name]).mul_(2).add_(0.5)
        arguments[name] = values.to(arguments[name])
    return replace(samples, arguments=arguments, axes=axes)


def _second_of(tensor: Tensor, axis: Axis) -> Tensor:
    return tensor.narrow(axis.dim, *axis.lengths)


def _compare_with_single_runs(
    tower: EncoderCall, pair: Samples, sharded: list[nn.Module]
) -> tuple[SampleDims, list[int]]:
    """Also returns the length of the first sample's results."""

    calls = []

    def run(chosen: list[int]) -> Results:
        with _counting_calls(sharded) as counts:
            calls.append(counts)
            return tower.run_stock(pair.take(chosen))

    states_before, host_before = tower.call.randomness.states(), host_fingerprint()
    both = run([0, 1])
    if host_fingerprint() != host_before:
        raise _Dependent(_DRAWS_ON_HOST)
    if all(map(torch.equal, states_before, tower.call.randomness.states())):
        runs = [both, run([0]), run([1])]
    else:  # its draws would tell the runs apart
        calls.clear()
        with shadowed({(module, "training"): False for module in python_modules(tower.module)}):
            runs = [run([0, 1]), run([0]), run([1])]
    if any(counts != calls[0] for counts in calls):
        raise _Dependent("it calls a sharded module once for each sample, and all ranks must gather its weights alike")
    if any(_without_tensors(results) != _without_tensors(runs[0]) for results in runs):
        raise _Dependent("it returns something other than tensors that differs with the samples")

    dims, first_lengths = [], []
    for together, first, second in zip(*map(list_tensors, runs), strict=True):
        dim = _joining_dim(together, first, second)
        for expected, actual in zip(together.tensor_split([first.shape[dim]], dim), (first, second), strict=True):
            _check_equal(actual, expected, _tolerance(tower, pair))
        dims.append(dim)
        first_lengths.append(first.shape[dim])
    if not dims:
        raise _Dependent("it returns no tensor")
    return tuple(dims), first_lengths


def _without_tensors(results: Results) -> list[object]:
    return [Tensor if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves((results.output, results.captured))]


def _joining_dim(together: Tensor, first: Tensor, second: Tensor) -> int:
    if together.ndim == first.ndim == second.ndim:
        shapes = list(zip(together.shape, first.shape, second.shape, strict=True))
        differing = [dim for dim, sizes in enumerate(shapes) if len(set(sizes)) > 1]
        if len(differing) == 1:
            both, *each = shapes[differing[0]]
            if both == sum(each):
                return differing[0]
    raise _Dependent(
        f"a result of shape {list(together.shape)} for two samples is not made of those for each, "
        f"{list(first.shape)} and {list(second.shape)}"
    )


def _check_equal(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    if not expected.is_floating_point():
        is_close = torch.equal(actual, expected)
    elif not expected.isfinite().all():
        raise _Dependent("its results for made-up samples are not finite, and so prove nothing")
    else:
        is_close = bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())
    if not is_close:
        raise _Dependent(_MIXES)


def _tolerance(tower: EncoderCall, pair: Samples) -> float:
    """A few roundings of the coarsest type in use. An accelerator may multiply float32 with ten bits of it."""
    device_type = tower.call.device.type
    dtypes = {tensor.dtype for tensor in (*tower.module.parameters(), pair.arguments[pair.main])}
    if torch.is_autocast_enabled(device_type):
        dtypes.add(torch.get_autocast_dtype(device_type))
    is_precise = device_type == "cpu" and torch.get_float32_matmul_precision() == "highest"
    coarse = [4 * torch.finfo(dtype).eps for dtype in dtypes & {torch.float16, torch.bfloat16}]
    return max([1e-4 if is_precise else 4e-3, *coarse])


def _check_in_own_mode(tower: EncoderCall, pair: Samples, dims: SampleDims, first_lengths: list[int]) -> None:
    """A NaN in the second sample must stay there. It passes through any dropout, weight and rounding."""
    modules = python_modules(tower.module)
    host_before, kept_before = host_fingerprint(), _holders_of_nan(modules)
    with _poisoned(pair, modules) as arguments, _counting_calls(modules) as calls, _SingleDraws(0.999) as draws:
        results = tower.run_stock(arguments)
    if host_fingerprint() != host_before:
        raise _Dependent(_DRAWS_ON_HOST)
    for tensor, dim, length in zip(list_tensors(results), dims, first_lengths, strict=True):
        if tensor.narrow(dim, 0, length).isnan().any():
            raise _Dependent(_MIXES)
    for module in _holders_of_nan(modules) - kept_before:
        raise _Dependent(f"{type(module).__name__} keeps a tensor that it has computed from the samples")

    if draws.count:
        with _counting_calls(modules) as other_calls, _SingleDraws(0.0):
            tower.run_stock(pair.take([0, 1]))
        if other_calls != calls:
            raise _Dependent("in training it skips layers at random (LayerDrop), which all ranks must do alike")


@contextmanager
def _poisoned(pair: Samples, modules: list[nn.Module]) -> Iterator[Arguments]:
    """Yields the arguments. Token ids cannot be NaN, so there the embeddings are."""
    arguments = pair.take([0, 1])
    for name in pair.signals:
        # In a strip of images only the middle, since a kernel may read past an image's edge and multiply by zero.
        dim, (first, second) = pair.axes[name].dim, pair.axes[name].lengths
        arguments[name].select(dim, first + second // 2).fill_(torch.nan)

    def poison(module: nn.Module, args: tuple[Any, ...], embedded: Tensor) -> None:
        if args and args[0].shape == arguments[pair.main].shape:
            _second_of(embedded, pair.axes[pair.main]).fill_(torch.nan)

    with ExitStack() as hooks:
        for module in modules:
            if isinstance(module, nn.Embedding) and not pair.signals:
                hooks.enter_context(module.register_forward_hook(poison))
        yield arguments


def _holders_of_nan(modules: list[nn.Module]) -> set[nn.Module]:
    """Those with a NaN in a buffer or in an attribute."""
    holders = set()
    for module in modules:
        kept = [*module.buffers(recurse=False), *(value for value in vars(module).values() if type(value) is Tensor)]
        if any(not tensor.is_meta and tensor.isnan().any() for tensor in kept):
            holders.add(module)
    return holders


@contextmanager
def _counting_calls(modules: list[nn.Module]) -> Iterator[Counter[nn.Module]]:
    counts: Counter[nn.Module] = Counter()
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda called, _: counts.update([called])))
        yield counts


class _SingleDraws(TorchDispatchMode):
    """Gives one value to each draw of a single number, which is a draw for the whole batch."""

    def __init__(self, value: float) -> None:
        super().__init__()
        self.value = value
        self.count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in function.tags and isinstance(result, Tensor) and result.numel() == 1:
            self.count += 1
            result.fill_(self.value)
        return result
