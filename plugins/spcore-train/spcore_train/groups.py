"""A sequence group as one device. Everything else in this package builds on this definition.

A group has one index among the groups, and one value for anything that is asked of a device: its first rank's.
"""

from __future__ import annotations

import random
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from spcore_train.data import from_first_rank, make_mesh

Value = TypeVar("Value")


class Groups:
    """The world, divided into groups of neighbouring ranks.

    Attributes:
        size: The number of ranks in a group.
        first_is_alone: Whether this rank runs code that the rest of its group does not; see `once.py`. Its gathers
            and reductions then leave them out.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.first_is_alone = False

    @cached_property
    def device(self) -> torch.device:
        return PartialState().device

    @cached_property
    def mesh(self) -> DeviceMesh:
        """Made on first use, since a script under the launcher starts `torch.distributed` when it likes."""
        return make_mesh(self.size, self.device.type)

    def connect(self) -> None:
        """Check the size and make the mesh, on all ranks. A single process needs none."""
        if self.size != 1 or dist.is_initialized():
            _ = self.mesh

    @property
    def count(self) -> int:
        return dist.get_world_size() // self.size if dist.is_initialized() else 1

    @property
    def index(self) -> int:
        return dist.get_rank() // self.size if dist.is_initialized() else 0

    @property
    def rank_in_group(self) -> int:
        return dist.get_rank() % self.size if dist.is_initialized() else 0

    @property
    def is_first(self) -> bool:
        return self.rank_in_group == 0

    @cached_property
    def within(self) -> ProcessGroup:
        """The ranks of this rank's group."""
        return self.mesh["sequence"].get_group()

    @cached_property
    def across(self) -> ProcessGroup:
        """One rank of each group, in the groups' order."""
        return self.mesh["data"].get_group()

    def on_device(self) -> AbstractContextManager[None]:
        """For a collective on a thread of its own, whose current device is not yet this rank's."""
        return nullcontext() if self.device.type == "cpu" else torch.accelerator.device_index(self.device.index)

    def first_ranks(self, value: Value) -> Value:
        """The group's value of anything that can be pickled. Its tensors arrive on the CPU."""
        return value if self.size == 1 else from_first_rank(value, self.mesh["sequence"])

    def first_ranks_tensor(self, tensor: Tensor) -> Tensor:
        """A copy of the group's value of a tensor that has one shape on all of its ranks."""
        shared = tensor.detach().clone(memory_format=torch.contiguous_format)
        if self.size > 1 and not self.first_is_alone:
            dist.broadcast(shared, group=self.within, group_src=0)
        return shared

    def share_generators(self) -> None:
        """From here on, the group draws what its first rank would: in Python, NumPy and torch."""
        if self.size == 1:
            return
        has_accelerator = self.device.type != "cpu"
        module = torch.get_device_module(self.device)
        on_device = module.get_rng_state(self.device) if has_accelerator else None
        python, numpy, on_cpu, on_device = self.first_ranks(
            (random.getstate(), np.random.get_state(), torch.get_rng_state(), on_device)
        )
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(on_cpu)
        if has_accelerator:
            module.set_rng_state(on_device, self.device)
