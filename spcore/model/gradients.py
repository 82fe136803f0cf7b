"""Averages the ranks' gradients, whose mean is the unsplit model's gradient."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn

from spcore.distributed.collectives import mean_over_ranks
from spcore.distributed.group import Group
from spcore.model.lazy import map_tensors

_BUCKET_ELEMENTS = 1 << 23


class GradientSync:
    def __init__(self, root: nn.Module, group: Group, mode: bool | Literal["auto"]) -> None:
        self.root, self.group, self.mode = root, group, mode
        self.postponed = False
        self._task = -1

    def watch(self, output: Any) -> None:
        """Have the gradients averaged in any backward pass through a call's `output`."""

        def hook(tensor: Tensor) -> Tensor:
            if tensor.grad_fn is not None:
                tensor.register_hook(self._on_backward)
            return tensor

        if self.mode and self.group.size > 1:
            map_tensors(output, hook)

    def _on_backward(self, grad: Tensor) -> None:
        task = torch._C._current_graph_task_id()
        if task == self._task or self.postponed:
            return
        self._task = task
        engine = torch.autograd.Variable._execution_engine
        if torch.autograd._is_checkpoint_valid():  # a plain backward(), which ends in `.grad`
            engine.queue_callback(self.average)
            return
        handles = [p.register_hook(lambda g: mean_over_ranks(g, self.group)) for p in self._parameters()]
        engine.queue_callback(lambda: [handle.remove() for handle in handles])

    def _parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.root.parameters() if parameter.requires_grad]

    @torch.no_grad()
    def average(self) -> None:
        """What earlier passes left in `.grad` is equal on all ranks, or still awaits this, so accumulation is exact."""
        parameters = self._parameters()
        present = [parameter.grad is not None for parameter in parameters]
        counts = self.group.sum_(torch.tensor(present, dtype=torch.int32, device=self.group.control_device)).tolist()
        grads = []
        for parameter in (parameter for parameter, count in zip(parameters, counts, strict=True) if count):
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            grads.append(parameter.grad)
        for bucket in _buckets(grads):
            exact = torch.promote_types(bucket[0].dtype, torch.float32)
            flat = self.group.sum_(torch.cat([grad.reshape(-1) for grad in bucket]).to(exact)).div_(self.group.size)
            for grad, mean in zip(bucket, flat.split([grad.numel() for grad in bucket]), strict=True):
                grad.copy_(mean.view(grad.shape))


def _buckets(grads: list[Tensor]) -> Iterator[list[Tensor]]:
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
