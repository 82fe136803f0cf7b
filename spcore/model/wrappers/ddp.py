"""DistributedDataParallel: which gradients it averages, and over whom."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from spcore.compat.torch import ddp_parameter_count, ddp_parameters
from spcore.distributed.group import Group

_counts: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def covers(group: Group, *process_groups: Any) -> bool:
    """Whether one of the process groups has all the ranks of `group`."""
    mine = set(dist.get_process_group_ranks(group.process_group))
    return any(mine <= set(dist.get_process_group_ranks(other)) for other in process_groups)


def averaged_by(wrapper: Any, group: Group) -> set[int]:
    """The ids of the parameters whose gradients the wrapper is sure to average over all of `group`."""
    if wrapper is None or not covers(group, wrapper.process_group):
        return set()
    if wrapper not in _counts:
        _counts[wrapper] = ddp_parameter_count(wrapper)
    trainable = {id(parameter) for parameter in ddp_parameters(wrapper) if parameter.requires_grad}
    # DDP never learns of a parameter that is unfrozen after wrapping, and does not tell which ones it has.
    return trainable if len(trainable) <= _counts[wrapper] else set()
