"""Finds the matrix of `kv_b_proj`, so that it can be folded into the queries and the output."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate

# Their hooks only bring the weights in and move tensors; any other hook may change the result.
_WEIGHT_SHARDERS = ("deepspeed.", "torch.distributed.")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_CONTAINERS = (nn.Identity, nn.ModuleDict, nn.ParameterDict)


def matrix_of(projection: nn.Module, latent: Tensor) -> Tensor | None:
    """The differentiable `[outputs, inputs]` matrix; None unless `projection` is known to be one matrix product.

    Under tensor parallelism it has the outputs of this rank's heads.
    Probing could not tell: an adapter that starts at zero looks linear, whatever its gradient.
    """
    if not all(_is_linear(module) and _is_unhooked(module) for module in projection.modules()):
        return None
    if type(projection) is nn.Linear and not projection._forward_pre_hooks and "forward" not in vars(projection):
        return projection.weight
    # Called on the identity, the module gives its matrix, with its adapters added and its sharded weights gathered.
    identity = torch.eye(latent.shape[-1], dtype=latent.dtype, device=latent.device)
    return projection(identity[None])[0].T


def for_own_heads(latent: Tensor, projection: nn.Linear, matrix: Tensor) -> Tensor:
    """The same values. If `matrix` has only this rank's heads, the tensor axis sums the gradient of its inputs.

    The projection's own `forward` would have. The rotated channels' gradient is summed where they were made.
    """
    if len(matrix) == projection.out_features or not latent.requires_grad:
        return latent
    mesh = next(weight.device_mesh for weight in projection.parameters() if isinstance(weight, DTensor))
    inputs, rotated = latent.tensor_split([matrix.shape[1]], dim=-1)
    inputs = DTensor.from_local(inputs.contiguous(), mesh, [Replicate()]).to_local(grad_placements=[Partial()])
    return torch.cat([inputs, rotated], dim=-1)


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
    return "forward" not in vars(module) or _is_tensor_parallel(module)


def _is_tensor_parallel(module: nn.Module) -> bool:
    """Whether transformers has sharded it, along one axis."""
    home = getattr(vars(module)["forward"], "__globals__", {}).get("__name__")
    weight = getattr(module, "weight", None)
    is_sharded = isinstance(weight, DTensor) and weight.device_mesh.ndim == 1
    return home == "transformers.distributed.tensor_parallel" and is_sharded
