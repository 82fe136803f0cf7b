"""Checks that the ranks' weights and buffers are equal, and stay so.

A tensor is compared whole when it is new, and after a load. Otherwise each call compares one slice of every tensor, and
the slices take turns. Their fingerprint travels with the batch's.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from spcore.compat.deepspeed import is_partitioned
from spcore.compat.fsdp import sharded_parameter
from spcore.distributed.agreement import checksum, describe, digest, joint_checksum
from spcore.distributed.group import Group
from spcore.errors import RankMismatchError
from spcore.model.wrappers import fsdp
from spcore.model.wrappers.survey import Survey, survey

_SLICES = 16
_SMALL = 4096  # values, up to which a tensor is its own slice
_ROUNDING = 1e-6  # of the largest value. Kernels may round a running statistic differently on each rank.
_OF_NEW = "Set the same seed on the group's ranks before creating or initialising weights, and load on all of them."
_OF_DRIFT = (
    "Something has changed it on some ranks only, or from a shard's tokens, as a hook inside a layer does. Make the "
    "same change on every rank: spcore.current_shard().layout.sum adds up a statistic over the shards."
)


class Held(NamedTuple):
    """part: which of FSDP2's shards the values are, or None. Only ranks with the same part can be compared."""

    part: tuple[int, ...] | None
    values: Tensor


class Fingerprint(NamedTuple):
    loaded: int = 0
    has_new: int = 0
    whole: int = 0
    parts: int = 0
    shards: int = 0


def describe_weights(found: Survey) -> str:
    """For the ranks to compare at each call: which weights there are, and which of them train."""
    shards = {name: sharded_parameter(shard) for name, shard in found.shards.items()}
    tensors = {**found.parameters, **found.buffers, **shards}
    flags = [(name, tensor.requires_grad, tensor.is_meta) for name, tensor in tensors.items()]
    return f"{sum(flag[1] for flag in flags)} of {len(flags)} tensors #{digest(repr(flags)):014x}"


class WeightCheck:
    """compared: the weights as they were when the ranks last compared them whole."""

    def __init__(self, group: Group, compared: Survey | None, *, enabled: bool) -> None:
        self.group, self.enabled = group, enabled and group.size > 1
        self._compared = {} if compared is None else _identities(compared)
        self._has_copies: dict[str, bool] = {}  # for each of FSDP2's shards: whether two ranks hold the same part
        self._turn = 0
        self._loaded = False
        self._has_suspects = False

    def note_load(self, module: nn.Module, incompatible_keys: Any) -> None:
        """The hook that runs after `load_state_dict`."""
        self._loaded = True

    def fingerprint(self, found: Survey, *, sliced: bool) -> Fingerprint:
        """Without `sliced`, it tells only of a load and of new weights."""
        if not self.enabled:
            return Fingerprint()
        has_new = bool(self._new(found))
        if not sliced:
            return Fingerprint(self._loaded, has_new)
        held = self._slices(found).values()
        whole = joint_checksum([values for part, values in held if part is None])
        shards = joint_checksum([values for part, values in held if part is not None])
        return Fingerprint(self._loaded, has_new, whole, digest(repr([part for part, _ in held])), shards)

    def check(self, found: Survey, everyone: Sequence[Fingerprint], *, sliced: bool) -> None:
        """Raise on all ranks, or on none. A fault is found again at each call until it is mended."""
        self._has_suspects = False
        if not self.enabled:
            return
        loaded = any(theirs.loaded for theirs in everyone)
        if loaded:
            self._compared, self._has_copies, self._loaded = {}, {}, False
        if loaded or any(theirs.has_new for theirs in everyone):
            self._compare_new(found)
        if not sliced:
            return
        by_parts = defaultdict(set)
        for theirs in everyone:
            by_parts[theirs.parts].add(theirs.shards)
        if len({theirs.whole for theirs in everyone}) > 1 or any(len(sums) > 1 for sums in by_parts.values()):
            self._has_suspects = self._examine(found, excused=found.buffers)
        if not self._has_suspects:
            self._turn = (self._turn + 1) % _SLICES

    def check_suspects(self, root: nn.Module) -> None:
        """At the end of a call: the buffers that differed at its start.

        A model may have set those itself since, as with rotary frequencies that one rank had rescaled.
        """
        if self._has_suspects:
            self._has_suspects = False
            self._examine(survey(root, self.group), excused=())
            self._turn = (self._turn + 1) % _SLICES

    def _new(self, found: Survey) -> list[str]:
        """Those that the ranks have yet to compare: added, resized, replaced, sharded or moved off the meta device."""
        new = [name for name in found.shards if name not in self._has_copies]
        for name, tensor in _whole_tensors(found).items():
            shape, reference = self._compared.get(name, (None, None))
            if shape != tensor.shape or (reference is not None and reference() is not tensor):
                new.append(name)
        return new

    def _compare_new(self, found: Survey) -> None:
        names = {name for theirs in self.group.all_gather_objects(self._new(found)) for name in theirs}
        mine = {name: Held(None, tensor.detach()) for name, tensor in _whole_tensors(found).items() if name in names}
        shards = [name for name in found.shards if name in names]
        mine.update({name: Held(*fsdp.local_part(found.shards[name])) for name in shards})
        everyone = self.group.all_gather_objects(
            {name: (part, describe(values)) for name, (part, values) in mine.items()}
        )
        for name, first, other in _differences(everyone):
            here, there = everyone[first][name][1], everyone[other][name][1]
            _refuse(f"{name} is {here} on rank {first} but {there} on rank {other}", _OF_NEW)
        self._compared = _identities(found)
        for name in shards:
            self._has_copies[name] = len({theirs[name][0] for theirs in everyone}) < self.group.size

    def _slices(self, found: Survey) -> dict[str, Held]:
        held = {name: Held(None, tensor.detach()) for name, tensor in _whole_tensors(found).items()}
        for name, shard in found.shards.items():
            if self._has_copies.get(name):
                held[name] = Held(*fsdp.local_part(shard))
        return {name: Held(part, self._slice(values.reshape(-1))) for name, (part, values) in held.items()}

    def _slice(self, flat: Tensor) -> Tensor:
        size = flat.numel()
        return flat if size <= _SMALL else flat[size * self._turn // _SLICES : size * (self._turn + 1) // _SLICES]

    def _examine(self, found: Survey, excused: Collection[str]) -> bool:
        """Raises for a slice that differs by more than rounding, unless it is `excused`. Returns whether one is."""
        mine = self._slices(found)
        everyone = self.group.all_gather_objects(
            {name: (part, checksum(values)) for name, (part, values) in mine.items()}
        )
        has_suspects = False
        for name, first, other in _differences(everyone):
            values = self.group.all_gather_objects(mine[name].values.cpu().clone())
            if _equal_up_to_rounding(values[first], values[other]):
                continue
            if name not in excused:
                _refuse(f"{name} has come to differ between ranks {first} and {other}", _OF_DRIFT)
            has_suspects = True
        return has_suspects


def _refuse(what: str, remedy: str) -> NoReturn:
    raise RankMismatchError(f"The ranks have different weights: {what}. {remedy}")


def _differences(everyone: Sequence[dict[str, tuple[Any, Any]]]) -> list[tuple[str, int, int]]:
    """From each rank's (part, summary) by name: a name, and two ranks whose summaries of one part differ."""
    first: dict[tuple[str, Any], tuple[int, Any]] = {}
    differences = []
    for rank, theirs in enumerate(everyone):
        for name, (part, summary) in theirs.items():
            other, expected = first.setdefault((name, part), (rank, summary))
            if summary != expected:
                differences.append((name, other, rank))
    return differences


def _equal_up_to_rounding(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or not first.is_floating_point():
        return False
    first, second = first.double(), second.double()
    return torch.allclose(
        first, second, rtol=0, atol=_ROUNDING * float(first.nan_to_num(0, 0, 0).abs().max()), equal_nan=True
    )


def _whole_tensors(found: Survey) -> dict[str, Tensor]:
    """Those that must be equal on the group's ranks, and have values to compare."""
    tensors = {**found.parameters, **found.buffers}.items()
    return {name: tensor for name, tensor in tensors if has_values(tensor)}


def has_values(tensor: Tensor) -> bool:
    """Whether it is an ordinary dense tensor, all of which this rank holds."""
    plain = type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided
    return plain and not tensor.is_meta and not is_partitioned(tensor)


def _identities(found: Survey) -> dict[str, Any]:
    """What changes when a weight is resized or replaced. Models replace their own buffers, so those go by shape."""
    whole = _whole_tensors(found).items()
    return {name: (tensor.shape, weakref.ref(tensor) if name in found.parameters else None) for name, tensor in whole}
