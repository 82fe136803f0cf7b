"""The mean of the ranks' gradients, and the check that ranks have gradients for the same parameters."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from spcore.distributed.group import Group
from spcore.model.lazy import map_tensors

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
    anywhere = {parameter: Status(*row) for parameter, row in zip(statuses, group.sum_(mine).tolist(), strict=True)}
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
        flat = group.sum_(flatten(bucket)).div_(group.size)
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


def reached_from(node: Any) -> set[int]:
    """The ids of the leaf tensors to which an autograd node passes gradients."""
    return set(map(id, _leaves([node], set())))


def weights_behind(output: Any, inputs: Any, known: Iterable[Tensor], tokens: Container[Any]) -> list[Any]:
    """The weights, other than the `known`, that `output` depends on but not through `inputs`.

    A hook may also make a leaf of an activation. So a bare tensor counts only if it is a vector or a matrix, and if
    its leading dimensions are none of the shapes in `tokens`.
    """

    def is_weight(leaf: Tensor) -> bool:
        leading = leaf.shape[:-1]
        return isinstance(leaf, nn.Parameter) or ((len(leading) < 2 or leading.numel() == 1) and leading not in tokens)

    ends: list[list[Any]] = [[], []]
    for nodes, value in zip(ends, (output, inputs), strict=True):
        map_tensors(value, lambda tensor, nodes=nodes: nodes.append(tensor.grad_fn) or tensor)  # type: ignore[misc]
    ours, leaves = set(map(id, known)), _leaves(ends[0], set(ends[1]))
    return [leaf for leaf in leaves if id(leaf) not in ours and is_weight(leaf)]


def _leaves(waiting: list[Any], seen: set[Any]) -> Iterator[Tensor]:
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if (leaf := getattr(node, "variable", None)) is not None:
                yield leaf
            waiting += [child for child, _ in node.next_functions]
