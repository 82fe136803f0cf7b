"""The mean of the ranks' gradients, and the check that ranks have gradients for the same parameters."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spcore.distributed.group import Group
from spcore.model.lazy import map_tensors

_BUCKET_ELEMENTS = 1 << 23


@torch.no_grad()
def average_parameters(parameters: Sequence[nn.Parameter], group: Group) -> None:
    """Average `.grad`. One that is None on some ranks counts as zero there; one that is None on all stays None."""
    if not parameters:
        return
    kinds = [(p.grad is not None, p.grad is not None and not p.grad.is_sparse) for p in parameters]
    counts = group.sum_(torch.tensor(kinds, dtype=torch.int32, device=group.control_device)).tolist()
    used = [(parameter, dense) for parameter, (present, dense) in zip(parameters, counts, strict=True) if present]
    grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p, _ in used]
    average_(grads, group)
    for (parameter, dense), grad in zip(used, grads, strict=True):
        parameter.grad = grad if dense else grad.to_sparse(1)


@torch.no_grad()
def average_(grads: Iterable[Tensor], group: Group) -> None:
    """In place, in buckets, summed in at least float32."""
    for bucket in _buckets(grads):
        flat = bucket[0].reshape(-1) if len(bucket) == 1 else torch.cat([grad.reshape(-1) for grad in bucket])
        flat = group.sum_(flat.to(torch.promote_types(flat.dtype, torch.float32)).contiguous()).div_(group.size)
        for grad, mean in zip(bucket, flat.split([grad.numel() for grad in bucket]), strict=True):
            grad.copy_(mean.view(grad.shape))


def _buckets(grads: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for grad in grads:
        if bucket and (
            size + grad.numel() > _BUCKET_ELEMENTS or (grad.dtype, grad.device) != (bucket[0].dtype, bucket[0].device)
        ):
            yield bucket
            bucket, size = [], 0
        bucket.append(grad)
        size += grad.numel()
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
