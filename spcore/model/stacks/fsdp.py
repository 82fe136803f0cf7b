"""FSDP2. Each `fully_shard` call makes a state, whose parameters are gathered and reduced as one or more units.

Just before a unit is reduced, its whole gradients are averaged over the group if its mesh lacks some of those ranks.
The ranks' shards differ, so that cannot be done afterwards. FSDP2 also takes for granted that all ranks have the same
gradients: the missing ones are filled with zeros, and set to None again if no rank had them.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.model.stacks.averaging import average_


def find_states(modules: Sequence[nn.Module]) -> list[Any]:
    """The states that shard these modules' parameters, in module order. One may belong to a module around them."""
    home = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_state")
    if home is None:
        return []
    references = sys.modules["torch.distributed._composable_state"]._module_state_mapping.values()
    states = {state for reference in list(references) if isinstance(state := reference(), home.FSDPState)}
    if not states:
        return []
    order = {module: index for index, module in enumerate(modules)}
    first = {
        state: min((order[p._module_info.module] for p in shards(state) if p._module_info.module in order), default=-1)
        for state in states
    }
    return sorted((state for state in states if first[state] >= 0), key=lambda state: _place(state, order, first))


def _place(state: Any, order: dict[nn.Module, int], first: dict[Any, int]) -> tuple[int, int]:
    return order.get(state._modules[0], -1), first[state]


def units(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # before torch 2.12


def shards(*states: Any) -> Iterator[Any]:
    """FSDP2's record of each parameter."""
    return (shard for state in states for unit in units(state) for shard in unit.fsdp_params)


def process_groups(unit: Any, *, replicas: bool = True) -> list[Any]:
    names = ("shard_process_group", "replicate_process_group") if replicas else ("shard_process_group",)
    return [getattr(unit.mesh_info, name) for name in names if hasattr(unit.mesh_info, name)]


def never_gathered(unit: Any) -> bool:
    return not hasattr(unit.fsdp_params[0], "_unsharded_param")


def _ranks(unit: Any) -> set[int]:
    return set(unit.mesh_info.mesh.mesh.flatten().tolist())


def reduce_over_(tensor: Tensor, groups: Iterable[Any], operation: Any) -> Tensor:
    """Over each distinct process group in turn, which for a minimum or maximum is over the whole mesh."""
    for process_group in dict.fromkeys(groups):
        if process_group.size() > 1:
            dist.all_reduce(tensor, operation, group=process_group)
    return tensor


class Reductions:
    """due: units that must be reduced even if this rank has no gradient for them."""

    def __init__(self, group: Group, averages: bool) -> None:
        self.group, self.averages = group, averages and group.size > 1
        self.due: set[Any] = set()
        self._covers: dict[Any, bool] = {}
        self._seen: dict[Any, dict[Any, bool]] = {}  # unit -> shard -> whether this rank has had a gradient

    def check(self, unit: Any) -> None:
        factor = unit.gradient_divide_factor
        if factor is None or not self.averages or not self._covered(unit) or factor == len(_ranks(unit)):
            return
        raise SpcoreError(
            f"FSDP2 divides the sum of {len(_ranks(unit))} ranks' gradients by {factor:g}, but spcore needs the mean "
            f"over each {self.group.size} that share a batch. Leave set_gradient_divide_factor out and scale the "
            "loss, or allow for that mean in the factor and pass sync_gradients=False."
        )

    def _covered(self, unit: Any) -> bool:
        if unit not in self._covers:
            self._covers[unit] = set(dist.get_process_group_ranks(self.group.process_group)) <= _ranks(unit)
        return self._covers[unit]

    @torch.no_grad()
    def prepare(self, unit: Any) -> None:
        """Call just before the unit's `post_backward`."""
        if not unit.reduce_grads:
            return
        trainable = [p for p in unit.fsdp_params if p.sharded_param.requires_grad]
        if any(shard.unsharded_accumulated_grad is not None for shard in trainable):
            for shard in trainable:  # one dtype for all, also those without a gradient in earlier passes
                shard.accumulate_unsharded_grad_if_needed()
                shard.to_accumulated_grad_if_needed()
        present = [grad for grad in map(_whole_grad, trainable) if grad is not None]
        if not trainable or (not present and unit not in self.due):
            return
        if unit.all_reduce_grads:
            self.due.discard(unit)
        seen = self._seen.setdefault(unit, {})
        for shard in trainable:
            missing = _whole_grad(shard) is None
            seen[shard] = seen.get(shard, shard.sharded_param.grad is not None) or not missing
            if missing:
                like = present[0] if present else shard.unsharded_param
                shard.unsharded_accumulated_grad = like.new_zeros(shard.unsharded_param.shape)
        if self.averages and not self._covered(unit):
            average_(map(_whole_grad, trainable), self.group)

    def settle(self) -> None:
        """Call at the end of the backward pass."""
        done = {unit: self._seen.pop(unit) for unit in list(self._seen) if unit.all_reduce_grads}
        seen = {
            shard: had or getattr(unit, "reduce_scatter_unused_params", False)
            for unit, flags in done.items()
            for shard, had in flags.items()
        }
        if not seen:
            return
        groups = [process_group for unit in done for process_group in process_groups(unit)]
        if self.averages and not all(map(self._covered, done)):
            groups.append(self.group.process_group)
        mine = torch.tensor(list(seen.values()), dtype=torch.int32).to(next(iter(done)).device, non_blocking=True)
        anywhere = reduce_over_(mine, groups, dist.ReduceOp.MAX)
        if not all(seen.values()):  # otherwise the host need not wait for the answer
            for shard, had in zip(seen, anywhere.tolist(), strict=True):
                if not had:
                    shard.sharded_param.grad = None


def _whole_grad(shard: Any) -> Any:
    return shard.unsharded_param.grad if shard.unsharded_accumulated_grad is None else shard.unsharded_accumulated_grad
