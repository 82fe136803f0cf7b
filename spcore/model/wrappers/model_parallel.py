"""Tensor and expert parallelism, as transformers' `DistributedConfig` sets them up.

The ranks along the *tensor axis* hold the same tokens, so a group must run across that axis, along the *data axes*.
transformers then takes each shard for a batch of its own, and its mean over those batches is the one that spcore needs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import nn

from spcore.compat import distributed_config as compat
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.model.patching.overrides import overrides_of

Ranks = tuple[int, ...]  # by their numbers in the world


@dataclass(frozen=True)
class Axes:
    """Where a model with tensor or expert parallelism has put the ranks.

    Attributes:
        tensor: The ranks along this rank's tensor axis.
        experts: The ranks that exchange tokens with this one for their experts.
        grid: The world, with a row for each tensor axis.
        stages: How many the pipeline has.
    """

    tensor: Group
    experts: Group
    grid: list[list[int]]
    stages: int
    _groups: dict[tuple[Ranks, ...], Group] = field(default_factory=dict)

    def my_part(self, parts: Iterable[Ranks]) -> Group:
        """This rank's part of the world, which all ranks divide alike. A new division is a collective."""
        division = tuple(sorted(set(parts)))
        if len(division) == 1:
            return Group.of(None)
        if division not in self._groups:
            mine, _ = dist.new_subgroups_by_enumeration([list(part) for part in division])
            self._groups[division] = Group(mine)
        return self._groups[division]


_axes: WeakKeyDictionary[compat.Meshes, Axes] = WeakKeyDictionary()


def find_axes(modules: Iterable[nn.Module]) -> Axes | None:
    """None unless one of the modules was loaded with a `DistributedConfig` that asks for more than FSDP2."""
    meshes = compat.find_meshes(modules)
    if meshes is None:
        return None
    if meshes not in _axes:
        tensor, experts, pipeline = (compat.mesh(meshes, axis) for axis in ("tp", "ep", "pp"))
        grid = compat.mesh(meshes, ("pp", "dp_replicate", "fsdp", "tp")).mesh.reshape(-1, tensor.size()).tolist()
        _axes[meshes] = Axes(Group.of(tensor), Group.of(experts), grid, pipeline.size())
    return _axes[meshes]


def ranks_of(group: Group) -> Ranks:
    if group.process_group is None:
        return (dist.get_rank(),)
    return tuple(dist.get_process_group_ranks(group.process_group))


def default_group(model: nn.Module) -> Group:
    """The world; under tensor parallelism, those of its ranks that hold the same heads as this one."""
    axes = find_axes(model.modules()) if isinstance(model, nn.Module) else None
    if axes is None:
        return Group.of(None)
    return axes.my_part(zip(*axes.grid, strict=True))


def find_peers(model: nn.Module, group: Group) -> Group:
    """All the ranks that get this rank's batch: its group, and the groups beside it along the tensor axis.

    Under tensor parallelism this is a collective of the world, in which all ranks refuse an unfit group.
    """
    axes = find_axes(model.modules())
    if axes is None:
        return group
    if axes.stages > 1:
        raise SpcoreError(f"The model has pp_size={axes.stages}, and spcore does not split a pipeline. Set it to 1.")
    if axes.tensor.size == 1:
        return group

    groups = Group.of(None).all_gather_objects(ranks_of(group))
    row_of = {rank: index for index, row in enumerate(axes.grid) for rank in row}
    remedy = (
        f"Pass no group, or the middle dimension of a mesh of shape (data, sequence, {axes.tensor.size}), as in "
        "mesh['sequence']."
    )
    parts = []
    for row in axes.grid:
        rows_reached = [[row_of[rank] for rank in groups[member]] for member in row]
        for member, rows in zip(row, rows_reached, strict=True):
            columns = {axes.grid[row_of[rank]].index(rank) for rank in groups[member]}
            if len(columns) > 1:
                raise SpcoreError(
                    f"The group of ranks {list(groups[member])} crosses the model's tensor axis, whose ranks hold "
                    f"different heads and need the same tokens. {remedy}"
                )
            if rows != rows_reached[0]:
                raise SpcoreError(
                    f"Ranks {row[0]} and {member} are on one tensor axis and need the same tokens, but their groups, "
                    f"{list(groups[row[0]])} and {list(groups[member])}, do not run side by side. {remedy}"
                )
        parts.append(tuple(sorted(rank for index in rows_reached[0] for rank in axes.grid[index])))
    return axes.my_part(parts)


def shares_experts(axes: Axes | None, group: Group) -> bool:
    """Whether this rank exchanges tokens with ranks that have another batch."""
    if axes is None:
        return False
    mine = set(ranks_of(group))
    same_batch = {rank for row in axes.grid if not mine.isdisjoint(row) for rank in row}
    return not same_batch.issuperset(ranks_of(axes.experts))


class Planned(NamedTuple):
    """The `forward` that a plan has given a module. It is now the attribute `name` of `owner`."""

    forward: Callable[..., Any]
    owner: object
    name: str


def planned_forward(module: nn.Module) -> Planned | None:
    """Also from under spcore's own overrides, but not from under anyone else's wrapper."""
    places = [(module, "forward"), *((override, "previous") for override in overrides_of(module))]
    for owner, name in places:
        forward: Any = vars(owner).get(name)
        if compat.is_planned(forward):
            return Planned(forward, owner, name)
    return None
