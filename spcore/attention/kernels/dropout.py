"""Attention dropout whose draws are a pure function of the seed, the head, the query and the key.

So no mask is stored, and the draws do not depend on how the work is cut into ranks, steps and tiles. Each (head, query)
and each key is hashed to an odd 32-bit number. The product of two of these wraps around, which makes it uniform: a
pair costs one multiplication and one comparison.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from spcore.attention.mask import Pointwise
from spcore.distributed.agreement import digest
from spcore.thread_value import ThreadValue

_WORD = 1 << 32
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)  # odd, and below 2 ** 31, so that a word's product fits into int64

# This rank's number while it answers queries from its share of a cache. All ranks may then hold the same queries, and
# they number their entries alike, so only this tells their draws apart.
answering_rank: ThreadValue[int] = ThreadValue(0)


@dataclass(frozen=True)
class Dropout:
    """The attention dropout of one call of a kernel, as `Work.dropout`.

    The weights are dropped after the softmax, so the log-sum-exp still counts every key. A kernel obeys `keeps`, or
    lets its fused op draw inside `seeded`. The backward pass gets the forward one's `Dropout`, tiles and shapes.

    Attributes:
        probability: With which a weight is dropped.
        seed: It is below `2 ** 56`, and differs between the calls of a kernel.
        keeps: `keeps(head, query, key)`, called like `Work.allow`, is false for the pairs to drop.
        saved: The kernel's own, for what an op needs to draw the same in the backward pass, such as a Philox offset.
    """

    probability: float
    seed: int
    keeps: Pointwise
    saved: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def factor(self) -> float:
        """What the weights that are kept are multiplied by."""
        return 1 / (1 - self.probability) if self.probability < 1 else 0.0

    @contextmanager
    def seeded(self, device: torch.device, name: str, number: int) -> Iterator[None]:
        """Around one call of a fused op: the device's generator follows from `seed`, and is put back afterwards.

        Each call needs another pair of `name`, which is the kernel's, and `number`. Do not yield a result inside.
        """
        state = torch.Generator(device).manual_seed(digest(repr((self.seed, name, number)))).get_state()
        before = swap_generator_state(device, state)
        try:
            yield
        finally:
            swap_generator_state(device, before)


def swap_generator_state(device: torch.device, state: Tensor) -> Tensor:
    """Set the state of the device's default generator, and return the earlier one."""
    if device.type == "cpu":
        before = torch.get_rng_state()
        torch.set_rng_state(state)
    else:
        module = torch.get_device_module(device)
        before = module.get_rng_state(device)
        module.set_rng_state(state, device)
    return before


def draw_seed() -> int:
    """From torch's CPU generator, which needs no wait for a device, and which a checkpoint puts back."""
    return int(torch.randint(1 << 56, (), device="cpu"))


def derive_seed(seed: int, *numbers: int) -> int:
    """An unrelated seed for each list of numbers."""
    return digest(repr((seed, *numbers)))


def keep_rule(probability: float, seed: int) -> Pointwise:
    """`keeps(head, query, key)`, for any numbers below `2 ** 32`."""
    threshold = min(round(probability * _WORD), _WORD - 1) - _WORD // 2
    low, high = seed % _WORD, seed // _WORD

    def keeps(head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        row = _hash(_hash(query.long() ^ low) ^ (head.long() + high))
        column = _hash(_hash(key.long() ^ high) ^ (_WORD - 1 - low))
        # On a CPU, comparing in place and then converting is three times as fast as `>=`.
        return (_odd_int32(row) * _odd_int32(column)).ge_(threshold).bool()

    return keeps


def local_dropout(probability: float, seed: int) -> Dropout:
    """For a call with a seed of its own, whose draws go by the rows and heads of its tensors."""
    return Dropout(probability, seed, keep_rule(probability, seed))


def _hash(words: Tensor) -> Tensor:
    """Shuffles the numbers below `2 ** 32`, which are held as int64."""
    for multiplier in _MULTIPLIERS:
        words = ((words ^ (words >> 16)) * multiplier) & (_WORD - 1)
    return words ^ (words >> 15)


def _odd_int32(words: Tensor) -> Tensor:
    return ((words | 1) - _WORD // 2).int()
