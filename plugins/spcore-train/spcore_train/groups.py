"""A sequence group as one device. Everything else in this package builds on this definition.

A group has one index among the groups, and one value for anything that is asked of a device: its first rank's.
"""

from __future__ import annotations

import random
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import find_device, send_to_device
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.data import DistributedSampler

from spcore import SpcoreError
from spcore_train.data import from_first_rank, make_mesh

Value = TypeVar("Value")


class Groups:
    """The world, divided into groups of neighbouring ranks.

    Attributes:
        size: The number of ranks in a group, those along the model's tensor axis included.
        sequence_size: How many of them split the tokens.
        tensor_size: How many ranks that axis has.
        is_checked: Whether accelerate has been seen to count these groups.
        first_is_alone: Whether this rank runs code that the rest of its group does not; see `once.py`. Its gathers
            and reductions then leave them out.
    """

    def __init__(self, sequence_size: int, tensor_size: int = 1) -> None:
        self.size = sequence_size if tensor_size == 1 else sequence_size * tensor_size  # `connect` checks its type
        self.sequence_size = sequence_size
        self.tensor_size = tensor_size
        self.is_checked = False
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
        if dist.is_initialized():
            if self.tensor_size > 1 and dist.get_world_size() % self.size:
                raise SpcoreError(
                    f"sequence_parallel_size={self.sequence_size} times the model's tp_size of "
                    f"{self.tensor_size} does not divide the {dist.get_world_size()} ranks. Choose one that does."
                )
            _ = self.mesh
        elif self.size != 1:
            raise SpcoreError(
                "torch.distributed is not initialised. Launch with torchrun. On CPUs, accelerate also needs "
                "`use_cpu=True` in the trainer's arguments, `Accelerator(cpu=True)` or ACCELERATE_USE_CPU=true."
            )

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

    @cached_property
    def sequence(self) -> ProcessGroup:
        """The ranks of this rank's group that hold the same heads. All ranks make the first use together."""
        if self.tensor_size == 1:
            return self.within
        shape = (self.count, self.sequence_size, self.tensor_size)
        return init_device_mesh(self.device.type, shape).get_group(1)

    def on_device(self) -> AbstractContextManager[None]:
        """For a collective on a thread of its own, whose current device is not yet this rank's."""
        return nullcontext() if self.device.type == "cpu" else torch.accelerator.device_index(self.device.index)

    def first_ranks(self, value: Value) -> Value:
        """The group's value of anything that can be pickled. Its tensors arrive on the CPU."""
        if self.size == 1 or self.first_is_alone:
            return value
        return from_first_rank(value, self.mesh["sequence"])

    def first_ranks_batch(self, batch: Value) -> Value:
        """The same, but on the device if the loader has put this rank's batch there."""
        shared = self.first_ranks(batch)
        if self.is_first:
            return batch
        device = find_device(batch)
        return shared if device is None else send_to_device(shared, device)

    def first_ranks_tensor(self, tensor: Tensor) -> Tensor:
        """The group's value of a tensor that has one shape on all of its ranks."""
        if self.size == 1 or self.first_is_alone:
            return tensor.detach().contiguous()
        shared = tensor.detach().to(self.device, copy=True).contiguous()
        dist.broadcast(shared, group=self.within, group_src=0)
        return shared.to(tensor.device)

    def refuse_sampler_by_rank(self, loader: Any) -> None:
        """A group reads only its first rank's batches, so the other ranks' shares would go unread."""
        sources = [loader]
        while sources:
            source = sources.pop()
            if isinstance(source, DistributedSampler) and self.size > 1 and source.num_replicas > self.count:
                raise SpcoreError(
                    f"A DistributedSampler makes {source.num_replicas} shares, and {self.count} groups would read one "
                    f"each. Give it num_replicas={self.count}, and rank=torch.distributed.get_rank() // {self.size}."
                )
            inner = (getattr(source, name, None) for name in ("sampler", "batch_sampler"))
            sources += [each for each in inner if each is not None]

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
