"""A layout's runs of tokens, cut at the edges of the clips."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from spcore import Layout, Runs


class Stretch(NamedTuple):
    """The tokens `start .. stop` of the clip whose first token is `clip_start`. All are numbers over the batch."""

    clip_start: int
    start: int
    stop: int


def stretches_of(layout: Layout, rank: int, length: int) -> list[Stretch]:
    """A rank's shard, in order. A rank without tokens has a copy of token 0."""
    stretches = []
    for start, stop in layout.runs[rank] or ((0, 1),):
        for clip_start in range(start - start % length, stop, length):
            stretches.append(Stretch(clip_start, max(start, clip_start), min(stop, clip_start + length)))
    return stretches


def union(spans: Iterable[tuple[int, int]]) -> Runs:
    runs: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if runs and start <= runs[-1][1]:
            runs[-1] = (runs[-1][0], max(stop, runs[-1][1]))
        else:
            runs.append((start, stop))
    return tuple(runs)


def numbers(runs: Runs) -> np.ndarray:
    return np.concatenate([np.arange(start, stop) for start, stop in runs])
