"""Random draws during a split call, whatever the ranks' own seeds.

Replicated code (embedding dropout, LayerDrop) draws from a stream that all ranks share. Code on the shard draws from
one for each rank. The caller's generators are put back afterwards, moved on if anything was drawn.

Python's and NumPy's generators are the first rank's throughout.
"""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcore.distributed.agreement import checksum, digest
from spcore.distributed.group import Group


def offer_seed() -> int:
    """A seed that follows from this rank's generator without moving it."""
    return checksum(torch.get_rng_state())


def host_fingerprint() -> int:
    """Equal on ranks whose Python and NumPy generators are."""
    python, numpy = _host_states()
    return digest(pickle.dumps((hash(python[1]), python[2], numpy)))


@contextmanager
def first_ranks_host_draws(group: Group, fingerprints: Sequence[int]) -> Iterator[None]:
    """`fingerprints` are all ranks'. Afterwards, one whose generators were not the first's goes on with its own."""
    first = group.all_gather_objects(_host_states())[0] if len(set(fingerprints)) > 1 else None
    if first is None or fingerprints[group.rank] == fingerprints[0]:
        yield
        return
    with host_draws_undone():
        _set_host_states(*first)
        yield


@contextmanager
def host_draws_undone() -> Iterator[None]:
    own = _host_states()
    try:
        yield
    finally:
        _set_host_states(*own)


def _host_states() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state(legacy=False)


def _set_host_states(python: Any, numpy: Any) -> None:
    random.setstate(python)
    np.random.set_state(numpy)


class Randomness:
    """Without a seed, it leaves the generators alone."""

    def __init__(self, seed: int | None, rank: int, device: torch.device) -> None:
        self._seed, self._rank = seed, rank
        self._devices = _generators(device)
        self._own: list[Tensor] = []

    @contextmanager
    def shared(self) -> Iterator[None]:
        if self._seed is None:
            yield
            return
        self._own = self._seeded(self._seed + 1 + self._rank)
        callers = _swap(self._devices, self._seeded(self._seed))
        fresh = [*_states(self._devices), *self._own]
        try:
            yield
        finally:
            used = [*_swap(self._devices, callers), *self._own]
            if not all(map(torch.equal, fresh, used)):
                torch.rand((), device="cpu")

    @contextmanager
    def own(self) -> Iterator[None]:
        if not self._own:
            yield
            return
        shared = _swap(self._devices, self._own)
        try:
            yield
        finally:
            self._own = _swap(self._devices, shared)

    def _seeded(self, seed: int) -> list[Tensor]:
        return [torch.Generator(device).manual_seed(seed).get_state() for device in self._devices]


@contextmanager
def first_ranks_draws(group: Group, device: torch.device) -> Iterator[None]:
    """Inside, every rank draws what the first would. Afterwards the others go on with their own generators."""
    devices = _generators(device)
    first = [group.broadcast_(state) for state in _states(devices)]
    own = _swap(devices, first)
    try:
        yield
    finally:
        if not all(map(torch.equal, own, first)):  # ranks that were seeded alike stay alike
            _swap(devices, own)


def _generators(device: torch.device) -> list[torch.device]:
    return [torch.device("cpu"), *([device] if device.type not in ("cpu", "meta") else [])]


def _states(devices: list[torch.device]) -> list[Tensor]:
    return [torch.get_rng_state(), *(torch.get_device_module(device).get_rng_state(device) for device in devices[1:])]


def _swap(devices: list[torch.device], states: list[Tensor]) -> list[Tensor]:
    before = _states(devices)
    torch.set_rng_state(states[0])
    for device, state in zip(devices[1:], states[1:], strict=True):
        torch.get_device_module(device).set_rng_state(state, device)
    return before
