"""The ranks that share a sequence, and the `torch.distributed` calls between them."""

from __future__ import annotations

import socket
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NoReturn, Self, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from spcore.distributed.startup import default_device
from spcore.errors import SpcoreError

Value = TypeVar("Value")
_CPU = torch.device("cpu")
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"  # before 2.13


@dataclass(eq=False)
class Transfer:
    """Communication that has been started, and must be waited for.

    Attributes:
        works: torch's handles.
        sent: the buffers being sent, which must stay alive until the end.
        staged: pairs of a target on a device, and the CPU buffer that receives in its place.
        pending: the list of the group's unfinished transfers, while this one is in it.
    """

    works: list[dist.Work] = field(default_factory=list)
    sent: list[Tensor] = field(default_factory=list)
    staged: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    pending: list[Transfer] | None = field(default=None, repr=False)

    def wait(self) -> None:
        """Finish the transfer and release its buffers. A second call does nothing."""
        if self.pending is not None:
            self.pending.remove(self)
            self.pending = None
        for work in self.works:
            work.wait()
        for target, buffer in self.staged:
            target.copy_(buffer)
        self.works, self.sent, self.staged = [], [], []


# Unfinished transfers are listed by process group, since all the models that use one share its connections.
_pending: WeakKeyDictionary[dist.ProcessGroup, list[Transfer]] = WeakKeyDictionary()


class Group:
    """The ranks that share a sequence: a process group, or a single rank without one.

    A plugin gets one as `layout.group`, and passes it on to `Layout.contiguous`. Only `rank` and `size` are public.
    Every other member is internal and may change: move data with the methods of `Layout`.

    Attributes:
        rank: This process's number within the group, from 0.
        size: The number of ranks.
    """

    def __init__(self, process_group: dist.ProcessGroup | None) -> None:
        self.process_group = process_group
        self.rank = 0 if process_group is None else dist.get_rank(process_group)
        self.size = 1 if process_group is None else dist.get_world_size(process_group)
        self.sent_bytes = 0  # by `transfer` and `all_to_all`, so far
        # A thread holds this for a whole call of a model: the call changes the model's modules while it runs, and two
        # calls' collectives would get mixed up.
        self.call_lock = threading.RLock()
        self._pending = [] if process_group is None else _pending.setdefault(process_group, [])
        self._compute_device: torch.device | None = None

    @classmethod
    def of(cls, group: Group | dist.ProcessGroup | DeviceMesh | None) -> Group:
        """Wrap what a user has passed: a `ProcessGroup`, a 1-D `DeviceMesh`, or None for the world."""
        if isinstance(group, Group):
            return group
        if group is None:
            has_world = dist.is_available() and dist.is_initialized()
            return cls(dist.group.WORLD if has_world else None)
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise SpcoreError(
                    f"The mesh has {group.ndim} dimensions. Pass its sequence dimension alone, as in mesh['sp']."
                )
            return cls(group.get_group())
        if not isinstance(group, dist.ProcessGroup):
            raise SpcoreError(
                f"`group` is {group!r}. Pass a ProcessGroup that this rank belongs to, a 1-D DeviceMesh, or None."
            )
        return cls(group)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise SpcoreError("A parallel model cannot be pickled. Save its state_dict, or call spcore.restore first.")

    # Devices and backends

    @cached_property
    def backends(self) -> dict[str, str]:
        """The backend for each device type that the group can send from, as in `{"cuda": "nccl"}`."""
        if self.process_group is None:
            return {"cpu": ""}
        backends = {}
        for entry in dist.get_backend_config(self.process_group).split(","):
            device_type, backend = entry.split(":")
            backends[device_type] = backend
        return backends

    @property
    def control_device(self) -> torch.device:
        """Where small control messages live: on the CPU if a backend can send from there, else with the model."""
        if self.process_group is None or "cpu" in self.backends:
            return _CPU
        if self._compute_device is not None:
            return self._compute_device
        if self.process_group.bound_device_id is not None:
            return self.process_group.bound_device_id
        return default_device(next(iter(self.backends)))

    def use_device(self, device: torch.device) -> None:
        """Note the device that this rank computes on, for `control_device`. It need not be the current one."""
        if device.type in self.backends:
            self._compute_device = device

    def check_can_send(self, device: torch.device, what: str) -> None:
        """Raise unless the group has a backend for `device`. `what` names the tensor or module that is on it."""
        if self.process_group is not None and self.size > 1 and device.type not in self.backends:
            served = " or ".join(f"{device_type} ({backend})" for device_type, backend in self.backends.items())
            raise SpcoreError(
                f"{what} is on {device.type}, but the process group only sends tensors that are on {served}. "
                "Move it to the device that spcore.init() returns, or use a group with a backend for its device."
            )

    @cached_property
    def nodes(self) -> tuple[int, ...]:
        """For each rank, the first rank on its node. The first use is a collective."""
        names = self.all_gather_objects(socket.gethostname())
        if None in names:  # torch's fake process group gathers nothing
            return (0,) * self.size
        return tuple(names.index(name) for name in names)

    # Communication that overlaps with computation

    def transfer(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer:
        """Start sending to and receiving from peers, by group rank. Empty tensors are left out on both sides.

        Two ranks must start the transfers between them in the same order. Receive buffers must be contiguous.
        """
        transfer = Transfer()
        operations = []
        for peer, target in receives.items():
            if target.numel() == 0:
                continue
            buffer = target
            if self._needs_staging(target):
                buffer = torch.empty_like(target, device="cpu")
                transfer.staged.append((target, buffer))
            operations.append(dist.P2POp(dist.irecv, buffer, group=self.process_group, group_peer=peer))
        for peer, source in sends.items():
            if source.numel() == 0:
                continue
            buffer = source.cpu() if self._needs_staging(source) else source
            buffer = buffer.detach().contiguous()
            transfer.sent.append(buffer)
            self.sent_bytes += buffer.nbytes
            operations.append(dist.P2POp(dist.isend, buffer, group=self.process_group, group_peer=peer))
        if not operations:
            return transfer
        transfer.works = dist.batch_isend_irecv(operations)
        return self._track(transfer)

    def all_to_all(self, sent: Tensor, sent_sizes: list[int], received: Tensor, received_sizes: list[int]) -> Transfer:
        """Start an all-to-all. The flat buffers hold a part for each rank, in order, with these numbers of elements."""
        self.sent_bytes += (len(sent) - sent_sizes[self.rank]) * sent.element_size()
        work = dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self.process_group, async_op=True)
        return self._track(Transfer([work], [sent]))

    def has_all_to_all(self, device: torch.device) -> bool:
        """Whether to use `all_to_all` for tensors on `device`, and not `transfer`.

        gloo would run several at once on its threads, and so delay the first, which the computation waits for.
        """
        return self.process_group is not None and self.backends.get(device.type, "gloo") != "gloo"

    def start_all_reduce_(self, tensor: Tensor) -> Transfer:
        """Start `all_reduce_`. Every rank must start it at the same point among its transfers and collectives."""
        if self.size == 1:
            return Transfer(sent=[tensor])
        work = dist.all_reduce(tensor, group=self.process_group, async_op=True)
        return Transfer([work], sent=[tensor])

    def finish_transfers(self) -> None:
        """Wait for those that an error has left in flight. One that was dropped would stall the next to its peer."""
        while self._pending:
            self._pending[0].wait()

    def _track(self, transfer: Transfer) -> Transfer:
        transfer.pending = self._pending
        self._pending.append(transfer)
        return transfer

    def _needs_staging(self, tensor: Tensor) -> bool:
        # gloo's point-to-point calls crash on anything but host memory.
        return tensor.device.type != "cpu" and self.backends.get(tensor.device.type, "gloo") == "gloo"

    # Blocking collectives. None of them is differentiable.

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        """Sum a contiguous tensor over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.process_group)
        return tensor

    def broadcast_(self, tensor: Tensor) -> Tensor:
        """Overwrite a contiguous tensor with the first rank's."""
        if self.size > 1:
            buffer = self._sendable(tensor)
            dist.broadcast(buffer, group=self.process_group, group_src=0)
            tensor.copy_(buffer)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, of one shape, as `[size, ...]`."""
        if self.size == 1:
            return tensor[None]
        mine = self._sendable(tensor).ravel()
        result = mine.new_empty(self.size * mine.numel())
        getattr(dist, _ALL_GATHER)(result, mine, group=self.process_group)
        return result.view(self.size, *tensor.shape).to(tensor.device)

    def all_gather_ints(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's numbers. All pass equally many."""
        return self.all_gather(torch.tensor(numbers, device="cpu")).tolist()

    def all_gather_objects(self, value: Value) -> list[Value]:
        """Every rank's value, which must be picklable."""
        if self.size == 1:
            return [value]
        values: list = [None] * self.size
        device = self.control_device
        if device == _CPU:
            dist.all_gather_object(values, value, group=self.process_group)
        else:
            with torch.get_device_module(device).device(device):  # torch sends objects from the current device
                dist.all_gather_object(values, value, group=self.process_group)
        return values

    def any_rank(self, flag: bool) -> bool:
        """Whether `flag` is true on any rank."""
        return bool(self.all_gather(torch.tensor([flag], dtype=torch.uint8)).any())

    def _sendable(self, tensor: Tensor) -> Tensor:
        # `generate` keeps its tokens and scores where the caller put the prompt, which may be the CPU.
        return tensor.to(self.control_device, non_blocking=True) if tensor.is_cpu else tensor
