"""Models that transformers has loaded with tensor or expert parallelism.

The ranks along a tensor axis are neighbours and share a batch, so a group takes them in, and is still one device.
"""

from __future__ import annotations

from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from spcore import SpcoreError
from spcore_train.groups import Groups


def axis_size(model: object, name: str) -> int:
    """The `tp_size` or the `ep_size` that the model was loaded with."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if getattr(module, "is_distributed_loading_by_transformers", False):
            loaded: Any = module
            return getattr(loaded.config.distributed_config, name, None) or 1
    return 1


def refuse_in_accelerate_loop(model: nn.Module) -> None:
    if axis_size(model, "tp_size") > 1 or axis_size(model, "ep_size") > 1:
        raise SpcoreError(
            "An Accelerator cannot prepare a model that was loaded with tensor or expert parallelism. Use a Trainer "
            "with spcore_train.SequenceParallelMixin, or call spcore.parallelize in a loop of your own."
        )


def check_tensor_axis(model: object, groups: Groups) -> None:
    """The groups have to be known before a trainer's constructor runs, and under the launcher, before the script."""
    size = axis_size(model, "tp_size")
    if size not in (1, groups.tensor_size):
        raise SpcoreError(
            f"A model has tp_size={size}, but the groups were made for a tp_size of {groups.tensor_size}. Load the "
            "model first, pass it as `model` to a trainer with spcore_train.SequenceParallelMixin, and run the script "
            "without `-m spcore_train`."
        )


@torch.no_grad()
def keep_adapters_equal(model: nn.Module, groups: Groups) -> None:
    """For weights that are sharded along the tensor axis alone, as PEFT's are. Trainer and FSDP2 leave them out."""
    for weight in model.parameters():
        if weight.requires_grad and isinstance(weight, DTensor) and _is_on_one_tensor_axis(weight, groups):
            for copies in (groups.sequence, groups.across):
                dist.broadcast(weight.to_local(), group=copies, group_src=0)
            if groups.count > 1:
                weight.register_hook(partial(_mean_over_groups, groups))


def _is_on_one_tensor_axis(weight: DTensor, groups: Groups) -> bool:
    return len({rank // groups.tensor_size for rank in weight.device_mesh.mesh.flatten().tolist()}) == 1


def _mean_over_groups(groups: Groups, grad: Tensor) -> Tensor:
    total = cast(DTensor, grad.clone())
    dist.all_reduce(total.to_local(), group=groups.across)
    return total / groups.count
