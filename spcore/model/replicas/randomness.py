"""Random draws during a split call, whatever the ranks' own seeds.

Replicated code (embedding dropout, LayerDrop) draws from a stream that all ranks share. Code on the shard draws from
one for each rank. The caller's generators are put back afterwards, moved on if anything was drawn.

Python's and NumPy's generators are the first rank's throughout.
"""

from __future__ import annotations

import pickle
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcore.attention.kernels.dropout import draw_seed, swap_generator_state
from spcore.distributed.agreement import checksum, digest
from spcore.distributed.group import Group
from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError


def offer_seed() -> int:
    """A seed that follows from this rank's generator without moving it."""
    return checksum(torch.get_rng_state())


def host_fingerprint() -> int:
    """Equal on ranks whose Python and NumPy generators are."""
    (_, python_words, python_next_gauss), numpy_state = _host_states()
    return digest(pickle.dumps((hash(python_words), python_next_gauss, numpy_state)))  # hashing them is quicker


@contextmanager
def first_ranks_host_draws(group: Group, fingerprints: Sequence[int]) -> Iterator[None]:
    """`fingerprints` are all ranks'. Afterwards, one whose generators were not the first's goes on with its own."""
    if len(set(fingerprints)) <= 1:
        yield
        return
    first = group.all_gather_objects(_host_states())[0]
    if fingerprints[group.rank] == fingerprints[0]:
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
    """torch's generators during one call. Without a seed, it leaves them alone."""

    def __init__(self, seed: int | None, rank: int, device: torch.device) -> None:
        self._seed = seed
        self._rank = rank
        self._devices = _generators(device)
        self._own: list[Tensor] = []  # the states of this rank's stream, while the shared one is in use
        self._group_seeds: dict[int, int] = {}  # by this rank's own draw
        self._seeds_given: Counter[str] = Counter()  # by purpose
        self._has_ended = False

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Around the whole call."""
        try:
            with nullcontext() if self._seed is None else self._reseeded(self._seed):
                yield
        finally:
            self._has_ended = True

    @contextmanager
    def _reseeded(self, seed: int) -> Iterator[None]:
        self._own = self._seeded(seed + 1 + self._rank)
        callers = _swap(self._devices, self._seeded(seed))
        fresh = [*_states(self._devices), *self._own]
        try:
            yield
        finally:
            used = [*_swap(self._devices, callers), *self._own]
            if not all(map(torch.equal, fresh, used)):
                torch.rand((), device="cpu")  # so that the next call gets another seed

    @contextmanager
    def own(self) -> Iterator[None]:
        """Around code that runs on a shard."""
        if not self._own:
            yield
            return
        shared = _swap(self._devices, self._own)
        try:
            yield
        finally:
            self._own = _swap(self._devices, shared)

    def states(self) -> list[Tensor]:
        """Of the generators and of this rank's stream. Any draw changes them."""
        return [*_states(self._devices), *self._own]

    def on_shard(self, layout: Layout) -> AbstractContextManager[None]:
        """`own`; but where every rank runs the same tokens, as in a decoding step, they must draw alike."""
        return self.own() if layout.size > 1 else nullcontext()

    def group_seed(self, purpose: str) -> int:
        """For code on the shard: a new seed that is the same on all ranks, and that a recomputation gets again.

        The ranks' own draws differ, but a checkpoint replays them. So each is only the key to a seed of the group's.
        The ranks' seeds agree as long as they have asked equally often for this purpose.
        """
        own_draw = draw_seed()
        if own_draw not in self._group_seeds:
            if self._has_ended:
                raise SpcoreError(
                    "A checkpoint recomputes a layer with other random draws than the first time, so the gradients "
                    "would be wrong. Leave its `preserve_rng_state` on, and let a selective checkpoint keep the "
                    "results of all random operations or of none."
                )
            self._seeds_given[purpose] += 1
            shared = digest(repr((self._seed, purpose, self._seeds_given[purpose])))
            self._group_seeds[own_draw] = own_draw if self._seed is None else shared
        return self._group_seeds[own_draw]

    def _seeded(self, seed: int) -> list[Tensor]:
        return [torch.Generator(device).manual_seed(seed).get_state() for device in self._devices]


@contextmanager
def first_ranks_torch_draws(group: Group, device: torch.device) -> Iterator[None]:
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
    """The devices whose generators a model on `device` may use. The CPU comes first."""
    if device.type in ("cpu", "meta"):
        return [torch.device("cpu")]
    return [torch.device("cpu"), device]


def _states(devices: list[torch.device]) -> list[Tensor]:
    return [torch.get_rng_state(), *(torch.get_device_module(device).get_rng_state(device) for device in devices[1:])]


def _swap(devices: list[torch.device], states: list[Tensor]) -> list[Tensor]:
    """Set the generators' states, and return the earlier ones."""
    return [swap_generator_state(device, state) for device, state in zip(devices, states, strict=True)]
