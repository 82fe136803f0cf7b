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
    """The state of a parameter's gradient on one rank.

    Attributes:
        present: there is a gradient.
        dense: it is not sparse.
        unaveraged: it is still this rank's own, and not yet the mean.
    """

    present: bool
    dense: bool
    unaveraged: bool


def status_of(parameter: nn.Parameter) -> Status:
    """The status of a gradient that nothing has averaged yet."""
    if parameter.grad is None:
        return Status(present=False, dense=False, unaveraged=False)
    return Status(present=True, dense=not parameter.grad.is_sparse, unaveraged=True)


@torch.no_grad()
def average_parameters(statuses: Mapping[nn.Parameter, Status], group: Group) -> None:
    """Average `.grad`. One that is None on some ranks counts as zero there; one that is None on all stays None."""
    if not statuses:
        return
    on_any_rank = _on_any_rank(statuses, group)
    waiting = [parameter for parameter, status in on_any_rank.items() if status.present and status.unaveraged]
    grads = [dense_gradient(parameter) for parameter in waiting]
    average_(grads, group)
    for parameter, grad in zip(waiting, grads, strict=True):
        parameter.grad = grad
    for parameter, status in on_any_rank.items():
        if not status.present:
            parameter.grad = None
        elif not status.dense:  # sparse wherever there is one, as its optimiser expects
            parameter.grad = dense_gradient(parameter).to_sparse(1)


def _on_any_rank(statuses: Mapping[nn.Parameter, Status], group: Group) -> dict[nn.Parameter, Status]:
    """A collective. Each field of the result is true if it is so on any rank."""
    flags = torch.tensor(list(statuses.values()), dtype=torch.int32, device="cpu")
    counts = group.all_reduce_(flags.to(group.control_device, non_blocking=True)).tolist()
    return {parameter: Status(*row) for parameter, row in zip(statuses, counts, strict=True)}


def dense_gradient(parameter: nn.Parameter) -> Tensor:
    """`.grad` itself if it is dense, and zeros if there is none."""
    return zero_gradient(parameter) if parameter.grad is None else parameter.grad.to_dense()


def zero_gradient(parameter: nn.Parameter) -> Tensor:
    """Zeros in the dtype of the parameter's gradient, which need not be the parameter's own."""
    return torch.zeros_like(parameter, dtype=parameter.grad_dtype if parameter.is_leaf else None)


@torch.no_grad()
def average_(grads: Iterable[Tensor], group: Group) -> None:
    """Replace each tensor with its mean over the ranks, with one all-reduce for each bucket."""
    for bucket in buckets(grads):
        flat = group.all_reduce_(flatten(bucket)).div_(group.size)
        means = flat.split([grad.numel() for grad in bucket])
        for grad, mean in zip(bucket, means, strict=True):
            grad.copy_(mean.view(grad.shape))


def flatten(grads: Sequence[Tensor], *, copy: bool = False) -> Tensor:
    """One contiguous vector to sum, in at least float32. Without `copy`, it may be a view of the only gradient."""
    sum_dtype = torch.promote_types(grads[0].dtype, torch.float32)
    if len(grads) == 1:
        return grads[0].reshape(-1).to(sum_dtype, copy=copy).contiguous()
    return torch.cat([grad.reshape(-1) for grad in grads]).to(sum_dtype)


def buckets(tensors: Iterable[Bucketed]) -> Iterator[list[Bucketed]]:
    """Group consecutive tensors of one dtype and device, up to a bucket's size. A larger tensor is a bucket alone."""
    bucket: list[Bucketed] = []
    size = 0
    for tensor in tensors:
        if bucket:
            is_alike = tensor.dtype == bucket[0].dtype and tensor.device == bucket[0].device
            if not is_alike or size + tensor.numel() > _BUCKET_ELEMENTS:
                yield bucket
                bucket = []
                size = 0
        bucket.append(tensor)
        size += tensor.numel()
    if bucket:
        yield bucket
