"""Finds the matrix of `kv_b_proj`, so that it can be folded into the queries and the output."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

# Their hooks only bring the weights in and move tensors; any other hook may change the result.
_WEIGHT_SHARDERS = ("deepspeed.", "torch.distributed.")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_CONTAINERS = (nn.Identity, nn.ModuleDict, nn.ParameterDict)


def matrix_of(projection: nn.Module, latent: Tensor) -> Tensor | None:
    """The differentiable `[outputs, inputs]` matrix; None unless `projection` is known to be one matrix product.

    Probing could not tell: an adapter that starts at zero looks linear, whatever its gradient.
    """
    if not all(_is_linear(module) and _is_unhooked(module) for module in projection.modules()):
        return None
    if type(projection) is nn.Linear and not projection._forward_pre_hooks:
        return projection.weight
    # Called on the identity, the module gives its matrix, with its adapters added and its sharded weights gathered.
    identity = torch.eye(latent.shape[-1], dtype=latent.dtype, device=latent.device)
    return projection(identity[None])[0].T


def _is_linear(module: nn.Module) -> bool:
    """Whether the module is a linear map, provided that its children are."""
    forward = type(module).forward
    if forward is nn.Linear.forward:
        # A tensor subclass may quantise the inputs too.
        return module.bias is None and type(module.weight) in (nn.Parameter, Tensor, DTensor)
    if isinstance(module, nn.Dropout):
        return not (module.training and module.p)
    if (forward.__module__, forward.__qualname__) == ("peft.tuners.lora.layer", "Linear.forward"):
        return not module.lora_variant
    return type(module) in _CONTAINERS


def _is_unhooked(module: nn.Module) -> bool:
    for table in _HOOKS:
        for hook in getattr(module, table).values():
            if not getattr(hook, "__module__", "").startswith(_WEIGHT_SHARDERS):
                return False
    return "forward" not in vars(module)
