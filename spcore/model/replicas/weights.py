"""Checks that the ranks' weights and buffers are equal, and stay so.

A tensor is compared whole when it is new, and after a load. Otherwise each call compares one slice of every tensor, and
the slices take turns. Their fingerprint travels with the batch's.

Only copies of one part are compared. `tensor_axis` compares the ranks along that axis, less strictly.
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
from spcore.compat.torch import is_dtensor
from spcore.distributed.agreement import checksum, describe, digest, joint_checksum
from spcore.distributed.group import Group
from spcore.errors import RankMismatchError
from spcore.model.replicas import tensor_axis
from spcore.model.wrappers import fsdp
from spcore.model.wrappers.survey import Survey, take_survey

_SLICES = 16
_SMALL = 4096  # values, up to which a tensor is its own slice
_ROUNDING = 1e-6  # of the largest value. Kernels may round a running statistic differently on each rank.
_OF_NEW = "Set the same seed on the group's ranks before creating or initialising weights, and load on all of them."
_OF_DRIFT = (
    "Something has changed it on some ranks only, or from a shard's tokens, as a hook inside a layer does. Make the "
    "same change on every rank: spcore.current_shard().layout.sum adds up a statistic over the shards."
)


class Held(NamedTuple):
    """A tensor's values on this rank.

    Attributes:
        part: The rank's place on the tensor axis, and which of FSDP2's shards they are.
    """

    part: tuple[int, ...]
    values: Tensor


class Fingerprint(NamedTuple):
    """What one rank sends at the start of a call.

    Attributes:
        loaded: Whether `load_state_dict` has run since the last call.
        has_new: Whether it has weights that the ranks have not compared yet.
        tensor_rank: Its place on the tensor axis.
        whole: The checksum of this call's slices of the weights that FSDP2 does not shard.
        parts: Which of FSDP2's shards it holds.
        shards: The checksum of this call's slices of those.
    """

    loaded: int = 0
    has_new: int = 0
    tensor_rank: int = 0
    whole: int = 0
    parts: int = 0
    shards: int = 0


def describe_weights(survey: Survey) -> str:
    """For the ranks to compare at each call: which weights there are, and which of them train."""
    shards = {name: sharded_parameter(shard) for name, shard in survey.shards.items()}
    tensors = {**survey.parameters, **survey.buffers, **shards}
    flags = [(name, tensor.requires_grad, tensor.is_meta) for name, tensor in tensors.items()]
    trainable = sum(tensor.requires_grad for tensor in tensors.values())
    return f"{trainable} of {len(flags)} tensors #{digest(repr(flags)):014x}"


class WeightCheck:
    """One model's check.

    Args:
        group: All the ranks that share a batch.
        compared: The weights that the ranks compare whole at `parallelize`, if they do.
    """

    def __init__(self, group: Group, compared: Survey | None, *, enabled: bool) -> None:
        self.group = group
        self.enabled = enabled and group.size > 1
        self._compared = {} if compared is None else _identities(compared)
        self._has_copies: dict[str, bool] = {}  # for each of FSDP2's shards: whether two ranks hold the same part
        self._slice_index = 0  # which slice is due
        self._loaded = False
        self._has_suspects = False

    def note_load(self, module: nn.Module, incompatible_keys: object) -> None:
        """The hook that runs after `load_state_dict`."""
        self._loaded = True

    def fingerprint(self, survey: Survey, *, sliced: bool) -> Fingerprint:
        """Without `sliced`, it tells only of a load and of new weights."""
        if not self.enabled:
            return Fingerprint()
        has_new = bool(self._new(survey))
        if not sliced:
            return Fingerprint(self._loaded, has_new)
        held = self._slices(survey)
        whole = joint_checksum([values for name, (_, values) in held.items() if name not in survey.shards])
        shards = joint_checksum([values for name, (_, values) in held.items() if name in survey.shards])
        parts = digest(repr([part for part, _ in held.values()]))
        return Fingerprint(self._loaded, has_new, _tensor_rank(survey), whole, parts, shards)

    def check(self, survey: Survey, everyone: Sequence[Fingerprint], *, sliced: bool) -> None:
        """Raise on all ranks, or on none. A fault is found again at each call until it is mended."""
        self._has_suspects = False
        if not self.enabled:
            return
        loaded = any(theirs.loaded for theirs in everyone)
        if loaded:
            self._compared = {}
            self._has_copies = {}
            self._loaded = False
        if loaded or any(theirs.has_new for theirs in everyone):
            self._compare_new(survey)
        if not sliced:
            return
        if _checksums_differ(everyone):
            self._has_suspects = self._examine(survey, excused=survey.buffers)
        if not self._has_suspects:
            self._slice_index = (self._slice_index + 1) % _SLICES

    def check_suspects(self, root: nn.Module) -> None:
        """At the end of a call: the buffers that differed at its start.

        A model may have set those itself since, as with rotary frequencies that one rank had rescaled.
        """
        if self._has_suspects:
            self._has_suspects = False
            self._examine(take_survey(root, self.group), excused=())
            self._slice_index = (self._slice_index + 1) % _SLICES

    def _new(self, survey: Survey) -> list[str]:
        """Those that the ranks have yet to compare: added, resized, replaced, sharded or moved off the meta device."""
        new = [name for name in survey.shards if name not in self._has_copies]
        for name, tensor in _whole_tensors(survey).items():
            shape, reference = self._compared.get(name, (None, None))
            if shape != tensor.shape or (reference is not None and reference() is not tensor):
                new.append(name)
        return new

    def _compare_new(self, survey: Survey) -> None:
        names = {name for theirs in self.group.all_gather_objects(self._new(survey)) for name in theirs}
        mine = {name: _held(survey, tensor) for name, tensor in _whole_tensors(survey).items() if name in names}
        shards = [name for name in survey.shards if name in names]
        mine.update({name: _held_shard(survey, name) for name in shards})
        everyone = self.group.all_gather_objects(
            {name: (part, describe(values)) for name, (part, values) in mine.items()}
        )
        for name, first, other in _differences(everyone):
            _, here = everyone[first][name]
            _, there = everyone[other][name]
            _refuse(f"{name} is {here} on rank {first} but {there} on rank {other}", _OF_NEW)
        tensor_axis.check_weights(survey, self.group)
        self._compared = _identities(survey)
        for name in shards:
            distinct_parts = {part for part, _ in (theirs[name] for theirs in everyone)}
            self._has_copies[name] = len(distinct_parts) < self.group.size

    def _slices(self, survey: Survey) -> dict[str, Held]:
        held = {name: _held(survey, tensor) for name, tensor in _whole_tensors(survey).items()}
        for name in survey.shards:
            if self._has_copies.get(name):
                held[name] = _held_shard(survey, name)
        return {name: Held(part, self._slice(values.reshape(-1))) for name, (part, values) in held.items()}

    def _slice(self, flat: Tensor) -> Tensor:
        size = flat.numel()
        if size <= _SMALL:
            return flat
        return flat[size * self._slice_index // _SLICES : size * (self._slice_index + 1) // _SLICES]

    def _examine(self, survey: Survey, excused: Collection[str]) -> bool:
        """Raises for a slice that differs by more than rounding, unless it is `excused`. Returns whether one is."""
        mine = self._slices(survey)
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


def _tensor_rank(survey: Survey) -> int:
    return 0 if survey.axes is None else survey.axes.tensor.rank


def _held(survey: Survey, tensor: Any) -> Held:
    values = tensor.detach()
    return Held((_tensor_rank(survey),), values.to_local() if is_dtensor(values) else values)


def _held_shard(survey: Survey, name: str) -> Held:
    part, values = fsdp.local_part(survey.shards[name])
    return Held((_tensor_rank(survey), *part), values)


def _checksums_differ(everyone: Sequence[Fingerprint]) -> bool:
    checksums = defaultdict(set)
    for theirs in everyone:
        checksums["whole", theirs.tensor_rank].add(theirs.whole)
        checksums["shards", theirs.parts].add(theirs.shards)
    return any(len(of_copies) > 1 for of_copies in checksums.values())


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
    largest_finite = float(first.nan_to_num(nan=0, posinf=0, neginf=0).abs().max())
    return torch.allclose(first, second, rtol=0, atol=_ROUNDING * largest_finite, equal_nan=True)


def _whole_tensors(survey: Survey) -> dict[str, Tensor]:
    """Those that must be equal on the group's ranks, and have values to compare."""
    tensors = {**survey.parameters, **survey.buffers}.items()
    return {
        name: tensor for name, tensor in tensors if has_values(tensor) or (is_dtensor(tensor) and not tensor.is_meta)
    }


def has_values(tensor: Tensor) -> bool:
    """Whether it is an ordinary dense tensor, all of which this rank holds."""
    plain = type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided
    return plain and not tensor.is_meta and not is_partitioned(tensor)


def _identities(survey: Survey) -> dict[str, tuple[torch.Size, weakref.ref[Tensor] | None]]:
    """What changes when a weight is resized or replaced. Models replace their own buffers, so those go by shape."""
    whole = _whole_tensors(survey).items()
    return {name: (tensor.shape, weakref.ref(tensor) if name in survey.parameters else None) for name, tensor in whole}
