"""Finds the device on which a model computes, which is not always where its weights wait."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from spcore.compat.accelerate import device_hook
from spcore.compat.fsdp import State
from spcore.model.wrappers import fsdp


def compute_device(module: nn.Module, inputs: Iterable[object] = (), states: Sequence[State] = ()) -> torch.device:
    """The first accelerator that holds a weight or an input, or that offloaded weights go to; else the CPU.

    FSDP2's `states` overrule that: under its CPU offload, the weights wait in host memory.
    """
    if states:
        return fsdp.compute_device(states[0])
    if torch.accelerator.current_accelerator() is not None:
        for device in _devices(module, inputs):
            if device.type not in ("cpu", "meta"):
                return device
    return torch.device("cpu")


def _devices(module: nn.Module, inputs: Iterable[object]) -> Iterator[torch.device]:
    for part in module.modules():
        if (target := offload_target(part)) is not None:
            yield target
        yield from (weight.device for weight in part.parameters(recurse=False))
    yield from (value.device for value in inputs if isinstance(value, Tensor))


def offload_target(module: nn.Module) -> torch.device | None:
    """The device to which accelerate brings the module's offloaded weights, if it does."""
    hook = device_hook(module)
    for each in getattr(hook, "hooks", [hook]):  # several may be chained
        device = getattr(each, "execution_device", None)
        if device is not None:
            return torch.device(device)
    return None
