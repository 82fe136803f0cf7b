"""The device's process group: gloo behind the rules of NCCL and HCCL. It logs this rank's calls, on all groups."""

import os

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.distributed import distributed_c10d

from simulated.device import DEVICE, host_view
from simulated.ordering import Batch, Collective, Group, Message
from simulated.waits import note_wait

BACKEND = "simccl"
calls = []
_functional = torch.library.Library("_c10d_functional", "IMPL")


def install():
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # torch's flight recorder cannot follow a group written in Python
    dist.Backend.register_backend(BACKEND, ProcessGroup, devices=[DEVICE])
    dist.Backend.default_device_backend_map[DEVICE] = BACKEND
    dist.batch_isend_irecv = _as_one_call(dist.batch_isend_irecv)
    # DTensor gathers through a method that a process group written in Python cannot override.
    _functional.impl("all_gather_into_tensor", _functional_all_gather, "PrivateUse1")


def _as_one_call(batch_isend_irecv):
    def logged(operations):
        start = len(calls)
        works = batch_isend_irecv(operations)
        messages = tuple(message for call in calls[start:] for message in call.messages)
        pairs = [message[:2] for message in messages]
        assert len(set(pairs)) == len(pairs), "HCCL takes one send to a peer in a batch, and one receive from it"
        if messages:  # another backend logs none
            calls[start:] = [Batch(calls[start].group, messages)]
        return works

    return logged


def _functional_all_gather(tensor, size, group):
    group = distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
    gathered = tensor.new_empty(size * len(tensor), *tensor.shape[1:])
    group.all_gather_single(gathered, tensor.contiguous())
    return gathered


def _checked(tensor):
    """The host view of a tensor that NCCL would accept."""
    if tensor.device.type != DEVICE:
        raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
    own_index = int(os.environ["LOCAL_RANK"]) % torch.get_device_module(DEVICE).device_count()
    if tensor.device.index != own_index:
        raise RuntimeError(f"Duplicate GPU detected: the rank of {DEVICE}:{own_index} sends from {tensor.device}")
    if not torch.ops.aten.is_non_overlapping_and_dense(tensor):
        raise ValueError("Tensors must be non-overlapping and dense")
    return host_view(tensor)


def _finished(result):
    future = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


class ProcessGroup(dist.ProcessGroup):
    """Collectives finish before they return. Sends and receives stay in flight."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return BACKEND

    def _get_backend(self, device):
        return self

    @property
    def _device_types(self):
        return [torch.device(DEVICE)]

    @property
    def group_name(self):
        return distributed_c10d._world.pg_names[self]

    def _identity(self):
        return Group(self.group_name, tuple(dist.get_process_group_ranks(self)))

    def _log(self, name, tensor):
        calls.append(Collective(self._identity(), f"{name} of {tensor.numel()} {tensor.dtype}"))

    def _reduce(self, tensor, operation):
        is_mean = operation == dist.ReduceOp.AVG  # gloo has none
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.SUM if is_mean else operation
        self._gloo.allreduce([tensor], options).wait()
        return tensor.div_(self.size()) if is_mean else tensor

    def allreduce(self, tensors, opts=None):
        (tensor,) = tensors
        self._log("all-reduce", tensor)
        self._reduce(_checked(tensor), opts.reduceOp if opts else dist.ReduceOp.SUM)
        return _finished(tensors)

    def reduce_scatter_single(self, output, whole, opts):
        self._log("reduce-scatter", whole)
        reduced = self._reduce(_checked(whole).clone(), opts.reduceOp)
        _checked(output).view(-1).copy_(reduced.view(self.size(), -1)[self.rank()])
        return _finished([output])

    def broadcast(self, tensors, opts):
        (tensor,) = tensors
        self._log(f"broadcast from {opts.rootRank}", tensor)
        self._gloo.broadcast([_checked(tensor)], opts).wait()
        return _finished(tensors)

    def allgather(self, outputs, tensors, opts=None):
        (parts,), (tensor,) = outputs, tensors
        self._log("all-gather", tensor)
        self._gloo.allgather([[_checked(part) for part in parts]], [_checked(tensor)]).wait()
        return _finished(parts)

    def all_gather_single(self, output, tensor, opts=None):
        # FSDP2's input is a part of its output, hence the copy.
        self.allgather([output.view(-1).chunk(self.size())], [tensor.reshape(-1).clone()])
        return _finished([output])

    def all_to_all_single(self, output, tensor, output_sizes, input_sizes, opts=None):
        calls.append(Collective(self._identity(), f"all-to-all of {tensor.dtype}"))
        self._gloo.alltoall_base(_checked(output), _checked(tensor), output_sizes, input_sizes).wait()
        return _finished([output])

    # Their names in older versions of torch.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    def barrier(self, opts=None):
        calls.append(Collective(self._identity(), "barrier"))
        note_wait("barrier")
        self._gloo.barrier().wait()
        return _finished([])

    def send(self, tensors, peer, tag):
        (tensor,), group = tensors, self._identity()
        calls.append(Batch(group, (Message(dist.get_rank(), group.ranks[peer], tensor.nbytes),)))
        return self._gloo.send([_checked(tensor)], peer, 0)  # NCCL ignores tags

    def recv(self, tensors, peer, tag):
        (tensor,), group = tensors, self._identity()
        calls.append(Batch(group, (Message(group.ranks[peer], dist.get_rank(), tensor.nbytes),)))
        return self._gloo.recv([_checked(tensor)], peer, 0)
