"""Ring attention: queries stay at home, and the keys that they need arrive one peer ahead of the computation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from spcore.attention.config import AttentionConfig
from spcore.attention.exchange.failure import Failure
from spcore.attention.exchange.schedule import Schedule, Step
from spcore.attention.kernels.contract import Kernel, Work, work_for
from spcore.attention.kernels.merge import Softmax, Sum
from spcore.attention.mask import Mask, Pointwise
from spcore.distributed.group import Group, Transfer
from spcore.distributed.runs import take

# (latent [T, ...], *weights) -> (k [T, G, D], v [T, G, Dv])
Expand = Callable[..., tuple[Tensor, Tensor]]


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Tensors `[T, ...]` side by side, for one transfer."""
    if len(tensors) == 1:
        return tensors[0].flatten(1)
    return torch.cat([tensor.flatten(1) for tensor in tensors], dim=1)


def unpack(packed: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    parts = packed.split([shape.numel() for shape in shapes], dim=1)
    return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]


@dataclass(frozen=True)
class Ring:
    """`peers[block]` is the rank that holds this rank's heads for that block of tokens.

    What travels is the payload: `(k, v)`, or a latent that `expand` turns into them on arrival. An error of the
    computation waits in `failure`, for the caller to raise once its own transfers have ended too.
    """

    group: Group
    peers: Sequence[int]
    schedule: Schedule
    mask: Mask
    config: AttentionConfig
    kernel: Kernel
    expand: Expand | None = None
    needs_lse: bool = True
    failure: Failure = field(default_factory=Failure)

    def forward(
        self, q: Tensor, payload: Sequence[Tensor], weights: Sequence[Tensor], first_head: int
    ) -> tuple[Tensor, Tensor]:
        softmax = Softmax(q, self.config.value_size)
        for step, arrived in self._circulate(payload):
            if not step.tiles or self.failure.happened:
                continue
            with self.failure.deferred():
                k, v = arrived if self.expand is None else self.expand(*arrived, *weights)
                for piece in self.kernel.forward(q, k, v, self._work(step, q.device, first_head)):
                    softmax.add(*piece)
        return softmax.result()

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        payload: Sequence[Tensor],
        weights: Sequence[Tensor],
        out: Tensor,
        lse: Tensor,
        first_head: int,
    ) -> list[Tensor]:
        """The gradients of `q`, the payload and the weights. A peer's travel home while the next step computes."""
        dq = Sum(q)

        def from_keys(step: Step, k: Tensor, v: Tensor) -> list[Tensor]:
            dk, dv = Sum(k), Sum(v)
            pieces = self.kernel.backward(grad, q, k, v, out, lse, self._work(step, q.device, first_head))
            for queries, keys, dq_piece, dk_piece, dv_piece in pieces:
                dq.add(queries, dq_piece)
                dk.add(keys, dk_piece)
                dv.add(keys, dv_piece)
            return [dk.result(), dv.result()]

        own, *others = self.schedule.steps
        if own.tiles and not others and self.expand is None:  # nothing travels
            d_keys = self._or_zeros(payload, partial(from_keys, own, *(tensor.detach() for tensor in payload)))
            return [dq.result(), *d_keys]

        d_payload, d_weights = [Sum(t) for t in payload], [Sum(t) for t in weights]
        shapes = [tensor.shape[1:] for tensor in payload]
        returning: list[tuple[Transfer, Step, Tensor]] = []

        def collect(keep: int) -> None:
            while len(returning) > keep:
                transfer, step, buffer = returning.pop(0)
                transfer.wait()
                for total, part in zip(d_payload, unpack(buffer, shapes), strict=True):
                    total.add(step.sent.on(q.device), part)

        def differentiate(step: Step, arrived: Sequence[Tensor]) -> Sequence[Tensor]:
            return self._or_zeros(arrived, partial(from_payload, step, arrived))

        def from_payload(step: Step, arrived: Sequence[Tensor]) -> Sequence[Tensor]:
            if self.expand is None:
                return from_keys(step, *(tensor.detach() for tensor in arrived))
            inputs = [t.detach().requires_grad_() for t in (*arrived, *weights)]
            with torch.enable_grad():
                k, v = self.expand(*inputs)
            grads = torch.autograd.grad((k, v), inputs, from_keys(step, k.detach(), v.detach()))
            for total, piece in zip(d_weights, grads[len(arrived) :], strict=True):
                total.add(slice(None), piece)
            return grads[: len(arrived)]

        # Half of the own tiles hide the first keys' arrival, and half the last gradients' return.
        early, later = own.halves if others else (own, None)
        for step, arrived in self._circulate(payload, returning=True):
            if step is own:
                _add_all(d_payload, differentiate(early, arrived) if early.tiles else ())
                continue
            sends = {self.peers[step.source]: pack(differentiate(step, arrived))} if step.tiles else {}
            buffer = q.new_empty(step.sent.count, sum(shape.numel() for shape in shapes))
            returning.append((self.group.transfer(sends, {self.peers[step.target]: buffer}), step, buffer))
            collect(keep=1)
        if later is not None and later.tiles:
            _add_all(d_payload, differentiate(later, payload))
        collect(keep=0)
        return [total.result() for total in (dq, *d_payload, *d_weights)]

    def _or_zeros(self, tensors: Sequence[Tensor], gradients: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """The tensors' gradients; after a failure, something of their shape for the peers that are waiting."""
        if not self.failure.happened:
            with self.failure.deferred():
                return gradients()
        return [torch.zeros_like(tensor) for tensor in tensors]

    def _circulate(self, payload: Sequence[Tensor], returning: bool = False) -> Iterator[tuple[Step, Sequence[Tensor]]]:
        """Yield each step with its keys. With `returning`, the caller starts a transfer of its own in each."""
        shapes = [tensor.shape[1:] for tensor in payload]
        steps, arrived = self.schedule.steps, payload
        for step, following in pairwise(steps):
            # All ranks start the gradients of distance d before the keys of d + 2, whichever steps they skip.
            ahead = not returning or step is steps[0] or (following.target - step.target) % len(self.peers) == 1
            if not ahead:
                yield step, arrived
            rows = following.sent.on(payload[0].device)
            outgoing = pack([take(tensor, rows) for tensor in payload])
            buffer = outgoing.new_empty(following.keys.count, outgoing.shape[1])
            transfer = self.group.transfer(
                {self.peers[following.target]: outgoing}, {self.peers[following.source]: buffer}
            )
            if ahead:
                yield step, arrived
            transfer.wait()
            arrived = unpack(buffer, shapes)
        yield steps[-1], arrived

    def _work(self, step: Step, device: torch.device, first_head: int) -> Work:
        def local(function: Pointwise | None) -> Pointwise | None:
            if function is None:
                return None
            queries, keys = self.schedule.queries.numbers(device), step.keys.numbers(device)
            return lambda head, query, key: function(head + first_head, queries[query], keys[key])

        merged = self.needs_lse or any(other.tiles for other in self.schedule.steps if other is not step)
        allow, bias = local(self.mask.allow), local(self.mask.bias)
        return work_for(self.config, step.tiles, allow=allow, bias=bias, cache=step.cache, needs_lse=merged)


def _add_all(totals: Sequence[Sum], pieces: Sequence[Tensor]) -> None:
    for total, piece in zip(totals, pieces, strict=False):
        total.add(slice(None), piece)
