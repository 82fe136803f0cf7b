"""The ranks that share a sequence. All of spcore's traffic goes through `Group`."""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from spcore.compat.torch import host_timeout
from spcore.distributed.links import Links
from spcore.distributed.startup import default_device
from spcore.errors import SpcoreError

_HOST = torch.device("cpu")
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"  # before 2.13


@dataclass(eq=False)
class Transfer:
    """Sends and receives in flight. It keeps their buffers alive, and stays among the `pending` until it has ended."""

    works: list[Any] = field(default_factory=list)
    sent: list[Tensor] = field(default_factory=list)
    staged: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    pending: list[Transfer] | None = field(default=None, repr=False)

    def wait(self) -> None:
        if self.pending is not None:
            self.pending.remove(self)
            self.pending = None
        for work in self.works:
            work.wait()
        for target, buffer in self.staged:
            target.copy_(buffer)
        self.works, self.sent, self.staged = [], [], []


# By process group: its links are shared by all the models that use it.
_pending: WeakKeyDictionary[dist.ProcessGroup, list[Transfer]] = WeakKeyDictionary()


class Group:
    """A process group, or a single rank without one. `sent_bytes` counts what `transfer` has sent.

    A thread holds `turn` for a whole call of a model: the call changes the model's modules while it runs, and two
    calls' collectives would get mixed up.
    """

    def __init__(self, process_group: dist.ProcessGroup | None) -> None:
        self.process_group = process_group
        self.rank = 0 if process_group is None else dist.get_rank(process_group)
        self.size = 1 if process_group is None else dist.get_world_size(process_group)
        self.sent_bytes = 0
        self.turn = threading.RLock()
        self._pending = [] if process_group is None else _pending.setdefault(process_group, [])
        self._generating = False
        self._device: torch.device | None = None

    @classmethod
    def of(cls, group: Any) -> Group:
        """Accept a `ProcessGroup`, a 1-D `DeviceMesh`, or None for the world."""
        if isinstance(group, Group):
            return group
        if group is None:
            return cls(dist.group.WORLD if dist.is_available() and dist.is_initialized() else None)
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

    def __deepcopy__(self, memo: dict[int, Any]) -> Group:
        return self

    def __reduce__(self) -> NoReturn:
        raise SpcoreError("A parallel model cannot be pickled. Save its state_dict, or call spcore.restore first.")

    @cached_property
    def _backends(self) -> dict[str, str]:
        """Device type -> backend."""
        if self.process_group is None:
            return {"cpu": ""}
        pairs = (pair.split(":") for pair in dist.get_backend_config(self.process_group).split(","))
        return {device: backend for device, backend in pairs}

    @property
    def control_device(self) -> torch.device:
        """Where small control messages live: the host if the backend can send from there, else the model's device."""
        if self.process_group is None or "cpu" in self._backends:
            return _HOST
        return self._device or self.process_group.bound_device_id or default_device(next(iter(self._backends)))

    def follow(self, device: torch.device) -> None:
        """Send control messages from the device that this rank computes on, whichever one is current."""
        if device.type in self._backends:
            self._device = device

    def check_serves(self, device: torch.device, what: str) -> None:
        if self.process_group is not None and self.size > 1 and device.type not in self._backends:
            served = " or ".join(f"{kind} ({backend})" for kind, backend in self._backends.items())
            raise SpcoreError(
                f"{what} is on {device.type}, but the process group only sends tensors that are on {served}. "
                "Move it to the device that spcore.init() returns, or use a group with a backend for its device."
            )

    @cached_property
    def hosts(self) -> tuple[int, ...]:
        """For each rank, the first rank on its host. The first use is a collective."""
        names = self.gather_objects(socket.gethostname())
        return tuple(names.index(name) for name in names) if None not in names else (0,) * self.size

    def transfer(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer:
        """Start sending to and receiving from peers, by group rank. Empty tensors are left out on both sides.

        Two ranks must start the transfers between them in the same order. Receive buffers must be contiguous.
        """
        transfer, operations = Transfer(), []
        for peer, target in receives.items():
            if target.numel():
                buffer = torch.empty_like(target, device="cpu") if self._needs_staging(target) else target
                if buffer is not target:
                    transfer.staged.append((target, buffer))
                operations.append(dist.P2POp(dist.irecv, buffer, group=self.process_group, group_peer=peer))
        for peer, source in sends.items():
            if source.numel():
                buffer = (source.cpu() if self._needs_staging(source) else source).detach().contiguous()
                transfer.sent.append(buffer)
                self.sent_bytes += buffer.nbytes
                operations.append(dist.P2POp(dist.isend, buffer, group=self.process_group, group_peer=peer))
        if not operations:
            return transfer
        transfer.works = dist.batch_isend_irecv(operations)
        return self._started(transfer)

    def _started(self, transfer: Transfer) -> Transfer:
        transfer.pending = self._pending
        self._pending.append(transfer)
        return transfer

    def finish_transfers(self) -> None:
        """Wait for those that an error has left in flight. One that was dropped would stall the next on its link."""
        while self._pending:
            self._pending[0].wait()

    def all_to_all(self, sent: Tensor, sent_sizes: list[int], received: Tensor, received_sizes: list[int]) -> Transfer:
        """Start an exchange in which every rank takes part. The flat buffers hold a part for each rank, in order."""
        self.sent_bytes += (len(sent) - sent_sizes[self.rank]) * sent.element_size()
        work = dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self.process_group, async_op=True)
        return self._started(Transfer([work], [sent]))

    def has_all_to_all(self, device: torch.device) -> bool:
        """gloo would run several at once on its threads, and so delay the first, which the computation waits for."""
        return self.process_group is not None and self._backends.get(device.type, "gloo") != "gloo"

    def _needs_staging(self, tensor: Tensor) -> bool:
        # gloo's point-to-point calls crash on anything but host memory.
        return tensor.device.type != "cpu" and self._backends.get(tensor.device.type, "gloo") == "gloo"

    def sum_(self, tensor: Tensor) -> Tensor:
        """Sum a contiguous tensor over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.process_group)
        return tensor

    def start_sum_(self, tensor: Tensor) -> Transfer:
        """Start `sum_`. Every rank must start it at the same point among its transfers and collectives."""
        works = [dist.all_reduce(tensor, group=self.process_group, async_op=True)] if self.size > 1 else []
        return Transfer(works, sent=[tensor])

    def broadcast_(self, tensor: Tensor) -> Tensor:
        """Overwrite a contiguous tensor with the first rank's."""
        if self._generating and (links := self._links_for(tensor)) is not None:
            return links.broadcast_(tensor)
        if self.size > 1:
            buffer = self._within_reach(tensor)
            dist.broadcast(buffer, group=self.process_group, group_src=0)
            tensor.copy_(buffer)
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, of one shape, as `[size, ...]`. Not differentiable."""
        if self.size == 1:
            return tensor[None]
        mine = self._within_reach(tensor).ravel()
        result = mine.new_empty(self.size * mine.numel())
        getattr(dist, _ALL_GATHER)(result, mine, group=self.process_group)
        return result.view(self.size, *tensor.shape).to(tensor.device)

    def _within_reach(self, tensor: Tensor) -> Tensor:
        # `generate` keeps its tokens and scores where the caller put the prompt, which may be the host.
        return tensor.to(self.control_device, non_blocking=True) if tensor.is_cpu else tensor

    def anywhere(self, flag: bool) -> bool:
        """Whether it is true on any rank."""
        return bool(self.stack(torch.tensor([flag], dtype=torch.uint8)).any())

    def stack_now(self, tensor: Tensor) -> Tensor:
        """`stack`, for a small tensor on which the next operation waits."""
        links = self._links_for(tensor)
        return self.stack(tensor) if links is None else links.stack(tensor)

    def meet(self, *numbers: int) -> list[list[int]]:
        """Every rank's numbers, at the start of a call. Links that any rank has cut connect again on next use."""
        self.finish_transfers()
        cut = getattr(vars(self).get("_links"), "broken", False)
        mine = torch.tensor([*numbers, cut], device="cpu")
        rows = (self.stack_now(mine) if self._generating else self.stack(mine)).tolist()
        if any(row[-1] for row in rows):
            vars(self).pop("_links", None)
        return [row[:-1] for row in rows]

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Inside, `meet` and `broadcast_` use the links too and an error cuts them, so no peer is left waiting."""
        before, self._generating = self._generating, True
        try:
            yield
        except BaseException:
            if (links := vars(self).get("_links")) is not None:
                links.cut()
            raise
        finally:
            self._generating = before

    def _links_for(self, tensor: Tensor) -> Links | None:
        return self._links if tensor.is_cpu and self.size > 1 and tensor.numel() else None

    @cached_property
    def _links(self) -> Links | None:
        if self.process_group is None or self._backends.get("cpu") != "gloo":
            return None
        return Links.connect(self.rank, self.gather_objects, host_timeout(self.process_group))

    def gather_objects(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        device = self.control_device  # torch sends objects from the current device
        with nullcontext() if device == _HOST else torch.get_device_module(device).device(device):
            dist.all_gather_object(values, value, group=self.process_group)
        return values
