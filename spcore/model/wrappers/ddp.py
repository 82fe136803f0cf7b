"""DistributedDataParallel: which gradients it averages, and over whom."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from spcore.compat.torch import ddp_parameter_count, ddp_parameters
from spcore.distributed.group import Group

_counts: WeakKeyDictionary[DistributedDataParallel, int] = WeakKeyDictionary()


def covers(group: Group, process_group: dist.ProcessGroup) -> bool:
    """Whether the process group has all the ranks of `group`."""
    mine = set(dist.get_process_group_ranks(group.process_group))
    return mine <= set(dist.get_process_group_ranks(process_group))


def averaged_by(wrapper: DistributedDataParallel | None, group: Group) -> set[int]:
    """The ids of the parameters whose gradients the wrapper is sure to average over all of `group`."""
    if wrapper is None or not covers(group, wrapper.process_group):
        return set()
    if wrapper not in _counts:
        _counts[wrapper] = ddp_parameter_count(wrapper)
    trainable = {id(parameter) for parameter in ddp_parameters(wrapper) if parameter.requires_grad}
    # DDP never learns of a parameter that is unfrozen after wrapping, and does not tell which ones it has.
    return trainable if len(trainable) <= _counts[wrapper] else set()
