"""Gathers, reductions and broadcasts in which each group takes part as one rank, with its first rank's value."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from spcore_train.groups import Groups


class GroupCollectives:
    """The collectives of `torch.distributed` that accelerate calls. It has no others, so none counts ranks."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups

    def all_gather(self, parts: list[Tensor], tensor: Tensor) -> None:
        dist.all_gather(parts, self._groups.first_ranks_tensor(tensor), group=self._groups.across)

    def all_gather_into_tensor(self, output: Tensor, tensor: Tensor) -> None:
        parts = output.view(self._groups.count, *tensor.shape).unbind()
        self.all_gather(list(parts), tensor)

    all_gather_single = all_gather_into_tensor

    def all_gather_object(self, parts: list[Any], value: Any) -> None:
        groups = self._groups
        if groups.first_is_alone:
            dist.all_gather_object(parts, value, group=groups.across)
            return
        of_each_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(of_each_rank, value if groups.is_first else None)
        parts[:] = of_each_rank[:: groups.size]

    def all_reduce(self, tensor: Tensor, op: ReduceOp.RedOpType = ReduceOp.SUM) -> None:
        tensor.detach().copy_(self._groups.first_ranks_tensor(tensor))
        dist.all_reduce(tensor, op, group=self._groups.across)

    def broadcast(self, tensor: Tensor, src: int) -> None:
        dist.broadcast(tensor, src * self._groups.size, group=self._listeners())

    def broadcast_object_list(self, values: list[Any], src: int) -> None:
        dist.broadcast_object_list(values, src * self._groups.size, group=self._listeners())

    def _listeners(self) -> ProcessGroup | None:
        return self._groups.across if self._groups.first_is_alone else None
