"""`offload_activations`: the inputs that checkpointed layers save wait in host memory until the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from spcore.compat.torch import CHECKPOINT_FUNCTION
from spcore.errors import SpcoreError
from spcore.model.split.tower import SplitTower

Fetch = Callable[[], Tensor]


class HostOffload:
    def around_layer(
        self, layer: nn.Module, hidden: Tensor, towers: Sequence[SplitTower]
    ) -> AbstractContextManager[None]:
        """For one call of a layer of one of the `towers`, whose input is `hidden`."""
        if not (layer.training and torch.is_grad_enabled()):
            return nullcontext()
        if not is_checkpointed(layer):
            _require_a_checkpoint(towers)
            return nullcontext()
        hidden_shape = hidden.shape

        def pack(saved: Tensor) -> Fetch:
            if saved.shape == hidden_shape:
                return self.store(saved)
            kept = saved.detach()  # such as the rotary tables, which all layers share
            return lambda: kept

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda fetch: fetch())

    def store(self, tensor: Tensor) -> Fetch:
        """Copy the tensor to host memory. Returns a function that brings it back."""
        # Both copies are queued on the tensor's own stream, so the host never waits, and their order is safe.
        device = tensor.device
        copy = torch.empty_like(tensor, device="cpu", pin_memory=device.type != "cpu")
        copy.copy_(tensor.detach(), non_blocking=True)
        return lambda: copy.to(device, non_blocking=True)


def is_checkpointed(layer: nn.Module) -> bool:
    """By transformers, or by torch's `checkpoint_wrapper`."""
    for module in layer.modules():
        if vars(module).get("gradient_checkpointing") or CHECKPOINT_FUNCTION in vars(module):
            return True
    return False


def _require_a_checkpoint(towers: Sequence[SplitTower]) -> None:
    if not any(is_checkpointed(layer) for tower in towers for layer in tower.layers):
        raise SpcoreError(
            "offload_activations=True moves the inputs of checkpointed layers to the host, and no layer is "
            "checkpointed. Call model.activation_checkpointing_enable() (gradient_checkpointing_enable() in older "
            "transformers) or use checkpoint_wrapper, or leave it out."
        )
