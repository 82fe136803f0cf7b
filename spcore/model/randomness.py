"""Random draws during a split call, whatever the ranks' own seeds.

Replicated code (embedding dropout, LayerDrop) draws from a stream that all ranks share. Code on the shard draws from
one for each rank. The caller's generators are put back afterwards, moved on if anything was drawn.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from spcore.distributed.agreement import checksum


def offer_seed() -> int:
    """A seed that follows from this rank's generator without moving it."""
    return checksum(torch.get_rng_state())


class Randomness:
    """Without a seed, it leaves the generators alone."""

    def __init__(self, seed: int | None, rank: int, device: torch.device) -> None:
        self._seed, self._rank = seed, rank
        self._devices = [torch.device("cpu"), *([device] if device.type not in ("cpu", "meta") else [])]
        self._own: list[Tensor] = []

    @contextmanager
    def shared(self) -> Iterator[None]:
        if self._seed is None:
            yield
            return
        self._own = self._seeded(self._seed + 1 + self._rank)
        callers = self._swap(self._seeded(self._seed))
        fresh = [*self._states(), *self._own]
        try:
            yield
        finally:
            used = [*self._swap(callers), *self._own]
            if not all(map(torch.equal, fresh, used)):
                torch.rand((), device="cpu")

    @contextmanager
    def own(self) -> Iterator[None]:
        if not self._own:
            yield
            return
        shared = self._swap(self._own)
        try:
            yield
        finally:
            self._own = self._swap(shared)

    def _seeded(self, seed: int) -> list[Tensor]:
        return [torch.Generator(device).manual_seed(seed).get_state() for device in self._devices]

    def _states(self) -> list[Tensor]:
        return [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in self._devices[1:])]

    def _swap(self, states: list[Tensor]) -> list[Tensor]:
        before = self._states()
        torch.set_rng_state(states[0])
        for device, state in zip(self._devices[1:], states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)
        return before
