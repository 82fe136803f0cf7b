"""Runs modules so that nothing remains of it: no state, no random draw, no collective, no call of a user's hook."""

from __future__ import annotations

import math
import re
import warnings
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spcore.compat.deepspeed import is_partitioned, whole_shape
from spcore.compat.torch import (
    BUFFERS,
    CHECKPOINT_FUNCTION,
    FORWARD_HOOK_TABLES,
    PARAMETERS,
    TorchDispatchMode,
    disable_current_modes,
    mutates,
    own_parameters,
)
from spcore.model.replicas.randomness import host_draws_undone

_SAMPLE = 4099  # a prime, so that a repeated pattern lines up with no row length
_CONTAINERS = (dict, OrderedDict, list, set)
# Allocators, libraries of kernels and gloo raise a plain `RuntimeError`.
_MACHINE_FAILURE = re.compile(r"DefaultCPUAllocator|out of memory|_ALLOC_FAILED|gloo/transport")


def is_machine_failure(error: Exception) -> bool:
    """Whether memory or a connection has failed. That is no result of an experiment, and must not become a verdict."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError | torch.distributed.DistError):
        return True
    return isinstance(error, RuntimeError) and _MACHINE_FAILURE.search(str(error)) is not None


@contextmanager
def quiet(device: torch.device) -> Iterator[None]:
    """No graph, no compiling, no warnings; the generators are put back, and the caller's profilers see nothing."""
    if device.type in ("cpu", "meta"):
        generators_restored = torch.random.fork_rng([], device_type="cpu")
    else:
        generators_restored = torch.random.fork_rng([device], device_type=device.type)
    with ExitStack() as stack:
        stack.enter_context(disable_current_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(generators_restored)
        stack.enter_context(host_draws_undone())
        # A weight that autocast cached here would have no gradient in the real call.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


@contextmanager
def isolated(root: nn.Module, hooks: Collection[int], *, idle: Collection[nn.Module] = ()) -> Iterator[None]:
    """Give the modules copies of their attributes and buffers, and only the hooks with these keys.

    The modules stay the same objects, since a closure that wraps a `forward` refers to them. `idle` ones will not run.
    """
    saved = [(vars(module), dict(vars(module)), module in idle) for module in python_modules(root)]
    try:
        for attributes, before, is_idle in saved:
            attributes.update({name: value.copy() for name, value in before.items() if type(value) in _CONTAINERS})
            attributes[PARAMETERS] = dict(dict.items(before[PARAMETERS]))  # ZeRO-3's own dict gathers on access
            for name in FORWARD_HOOK_TABLES:
                attributes[name] = OrderedDict((key, hook) for key, hook in before[name].items() if key in hooks)
            if not is_idle:
                _clone_tensors(attributes)
                _clone_tensors(attributes[BUFFERS])
            attributes.update({name: off for name, off in _CHECKPOINTING_OFF.items() if name in before})
        yield
    finally:
        for attributes, before, _ in saved:
            attributes.clear()
            attributes.update(before)


def _clone_tensors(table: dict[str, Any]) -> None:
    table.update({name: value.clone() for name, value in table.items() if type(value) is Tensor})


_CHECKPOINTING_OFF: dict[str, Any] = {
    "gradient_checkpointing": False,
    CHECKPOINT_FUNCTION: lambda function, /, *args, **kwargs: function(*args, **kwargs),
}


class GradientHooksIgnored(TorchFunctionMode):
    """A probe's tensors take no gradient, which a hook that watches gradients does not expect."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.retain_grad, Tensor.register_hook):
            args = torch.empty(0, device="cpu", requires_grad=True), *args[1:]
        return function(*args, **(kwargs or {}))


class WeightsKept(TorchDispatchMode):
    """Skips each write to a weight, or to a scale that hangs on one.

    A model may rescale its weights in its first call, and note that in an attribute, which `isolated` puts back.
    """

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        kept = [value for weight in root.parameters() for value in (weight, *vars(weight).values())]
        self._kept = {id(value) for value in kept}
        self._storages = {_storage_of(value) for value in kept} - {None}  # for writes through `.data` or a view
        self.has_skipped_write = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_in_place = mutates(function) and function.overloadpacket.__name__.endswith("_")  # `__rshift__` only reads
        if is_in_place and self._is_kept(args[0], reshapes=torch.Tag.inplace_view in function.tags):
            self.has_skipped_write = True
            return args[0]
        return function(*args, **(kwargs or {}))

    def _is_kept(self, target: object, *, reshapes: bool) -> bool:
        return id(target) in self._kept or (not reshapes and _storage_of(target) in self._storages)


def _storage_of(value: object) -> torch.UntypedStorage | None:
    if isinstance(value, Tensor) and type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
        return value.untyped_storage()
    return None


def python_modules(root: nn.Module) -> list[nn.Module]:
    return [module for module in root.modules() if not isinstance(module, torch.jit.ScriptModule)]


def is_absent(weight: Tensor) -> bool:
    """Whether this rank lacks the whole weight: it is on the meta device, or sharded by FSDP2 or ZeRO-3."""
    return weight.is_meta or hasattr(weight, "placements") or is_partitioned(weight)


def replace_weights(root: nn.Module, like: Tensor, *, every: bool) -> None:
    """Inside `isolated`: put made-up weights in the place of those that are absent, or that would hide their effect.

    Absent ones get the dtype and the device of `like`. With `every`, all floating-point weights count as absent.
    """
    made: dict[tuple[tuple[int, ...], torch.dtype, torch.device], nn.Parameter] = {}
    for module in python_modules(root):
        for name, weight in own_parameters(module).items():
            if weight is None:
                continue
            absent = is_absent(weight) or (every and weight.is_floating_point())
            if absent or _is_blank(weight):
                dtype = like.dtype if absent and weight.is_floating_point() else weight.dtype
                device = like.device if absent else weight.device
                key = (whole_shape(weight), dtype, device)
                if key not in made:
                    made[key] = _made_up(*key)
                own_parameters(module)[name] = made[key]


def _is_blank(weight: Tensor) -> bool:
    """All zero, as adapters start, or not initialised."""
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or not weight.is_contiguous():
        return False
    sample = weight.view(-1)[:: weight.numel() // _SAMPLE + 1]
    magnitude = float(sample.float().abs().sum())
    return magnitude == 0 or not math.isfinite(magnitude)


def _made_up(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> nn.Parameter:
    count = math.prod(shape)
    pattern = torch.randn(_SAMPLE, generator=torch.Generator().manual_seed(count), device="cpu")
    if not dtype.is_floating_point or count == 0:
        pattern = pattern.abs().ceil()
    elif len(shape) > 3:  # a convolution's kernel
        pattern = pattern * math.prod(shape[1:]) ** -0.5
    elif len(shape) > 1:  # a matrix, which should keep its input's scale
        pattern = pattern * shape[-1] ** -0.5
    else:  # a norm's scale, or a bias
        pattern = pattern.sigmoid()
    values = pattern.to(device, dtype).repeat(count // _SAMPLE + 1)[:count]
    return nn.Parameter(values.view(shape), requires_grad=False)
