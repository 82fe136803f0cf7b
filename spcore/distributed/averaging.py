"""The mean of the ranks' gradients."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from spcore.distributed.group import Group

_BUCKET_ELEMENTS = 1 << 23
Bucketed = TypeVar("Bucketed", bound=Tensor)


class Status(NamedTuple):
    """Whether this rank has a gradient for a parameter, whether it is dense, and whether it awaits averaging."""

    present: bool
    dense: bool
    unaveraged: bool


def status_of(parameter: nn.Parameter) -> Status:
    present = parameter.grad is not None
    return Status(present, dense=parameter.grad is not None and not parameter.grad.is_sparse, unaveraged=present)


@torch.no_grad()
def average_parameters(statuses: Mapping[nn.Parameter, Status], group: Group) -> None:
    """Average `.grad`. One that is None on some ranks counts as zero there; one that is None on all stays None."""
    if not statuses:
        return
    mine = torch.tensor(list(statuses.values()), dtype=torch.int32, device="cpu")
    mine = mine.to(group.control_device, non_blocking=True)
    anywhere = {
        parameter: Status(*row) for parameter, row in zip(statuses, group.all_reduce_(mine).tolist(), strict=True)
    }
    waiting = [parameter for parameter, status in anywhere.items() if status.present and status.unaveraged]
    grads = [dense_gradient(parameter) for parameter in waiting]
    average_(grads, group)
    for parameter, grad in zip(waiting, grads, strict=True):
        parameter.grad = grad
    for parameter, status in anywhere.items():
        if not status.present:
            parameter.grad = None
        elif not status.dense:
            parameter.grad = dense_gradient(parameter).to_sparse(1)


def dense_gradient(parameter: nn.Parameter) -> Tensor:
    """`.grad` itself if it is dense, and zeros if there is none."""
    return zero_gradient(parameter) if parameter.grad is None else parameter.grad.to_dense()


def zero_gradient(parameter: nn.Parameter) -> Tensor:
    return torch.zeros_like(parameter, dtype=parameter.grad_dtype if parameter.is_leaf else None)


@torch.no_grad()
def average_(grads: Iterable[Tensor], group: Group) -> None:
    """In place, in buckets."""
    for bucket in buckets(grads):
        flat = group.all_reduce_(flatten(bucket)).div_(group.size)
        for grad, mean in zip(bucket, flat.split([grad.numel() for grad in bucket]), strict=True):
            grad.copy_(mean.view(grad.shape))


def flatten(grads: Sequence[Tensor], *, copy: bool = False) -> Tensor:
    """One contiguous vector to sum, in at least float32. Without `copy`, it may be a view of the only gradient."""
    exact = torch.promote_types(grads[0].dtype, torch.float32)
    if len(grads) == 1:
        return grads[0].reshape(-1).to(exact, copy=copy).contiguous()
    return torch.cat([grad.reshape(-1) for grad in grads]).to(exact)


def buckets(tensors: Iterable[Bucketed]) -> Iterator[list[Bucketed]]:
    bucket: list[Bucketed] = []
    size = 0
    for tensor in tensors:
        alike = bucket and (tensor.dtype, tensor.device) == (bucket[0].dtype, bucket[0].device)
        if bucket and (not alike or size + tensor.numel() > _BUCKET_ELEMENTS):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    if bucket:
        yield bucket
