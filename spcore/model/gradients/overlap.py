"""Averages a layer's gradients while the backward pass goes on through the layers before it.

The reductions share their process group with attention's transfers, so every rank must start them at the same points.
The point is the layer's input: its gradient follows all of that layer's transfers, and precedes the next layer's. What
is sent there depends only on which parameters train, so a rank sends zeros for a gradient that it lacks.

Nothing relies on a gradient being complete by then. It is moved out of `.grad`, and its mean is added back, so what
arrives later (a shared weight, a penalty) is kept. Such a gradient is averaged again at the end of the pass, which
leaves the part that all ranks share as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from spcore.compat.torch import version_of
from spcore.distributed.averaging import Status, buckets, dense_gradient, flatten, status_of, zero_gradient
from spcore.distributed.group import Group, Transfer


class Boundaries:
    """Marks the layers' inputs in one call of the model.

    A parameter's first use is the last that the backward pass comes to, so it is sent there, and once.

    Args:
        unclaimed: The ids of the parameters that no earlier call has used since the last backward pass.
        reached: Is called with a layer's parameters when a backward pass comes to its input.
    """

    def __init__(self, unclaimed: set[int], reached: Callable[[list[nn.Parameter]], None]) -> None:
        self.claimed: set[int] = set()
        self._unclaimed = unclaimed
        self._reached = reached
        self.marked: list[bool] = []  # for the ranks to compare

    def mark(self, layer: nn.Module, hidden: Tensor) -> Tensor:
        """The input to give to the layer."""
        if not self._unclaimed or not torch.is_grad_enabled():
            return hidden
        parameters = [parameter for parameter in layer.parameters() if id(parameter) in self._unclaimed]
        self._unclaimed.difference_update(map(id, parameters))
        self.claimed.update(map(id, parameters))
        self.marked.append(hidden.requires_grad)
        if parameters and hidden.requires_grad:
            reached = self._reached  # the hook must not keep `self` alive
            hidden = hidden.view_as(hidden)  # a node that is this layer's alone, however the rank came by its tokens
            hidden.grad_fn.register_prehook(lambda grads: reached(parameters))  # type: ignore[union-attr]
        return hidden


@dataclass
class _Sent:
    """A parameter whose gradient has been sent.

    Attributes:
        status: Of all the gradient that this rank has had for it.
        grad: What spcore left in `.grad`. With its `version`, it tells whether more has arrived since.
    """

    parameter: nn.Parameter
    status: Status
    grad: Tensor
    version: int

    def note_arrivals(self) -> None:
        grad = self.parameter.grad
        if grad is not self.grad or version_of(self.grad) != self.version:
            dense = self.status.dense or not self.status.present
            self.status = Status(present=grad is not None, dense=dense, unaveraged=True)


class Overlap:
    """The reductions of one backward pass. One layer's are in flight at a time."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._accumulating: set[int] = set()
        self._sent: dict[int, _Sent] = {}
        self._in_flight: list[tuple[Transfer, Tensor, list[_Sent]]] = []

    def expect(self, parameters: Iterable[nn.Parameter]) -> None:
        """Call before the pass comes to them. A `.grad` that is there already stays the same tensor."""
        self._accumulating.update(id(parameter) for parameter in parameters if parameter.grad is not None)

    @torch.no_grad()
    def start(self, parameters: Sequence[nn.Parameter]) -> None:
        self.wait()
        try:
            for bucket in buckets(parameters):
                flat = flatten([dense_gradient(parameter) for parameter in bucket], copy=True)
                sent: list[_Sent] = []
                self._in_flight.append((self._group.start_all_reduce_(flat), flat, sent))
                for parameter in bucket:
                    sent.append(self._clear(parameter))
        except BaseException:
            # The traceback keeps this pass alive, so the means would arrive after the caller has cleared `.grad`.
            self.wait()
            raise

    def _clear(self, parameter: nn.Parameter) -> _Sent:
        grad = parameter.grad
        status = status_of(parameter)._replace(unaveraged=False)
        if grad is not None and status.dense and id(parameter) in self._accumulating:
            grad.zero_()
        else:  # a new gradient may share its memory with one that autograd still needs
            parameter.grad = grad = zero_gradient(parameter)
        sent = self._sent[id(parameter)] = _Sent(parameter, status, grad, version_of(grad))
        return sent

    @torch.no_grad()
    def wait(self) -> None:
        """Add the means in flight to `.grad`. On an accelerator the stream waits for them, and the host does not."""
        while self._in_flight:
            transfer, flat, bucket = self._in_flight.pop(0)
            transfer.wait()
            sizes = [sent.grad.numel() for sent in bucket]  # after an error, of only those that were moved out
            means = flat[: sum(sizes)].div_(self._group.size).split(sizes)
            for sent, mean in zip(bucket, means, strict=True):
                sent.note_arrivals()
                grad = sent.parameter.grad
                if grad is not None:  # otherwise it has been cleared, as after an error
                    sent.grad = grad.add_(mean.view(grad.shape))
                    sent.version = version_of(grad)

    def statuses(self) -> dict[nn.Parameter, Status]:
        """Of the parameters that were sent, at the end of the pass."""
        for sent in self._sent.values():
            sent.note_arrivals()
        return {sent.parameter: sent.status for sent in self._sent.values()}
