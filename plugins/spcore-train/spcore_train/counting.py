"""Switches accelerate between counting ranks and counting groups.

Trainers and scripts import `gather`, `gather_object`, `reduce` and `set_seed` by name, so replacing these functions
would miss them. What the functions look up is replaced instead: the process's state, and `torch.distributed`. All of
accelerate's own code then runs as it would on one rank a group.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from accelerate import PartialState, data_loader, scheduler
from accelerate.state import AcceleratorState
from accelerate.utils import operations, random

from spcore_train.collectives import GroupCollectives
from spcore_train.compat import require
from spcore_train.groups import Groups

_counted: Groups | None = None


class View:
    """An object as it would be with some other attributes. The object itself does not change."""

    def __init__(self, target: object, **changes: object) -> None:
        vars(self).update(changes, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_target"), name)


def state_by_group(state: object, groups: Groups) -> Any:
    """A view of one of accelerate's states. `is_main_process` stays true on one rank only, so one rank writes."""
    return View(state, num_processes=groups.count, process_index=groups.index)


def counted_groups() -> Groups | None:
    """The groups that accelerate counts now, or None if it counts ranks."""
    return _counted


def count(groups: Groups | None) -> None:
    """Count these groups from now on, or else ranks."""
    global _counted
    lookups = _lookups(groups)
    for module, name, _ in lookups:
        require(module, name, "accelerate", "counting a group as one process")
    for module, name, value in lookups:
        setattr(module, name, value)
    _counted = groups


@contextmanager
def by_group(groups: Groups | None) -> Iterator[None]:
    """Count these groups inside. It also serves as a decorator."""
    before = _counted
    if groups is before:
        yield
        return
    count(groups)
    try:
        yield
    finally:
        count(before)


def by_rank() -> AbstractContextManager[None]:
    """For code that deals with real processes: sharding weights, and writing files."""
    return by_group(None)


def _lookups(groups: Groups | None) -> list[tuple[ModuleType, str, object]]:
    """The globals of accelerate's modules that tell them about the world, each with the value that it is to have."""
    partial_state: object = PartialState
    accelerator_state: object = AcceleratorState
    library: object = torch
    if groups is not None:
        partial_state = partial(_read_state, PartialState, groups)
        accelerator_state = partial(_read_state, AcceleratorState, groups)
        library = View(torch, distributed=GroupCollectives(groups))
    return [
        (operations, "torch", library),
        (operations, "PartialState", partial_state),
        (data_loader, "PartialState", partial_state),
        (random, "AcceleratorState", accelerator_state),
        (scheduler, "AcceleratorState", accelerator_state),
    ]


def _read_state(state_class: Callable[[], object], groups: Groups) -> object:
    return state_by_group(state_class(), groups)
