"""Puts overrides back that the `kernels` library has thrown out, with whatever it has chosen inside them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

from torch import nn

from spcore.compat.hub_kernels import is_kernelized_forward, may_be_kernelized
from spcore.model.patching.overrides import overrides_of


def put_overrides_back(modules: Iterable[Any]) -> None:
    for module in filter(may_be_kernelized, modules):
        chain = [each for each in overrides_of(module) if each.name == "forward" and each.handler is not None]
        forward = vars(module).get("forward")
        if not chain or getattr(forward, "__func__", None) is chain[-1].function:
            continue
        if is_kernelized_forward(module, forward):  # anything else is a wrapper, which calls the override
            chain[0].previous = forward
            vars(module)["forward"] = MethodType(chain[-1].function, module)


def kernelize_around_overrides(model: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The override of a method that runs the library. It may come between a call and its recomputation."""
    try:
        return original(*args, **kwargs)
    finally:
        put_overrides_back(model.modules())
