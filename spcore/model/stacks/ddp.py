"""DistributedDataParallel: which gradients it averages, and over whom."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from spcore.distributed.group import Group

_counts: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def running() -> Any:
    """The DDP wrapper through which the model is being called, if any. One that is bypassed reduces nothing."""
    return DistributedDataParallel._active_ddp_module


def covers(group: Group, *process_groups: Any) -> bool:
    """Whether one of the process groups has all the ranks of `group`."""
    mine = set(dist.get_process_group_ranks(group.process_group))
    return any(mine <= set(dist.get_process_group_ranks(other)) for other in process_groups)


def averaged_by(wrapper: Any, group: Group) -> set[int]:
    """The ids of the parameters whose gradients the wrapper is sure to average over all of `group`."""
    if wrapper is None or not covers(group, wrapper.process_group):
        return set()
    if wrapper not in _counts:
        _counts[wrapper] = wrapper._get_ddp_logging_data().get("num_parameter_tensors", -1)
    trainable = {id(parameter) for parameter in wrapper._module_parameters if parameter.requires_grad}
    # DDP never learns of a parameter that is unfrozen after wrapping, and does not tell which ones it has.
    return trainable if len(trainable) <= _counts[wrapper] else set()
