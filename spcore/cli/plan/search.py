"""Finds the longest sequence that fits a memory budget, in few tries: each one is a simulation."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from spcore.cli.options import MAX_LENGTH

PRECISION = 0.02  # of the longest length
_MOST_SECANT_TRIES = 8  # after these, memory is evidently far from linear
_LONGEST_SECANT_STEP = 64  # as a factor of the length
_LONGEST_BISECTION_STEP = 8


class _Try(NamedTuple):
    length: int
    memory: int


def longest(memory: Callable[[int], int], budget: int, start: int, shortest: int) -> int:
    """The greatest length whose `memory(length)` is within `budget`, to `PRECISION`. 0 if `shortest` does not fit.

    Memory is nearly linear in the length, so the secant method needs few tries. Where its guess is of no use, the
    search bisects.
    """
    fits = shortest - 1  # the longest length that is known to fit
    fails = MAX_LENGTH + 1  # the shortest that is known not to
    tries = [_Try(length=0, memory=0)]  # the first secant runs through the origin
    length = max(start, shortest)
    while fails - fits > max(PRECISION * fits, 1):
        latest = _Try(length, memory(length))
        if latest.memory <= budget:
            fits = length
        else:
            fails = length
        guess = _secant_guess(tries[-1], latest, budget)
        use_secant = fits + 1 <= guess < fails and len(tries) <= _MOST_SECANT_TRIES
        tries.append(latest)

        nothing_fits_yet = fits < shortest
        if nothing_fits_yet and guess < shortest:
            length = shortest  # if this fails too, the search is over
        elif use_secant:
            length = int(guess)
        else:
            geometric_middle = (fits * fails) ** 0.5
            length = max(int(min(geometric_middle, _LONGEST_BISECTION_STEP * length)), fits + 1)
    return fits if fits >= shortest else 0


def _secant_guess(previous: _Try, latest: _Try, budget: int) -> float:
    """Where the line through the two tries reaches the budget, or 0 if it does not rise."""
    slope = (latest.memory - previous.memory) / (latest.length - previous.length)
    if slope <= 0:
        return 0
    crossing = latest.length + (budget - latest.memory) / slope
    # Aim a little past the crossing, so that the next try closes the interval from its other side.
    overshoot = PRECISION / 3 if latest.memory <= budget else -PRECISION / 3
    return min(crossing * (1 + overshoot), _LONGEST_SECANT_STEP * latest.length)
