"""FSDP2's reductions. `spcore.compat.fsdp` explains states, units and shards.

Just before a unit is reduced, its whole gradients are averaged over the group if its mesh lacks some of those ranks.
The ranks' shards may differ, so that cannot be done afterwards. FSDP2 also takes for granted that all ranks have the
same gradients: the missing ones are filled with zeros, and set to None again if no rank had them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from spcore.compat import fsdp as internals
from spcore.compat.fsdp import ShardedParameter, State, Unit, sharded_parameter, shards_of, units, whole_gradient
from spcore.distributed.averaging import average_
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.model.wrappers.model_parallel import Axes, ranks_of


def find_states(modules: Sequence[nn.Module]) -> list[State]:
    """The states that shard these modules' parameters, in module order. One may belong to a module around them."""
    states = internals.all_states(modules)
    if not states:
        return []
    index_of = {module: index for index, module in enumerate(modules)}
    sort_keys = {}
    for state in states:
        owners = (internals.owner_module(shard) for shard in all_shards([state]))
        owner_indices = [index_of[owner] for owner in owners if owner in index_of]
        if owner_indices:
            own_index = index_of.get(internals.first_module(state), -1)  # a module around them comes first
            sort_keys[state] = (own_index, min(owner_indices))
    return sorted(sort_keys, key=lambda state: sort_keys[state])


def all_units(states: Iterable[State]) -> list[Unit]:
    return [unit for state in states for unit in units(state)]


def all_shards(states: Iterable[State]) -> list[ShardedParameter]:
    return [shard for unit in all_units(states) for shard in shards_of(unit)]


@contextmanager
def entered(states: Iterable[State], modules: Collection[nn.Module]) -> Iterator[None]:
    """As if these modules were being called, for code that uses what is in them without doing so."""
    with ExitStack() as stack:
        for state in states:
            if internals.first_module(state) in modules and internals.stage(units(state)[0]) != "FORWARD":
                internals.enter(state)
                stack.callback(internals.leave, state)
        yield


def _mesh(unit: Unit) -> DeviceMesh:
    return sharded_parameter(shards_of(unit)[0]).device_mesh


def _ranks(unit: Unit) -> set[int]:
    return mesh_ranks(sharded_parameter(shards_of(unit)[0]))


def mesh_ranks(dtensor: Any) -> set[int]:
    return set(dtensor.device_mesh.mesh.flatten().tolist())


def compute_device(state: State) -> torch.device:
    """Under CPU offload, the weights wait elsewhere."""
    return _device(units(state)[0])


def _device(unit: Unit) -> torch.device:
    kind = _mesh(unit).device_type
    return torch.device(kind) if kind == "cpu" else torch.device(kind, torch.get_device_module(kind).current_device())


def process_groups(unit: Unit, *, replicas: bool = True) -> list[dist.ProcessGroup]:
    """One for each dimension of the unit's mesh; without `replicas`, for those along which it is sharded."""
    weight = sharded_parameter(shards_of(unit)[0])
    dimensions = [dim for dim, placement in enumerate(weight.placements) if replicas or not placement.is_replicate()]
    return [weight.device_mesh.get_group(dim) for dim in dimensions]


def local_part(shard: ShardedParameter) -> tuple[tuple[int, ...], Tensor]:
    """Which part of the parameter this rank holds, and that part."""
    weight = sharded_parameter(shard).detach()
    places = zip(weight.device_mesh.get_coordinate(), weight.placements, strict=True)
    return tuple(index for index, placement in places if not placement.is_replicate()), weight.to_local()


def reduce_over_(tensor: Tensor, groups: Iterable[dist.ProcessGroup], operation: dist.ReduceOp.RedOpType) -> Tensor:
    """Over each distinct process group in turn, which for a minimum or maximum is over the whole mesh."""
    for process_group in dict.fromkeys(groups):
        if process_group.size() > 1:
            dist.all_reduce(tensor, operation, group=process_group)
    return tensor


class Reductions:
    """One model's part in FSDP2's reductions.

    Attributes:
        due: The units that must be reduced even if this rank has no gradient for them.
    """

    def __init__(self, group: Group, averages: bool) -> None:
        self.group = group
        self.averages = averages and group.size > 1
        self.due: set[Unit] = set()
        self._covers: dict[Unit, bool] = {}
        self._had_gradient: dict[Unit, dict[ShardedParameter, bool]] = {}  # on this rank, since the last `settle`

    def check(self, unit: Unit, axes: Axes | None) -> None:
        factor = internals.divide_factor(unit)
        if factor is None or not self.averages or not self._covered(unit):
            return
        # The mesh of experts includes the ranks whose tokens they get. Those along a tensor axis have one gradient.
        ranks = _ranks(unit)
        summed = len(ranks) if axes is None else len(ranks) // len(ranks.intersection(ranks_of(axes.tensor)))
        if factor == summed:
            return
        raise SpcoreError(
            f"FSDP2 divides the sum of {summed} ranks' gradients by {factor:g}, but spcore needs the mean "
            f"over each {self.group.size} that share a batch. Leave set_gradient_divide_factor out and scale the "
            "loss, or allow for that mean in the factor and pass sync_gradients=False."
        )

    def _covered(self, unit: Unit) -> bool:
        """Whether its mesh has all the ranks of the group, so that FSDP2 takes the mean by itself."""
        if unit not in self._covers:
            self._covers[unit] = set(dist.get_process_group_ranks(self.group.process_group)) <= _ranks(unit)
        return self._covers[unit]

    @torch.no_grad()
    def prepare(self, unit: Unit) -> None:
        """Call just before FSDP2 reduces the unit."""
        if not internals.reduces(unit):
            return
        trainable = [shard for shard in shards_of(unit) if sharded_parameter(shard).requires_grad]
        present = [whole_gradient(shard) is not None for shard in trainable]
        if not trainable or (not any(present) and unit not in self.due):
            return
        if internals.reduces_over_replicas(unit):
            self.due.discard(unit)
        had_gradient = self._had_gradient.setdefault(unit, {})
        for shard, has_gradient in zip(trainable, present, strict=True):
            had_one_before = had_gradient.get(shard, sharded_parameter(shard).grad is not None)
            had_gradient[shard] = had_one_before or has_gradient
            if not has_gradient:
                internals.set_zero_gradient(shard)
        averages = self.averages and not self._covered(unit)
        internals.unify_gradients(trainable, widen=averages)
        if averages:
            average_([grad for grad in map(whole_gradient, trainable) if grad is not None], self.group)

    def settle(self) -> None:
        """Call once FSDP2 has reduced the units, as at the end of the backward pass."""
        reduced = [unit for unit in self._had_gradient if internals.reduces_over_replicas(unit)]
        keeps_gradient = {}
        for unit in reduced:
            for shard, had_gradient in self._had_gradient.pop(unit).items():
                keeps_gradient[shard] = had_gradient or internals.fills_unused(unit)
        if not keeps_gradient:
            return

        groups = [process_group for unit in reduced for process_group in process_groups(unit)]
        if self.averages and not all(self._covered(unit) for unit in reduced):
            assert self.group.process_group is not None  # there are several ranks
            groups.append(self.group.process_group)
        mine = torch.tensor(list(keeps_gradient.values()), dtype=torch.int32).to(_device(reduced[0]), non_blocking=True)
        on_any_rank = reduce_over_(mine, groups, dist.ReduceOp.MAX)
        if all(keeps_gradient.values()):  # the host need not wait for the answer
            return
        for shard, is_kept in zip(keeps_gradient, on_any_rank.tolist(), strict=True):
            if not is_kept:
                sharded_parameter(shard).grad = None
