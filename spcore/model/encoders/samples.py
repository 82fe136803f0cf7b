"""Guesses from their shapes where a tower's arguments hold its samples. `independence` then tests the guess."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spcore.model.encoders.stock import Arguments


@dataclass(frozen=True)
class Axis:
    """The dimension of an argument along which its samples lie end to end, and the length of each."""

    dim: int
    lengths: tuple[int, ...]

    def take(self, tensor: Tensor, chosen: Sequence[int]) -> Tensor:
        """A new tensor with the chosen samples."""
        samples = tensor.split(self.lengths, self.dim)
        return torch.cat([samples[index] for index in chosen], self.dim)


@dataclass(frozen=True)
class Samples:
    """The images, clips or rows in one call of a tower.

    Attributes:
        arguments: The call's, by name.
        main: The name of the argument with the pixels, the sound or the tokens.
        axes: For each argument that has a part for each sample.
    """

    arguments: Arguments
    main: str
    axes: dict[str, Axis]

    @property
    def sizes(self) -> tuple[int, ...]:
        """In proportion to each sample's tokens."""
        return self.axes[self.main].lengths

    @property
    def signals(self) -> list[str]:
        """The arguments that may hold any real numbers. The others describe those, as masks and sizes do."""
        floats = [name for name in self.axes if self.arguments[name].is_floating_point() and "mask" not in name]
        return [name for name in floats if name == self.main or self.arguments[name].ndim > 2]

    def take(self, chosen: Sequence[int]) -> Arguments:
        """The arguments for the chosen samples alone."""
        parts = {name: axis.take(self.arguments[name], chosen) for name, axis in self.axes.items()}
        return {**self.arguments, **parts}

    def share_out(self, ranks: int) -> list[list[int]]:
        """For each rank, a stretch of samples. A sample goes to the rank whose even share holds its middle."""
        total = sum(self.sizes)
        shares: list[list[int]] = [[] for _ in range(ranks)]
        for index, (size, end) in enumerate(zip(self.sizes, itertools.accumulate(self.sizes), strict=True)):
            shares[(2 * end - size) * ranks // (2 * total)].append(index)
        return shares

    def extremes(self) -> dict[str, tuple[int, int]]:
        """For each mask or size in which the samples differ, the sample with the least and the one with the most."""
        found = {}
        for name, axis in self.axes.items():
            if name == self.main or name in self.signals:
                totals = list(map(float, axis.lengths))
            else:
                parts = self.arguments[name].split(axis.lengths, axis.dim)
                totals = torch.stack([(part != 0).sum() if "mask" in name else part.sum() for part in parts]).tolist()
            if min(totals) != max(totals):
                found[name] = (totals.index(min(totals)), totals.index(max(totals)))
        return found

    def form(self) -> Hashable:
        """What a proof depends on. One on samples of equal length says nothing of a batch-wide maximum."""
        return tuple((name, axis.dim) for name, axis in self.axes.items()), tuple(self.extremes())


def find_samples(arguments: Arguments) -> Samples | None:
    """None if no argument could hold any."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor) and value.ndim > 0}
    floats = [name for name, tensor in tensors.items() if tensor.is_floating_point() and "mask" not in name]
    main = next(iter(floats or tensors), None)
    if main is None or not tensors[main].numel():
        return None
    main_axis = _ragged_axis(tensors[main], tensors) or Axis(0, (1,) * len(tensors[main]))
    count = len(main_axis.lengths)
    axes = {name: Axis(0, (1,) * count) for name, tensor in tensors.items() if len(tensor) == count}
    return Samples(arguments, main, {**axes, main: main_axis})


def _ragged_axis(main: Tensor, tensors: dict[str, Tensor]) -> Axis | None:
    """Images of several sizes lie end to end in one dimension, and a table `[images, 2 or 3]` has their grids."""
    for grids in tensors.values():
        is_table = grids.ndim == 2 and grids.shape[1] in (2, 3) and not grids.is_floating_point()
        if not is_table or len(grids) in (0, len(main)):
            continue
        patches = grids.prod(1).tolist()
        if min(patches) <= 0:
            continue
        multiples = [(size, dim) for dim, size in enumerate(main.shape) if size % sum(patches) == 0]
        if multiples:
            # A table of patches starts with them. In a strip of pixels, they make the longest side.
            size, dim = multiples[0] if len(main) == sum(patches) else max(multiples)
            return Axis(dim, tuple(count * size // sum(patches) for count in patches))
    return None
