"""Counts what would make the host wait for a GPU: reading a value, a blocking copy, a shape that depends on data."""

import contextlib
import sys
import traceback
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

_NOT_A_CAUSE = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/")
_counters = []


class Wait(NamedTuple):
    """`file` and `line` are those of the innermost caller outside torch; `callers` names all functions on the stack.

    `in_backward` holds inside a node of the graph, and not in the callbacks that end the pass.
    """

    cause: str
    file: str
    line: int
    callers: frozenset
    in_backward: bool

    def __repr__(self):
        return f"{'/'.join(Path(self.file).parts[-2:])}:{self.line} {self.cause}"


@contextlib.contextmanager
def count_waits():
    """Gives a `Counter` of the `Wait`s inside, on any thread."""
    _counters.append(Counter())
    try:
        yield _counters[-1]
    finally:
        _counters.pop()


def uncounted():
    """For code that stands in for a kernel: what it reads, a device would read by itself."""
    return count_waits()


def note_wait(cause):
    if not _counters:
        return
    frames = list(traceback.walk_stack(sys._getframe()))
    places = ((frame.f_code.co_filename, line) for frame, line in frames)
    file, line = next((place for place in places if not place[0].startswith(_NOT_A_CAUSE)), ("autograd", 0))
    callers = frozenset(frame.f_code.co_name for frame, _ in frames)
    _counters[-1][Wait(cause, file, line, callers, in_backward=torch._C._current_autograd_node() is not None)] += 1
