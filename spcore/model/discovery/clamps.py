"""Finds the layers that, in float16, clamp all their hidden states if any one of them has overflowed."""

from __future__ import annotations

import inspect
from functools import cache
from types import CodeType

import torch
from torch import nn

FINITENESS_TESTS = frozenset({"isinf", "isnan", "isfinite"})


def clamping_code(module: nn.Module) -> frozenset[CodeType]:
    """That of each `forward`, in its class and the bases, that both tests for infinities and clamps."""
    module_class: type = type(module)
    return _clamping_code(module_class)


@cache
def _clamping_code(module_class: type) -> frozenset[CodeType]:
    forwards = (inspect.unwrap(vars(base)["forward"]) for base in module_class.__mro__ if "forward" in vars(base))
    codes = (forward.__code__ for forward in forwards if inspect.isfunction(forward))
    return frozenset(code for code in codes if "clamp" in code.co_names and FINITENESS_TESTS & set(code.co_names))


def may_clamp(tower: nn.Module, device: torch.device) -> bool:
    """Whether it has such a layer that may compute in float16. In wider types the clamp changes no finite value."""
    is_cast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == torch.float16
    layers = (module for module in tower.modules() if clamping_code(module))
    return any(is_cast or any(weight.dtype == torch.float16 for weight in layer.parameters()) for layer in layers)
