"""Ring attention: queries stay where they are, and the keys that they need arrive one step ahead of the computation."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from spcore.attention.bias import LearnedBias, on_local_rows
from spcore.attention.config import AttentionConfig
from spcore.attention.exchange.failure import Failure
from spcore.attention.exchange.schedule import Schedule, Step
from spcore.attention.kernels.contract import Kernel, Work, work_for
from spcore.attention.kernels.dropout import Dropout, derive_seed, keep_rule
from spcore.attention.kernels.merge import Softmax, Sum
from spcore.attention.mask import Mask, Pointwise
from spcore.distributed.group import Group, Transfer
from spcore.distributed.runs import numbers, take

Expand = Callable[..., tuple[Tensor, Tensor]]
"""`(latent [tokens, ...], *weights)` -> `(k [tokens, kv_heads, head_size], v [tokens, kv_heads, value_size])`."""


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Tensors `[tokens, ...]` side by side as `[tokens, values]`, for one transfer."""
    if len(tensors) == 1:
        return tensors[0].flatten(1)
    return torch.cat([tensor.flatten(1) for tensor in tensors], dim=1)


def unpack(packed: Tensor, row_shapes: Sequence[torch.Size]) -> list[Tensor]:
    """The inverse of `pack`, as views."""
    parts = packed.split([shape.numel() for shape in row_shapes], dim=1)
    return [part.unflatten(1, shape) for part, shape in zip(parts, row_shapes, strict=True)]


@dataclass(frozen=True)
class Ring:
    """One layer's ring attention on this rank, without autograd.

    What travels is the payload: `(k, v)`, or a latent that `expand` turns into them on arrival. Under Ulysses the
    tensors hold only some of the heads, and `first_head` is the number of the first of those in the whole layer.

    Attributes:
        peers: for each block of the schedule, the rank that holds this rank's heads there.
        seed: of the dropout, if the config has any.
        dropouts: that of each call of the kernel, by its own seed, for the backward pass.
        needs_lse: whether the caller will use the log-sum-exp.
        failure: an error of the computation waits here, for the caller to raise once its own transfers have ended too.
        bias_gradient: in a backward pass that trains the mask's learned bias, this rank's part of it is summed here.
    """

    group: Group
    peers: Sequence[int]
    schedule: Schedule
    mask: Mask
    config: AttentionConfig
    kernel: Kernel
    expand: Expand | None = None
    seed: int = 0
    dropouts: dict[int, Dropout] = field(default_factory=dict)
    needs_lse: bool = True
    failure: Failure = field(default_factory=Failure)
    bias_gradient: Tensor | None = None

    def forward(
        self, q: Tensor, payload: Sequence[Tensor], weights: Sequence[Tensor], first_head: int
    ) -> tuple[Tensor, Tensor]:
        """`q [tokens, heads, head_size]` -> `out [tokens, heads, value_size]` and `lse [tokens, heads]`."""
        softmax = Softmax(q, self.config.value_size)
        for step, arrived in self.circulate(payload):
            if not step.tiles or self.failure.happened:
                continue
            with self.failure.deferred():
                k, v = arrived if self.expand is None else self.expand(*arrived, *weights)
                for piece in self.kernel.forward(q, k, v, self.work(step, q, first_head)):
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
        """The gradients of `q`, of each tensor of the payload, and of each weight."""
        return _Backward(self, grad, q, weights, out, lse, first_head).run(payload)

    def circulate(
        self, payload: Sequence[Tensor], *, gradients_return: bool = False
    ) -> Iterator[tuple[Step, Sequence[Tensor]]]:
        """Yield each step with its payload. The next step's is in flight while the caller computes.

        With `gradients_return`, the caller starts a transfer of its own in each step but the first.
        """
        row_shapes = [tensor.shape[1:] for tensor in payload]
        steps = self.schedule.steps
        arrived = payload
        for step, following in pairwise(steps):
            # Two ranks must start the transfers between them in one order, whichever steps each skips. So all start
            # the gradients of distance d before the keys of d + 2, even where that means not fetching ahead.
            fetches_ahead = not gradients_return or step is steps[0] or self._are_consecutive(step, following)
            if not fetches_ahead:
                yield step, arrived
            transfer, buffer = self._start_fetching(following, payload)
            if fetches_ahead:
                yield step, arrived
            transfer.wait()
            arrived = unpack(buffer, row_shapes)
        yield steps[-1], arrived

    def work(self, step: Step, q: Tensor, first_head: int) -> Work:
        """What the kernel is to do in this step."""
        device = q.device
        is_merged = self.needs_lse or any(other.tiles for other in self.schedule.steps if other is not step)
        allow = bias = None
        if self.mask.allow is not None:
            allow = self._on_local_rows(self.mask.allow, step, device, first_head)
        if self.mask.bias is not None:
            bias = self._on_local_rows(self.mask.bias, step, device, first_head)
        dropout = self._dropout(step, device, first_head) if self.config.dropout else None
        return work_for(
            self.config,
            step.tiles,
            allow=allow,
            bias=bias,
            cache=step.cache,
            needs_lse=is_merged,
            dropout=dropout,
            learned_bias=self._learned_bias(step, device, slice(first_head, first_head + q.shape[1])),
        )

    def _learned_bias(self, step: Step, device: torch.device, heads: slice) -> LearnedBias | None:
        if self.mask.learned_bias is None:
            return None
        bias = replace(self.mask.learned_bias, gradient=self.bias_gradient)
        queries, keys = self.schedule.queries, step.keys
        positions = (numbers(queries.runs), numbers(keys.runs)) if bias.by_distance else None
        return on_local_rows(bias, heads, queries.numbers(device), keys.numbers(device), positions)

    def _dropout(self, step: Step, device: torch.device, first_head: int) -> Dropout:
        # No two calls of a kernel, on any ranks, start at the same head, query and key.
        (first_query, _), (first_key, _) = self.schedule.queries.runs[0], step.keys.runs[0]
        call_seed = derive_seed(self.seed, first_head, first_query, first_key)
        if call_seed not in self.dropouts:
            keeps = self._on_local_rows(keep_rule(self.config.dropout, self.seed), step, device, first_head)
            self.dropouts[call_seed] = Dropout(self.config.dropout, call_seed, keeps)
        return self.dropouts[call_seed]

    def _are_consecutive(self, step: Step, following: Step) -> bool:
        return (following.target - step.target) % len(self.peers) == 1

    def _start_fetching(self, step: Step, payload: Sequence[Tensor]) -> tuple[Transfer, Tensor]:
        """Start a step's transfer. Returns it, and the buffer in which the packed payload arrives."""
        rows = step.sent.on(payload[0].device)
        outgoing = pack([take(tensor, rows) for tensor in payload])
        buffer = outgoing.new_empty(step.keys.count, outgoing.shape[1])
        return self.group.transfer({self.peers[step.target]: outgoing}, {self.peers[step.source]: buffer}), buffer

    def _on_local_rows(self, function: Pointwise, step: Step, device: torch.device, first_head: int) -> Pointwise:
        """A mask's functions take token numbers, but a kernel counts the rows and heads of its own tensors."""
        query_tokens = self.schedule.queries.numbers(device)
        key_tokens = step.keys.numbers(device)
        return lambda head, query, key: function(head + first_head, query_tokens[query], key_tokens[key])


class _Returning(NamedTuple):
    """A step's gradients in flight. `buffer` receives those of the payload that this rank sent in that step."""

    transfer: Transfer
    step: Step
    buffer: Tensor


class _Backward:
    """One backward pass of a ring. The payload travels again, and its gradients return while the next step computes."""

    def __init__(
        self, ring: Ring, grad: Tensor, q: Tensor, weights: Sequence[Tensor], out: Tensor, lse: Tensor, first_head: int
    ) -> None:
        self.ring = ring
        self.grad = grad
        self.q = q
        self.weights = weights
        self.out = out
        self.lse = lse
        self.first_head = first_head
        self.dq = Sum(q)
        self.d_weights = [Sum(weight) for weight in weights]

    def run(self, payload: Sequence[Tensor]) -> list[Tensor]:
        ring = self.ring
        own_step, *other_steps = ring.schedule.steps
        if own_step.tiles and not other_steps and ring.expand is None:  # nothing travels
            d_keys = self._payload_gradients(own_step, payload)
            return [self.dq.result(), *d_keys]

        # Half of the own tiles overlap with the first keys' arrival, and half with the last gradients' return.
        # But a fused op draws the same dropout again only for the same tiles.
        is_halved = bool(other_steps) and not ring.config.dropout
        first_half, second_half = own_step.halves if is_halved else (own_step, None)
        d_payload = [Sum(tensor) for tensor in payload]
        packed_width = sum(tensor.shape[1:].numel() for tensor in payload)
        in_flight: deque[_Returning] = deque()
        for step, arrived in ring.circulate(payload, gradients_return=True):
            if step is own_step:
                self._add_own(first_half, payload, d_payload)
                continue
            in_flight.append(self._start_returning(step, arrived, packed_width))
            if len(in_flight) > 1:
                self._add_returned(in_flight.popleft(), payload, d_payload)
        if second_half is not None:
            self._add_own(second_half, payload, d_payload)
        while in_flight:
            self._add_returned(in_flight.popleft(), payload, d_payload)
        return [total.result() for total in (self.dq, *d_payload, *self.d_weights)]

    def _add_own(self, step: Step, payload: Sequence[Tensor], d_payload: Sequence[Sum]) -> None:
        if step.tiles:
            for total, piece in zip(d_payload, self._payload_gradients(step, payload), strict=True):
                total.add(slice(None), piece)

    def _start_returning(self, step: Step, arrived: Sequence[Tensor], packed_width: int) -> _Returning:
        """Compute a step, and start sending the payload's gradients back the way that it came."""
        peers = self.ring.peers
        sends = {}
        if step.tiles:
            sends[peers[step.source]] = pack(self._payload_gradients(step, arrived))
        buffer = self.q.new_empty(step.sent.count, packed_width)
        return _Returning(self.ring.group.transfer(sends, {peers[step.target]: buffer}), step, buffer)

    def _add_returned(self, returning: _Returning, payload: Sequence[Tensor], d_payload: Sequence[Sum]) -> None:
        returning.transfer.wait()
        rows = returning.step.sent.on(self.q.device)
        parts = unpack(returning.buffer, [tensor.shape[1:] for tensor in payload])
        for total, part in zip(d_payload, parts, strict=True):
            total.add(rows, part)

    def _payload_gradients(self, step: Step, arrived: Sequence[Tensor]) -> Sequence[Tensor]:
        """One step's. After a failure they are zeros, since peers are waiting for something of their shape."""
        failure = self.ring.failure
        if not failure.happened:
            with failure.deferred():
                if self.ring.expand is not None:
                    return self._latent_gradients(step, arrived, self.ring.expand)
                k, v = arrived
                return self._key_gradients(step, k.detach(), v.detach())
        return [torch.zeros_like(tensor) for tensor in arrived]

    def _latent_gradients(self, step: Step, latents: Sequence[Tensor], expand: Expand) -> Sequence[Tensor]:
        """Also adds this step's part to `d_weights`."""
        inputs = [tensor.detach().requires_grad_() for tensor in (*latents, *self.weights)]
        with torch.enable_grad():
            k, v = expand(*inputs)
        grads = torch.autograd.grad((k, v), inputs, self._key_gradients(step, k.detach(), v.detach()))
        for total, piece in zip(self.d_weights, grads[len(latents) :], strict=True):
            total.add(slice(None), piece)
        return grads[: len(latents)]

    def _key_gradients(self, step: Step, k: Tensor, v: Tensor) -> list[Tensor]:
        """`dk` and `dv`, from the kernel. Also adds this step's part to `dq`."""
        dk, dv = Sum(k), Sum(v)
        work = self.ring.work(step, self.q, self.first_head)
        pieces = self.ring.kernel.backward(self.grad, self.q, k, v, self.out, self.lse, work)
        for queries, keys, dq_piece, dk_piece, dv_piece in pieces:
            self.dq.add(queries, dq_piece)
            dk.add(keys, dk_piece)
            dv.add(keys, dv_piece)
        return [dk.result(), dv.result()]
