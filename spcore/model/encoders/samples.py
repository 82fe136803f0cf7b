"""Guesses from their shapes where a tower's arguments hold its samples. `independence` then tests the guess."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spcore.model.encoders.stock import Arguments

_MOST_SIZES = 4  # in a row of a table such as `[images, (frames, height, width)]`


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

    def contrasts(self) -> dict[tuple[str, int], tuple[int, int]]:
        """For each way in which the samples' masks or sizes differ, the two samples that differ most in it."""
        found = {}
        for name, axis in self.axes.items():
            is_content = name == self.main or name in self.signals
            measures = [list(map(float, axis.lengths))] if is_content else _measures(name, self.arguments[name])
            for way, values in enumerate(measures):
                if min(values) != max(values):
                    found[name, way] = (values.index(min(values)), values.index(max(values)))
        return found

    def form(self) -> Hashable:
        """What a proof depends on. One on samples of equal length says nothing of a batch-wide maximum."""
        return tuple((name, axis.dim) for name, axis in self.axes.items()), tuple(self.contrasts())

    def uncut_argument(self) -> str | None:
        """One that `take` leaves as it is, though it may list the samples or their edges.

        A proof could miss that: each rank would read the list from its start, and the first entries may be alike.
        """
        count = len(self.sizes)
        for name, value in self.arguments.items():
            is_integers = isinstance(value, Tensor) and value.ndim == 1 and not value.is_floating_point()
            is_list = is_integers or isinstance(value, list | tuple)
            if is_list and name not in self.axes and len(value) in (count, count + 1):
                return name
        return None


def _measures(name: str, description: Tensor) -> list[list[float]]:
    """Some lists with a number for each sample. Samples that differ at all are unlike in at least one list."""
    rows = description.reshape(len(description), -1)
    if "mask" in name:
        totals = [(rows != 0).sum(1)]
    elif rows.shape[1] <= _MOST_SIZES:
        totals = list(rows.T)
    else:
        totals = [rows.sum(1)]
    measures = [total.tolist() for total in totals]
    if all(min(values) == max(values) for values in measures):  # as with padding on the left and on the right
        measures.append((rows != rows[0]).any(1).tolist())
    return measures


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
