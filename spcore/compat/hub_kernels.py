"""The `kernels` library, which sets or removes a layer's own `forward`, as transformers has it do in `train()`."""

from __future__ import annotations

from types import MethodType

from torch import nn

# The methods of a transformers model that run it.
KERNELIZING_METHODS = ("set_use_kernels", "reset_kernels")


def may_be_kernelized(module: object) -> bool:
    return hasattr(type(module), "kernel_layer_name")


def is_kernelized_forward(module: nn.Module, forward: object) -> bool:
    """Whether the instance's `forward` can be what the library has left: a kernel's method, or none at all."""
    return forward is None or (isinstance(forward, MethodType) and "_kernel_repo" in vars(module))
