"""FSDP2's private names. Each `fully_shard` call makes a *state*, which gathers and reduces its parameters as one or
more *units*, and keeps a record of each parameter, here a *shard*.

Meshes, devices and local tensors are read from the public `DTensor`. The public hooks cannot replace the rest: they
run after FSDP2 has chosen which gradients to reduce, each has one slot that belongs to the user, and
`set_reduce_scatter_unused_params` turns a gradient that is None on all ranks into zeros.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from spcore.compat.torch import TORCH

# Their classes are private, and are read only through this module.
State: TypeAlias = Any
Unit: TypeAlias = Any
ShardedParameter: TypeAlias = Any

GATHERING_MODULES = ("torch.distributed.fsdp.",)  # where its hooks are defined
_FSDP2 = "FSDP2"
_SKIPPING = "FSDP2 with towers that only some data-parallel groups run"
_STATE, _UNIT, _SHARD = "FSDPState", "FSDPParamGroup", "FSDPParam"

_states_by_module = TORCH.module_name("torch.distributed._composable_state", "_module_state_mapping", _FSDP2)
_state_class = TORCH.module_name("torch.distributed.fsdp._fully_shard._fsdp_state", _STATE, _FSDP2)
_state_modules = TORCH.member(_STATE, "_modules", _FSDP2)
_only_unit = TORCH.member(_STATE, "_fsdp_param_group", _FSDP2)
shards_of = TORCH.member(_UNIT, "fsdp_params", _FSDP2)
reduces = TORCH.member(_UNIT, "reduce_grads", _FSDP2)
reduces_over_replicas = TORCH.member(_UNIT, "all_reduce_grads", _FSDP2)
divide_factor = TORCH.member(_UNIT, "gradient_divide_factor", _FSDP2)
_post_backward = TORCH.member(_UNIT, "post_backward", _FSDP2)
sharded_parameter = TORCH.member(_SHARD, "sharded_param", _FSDP2)
_whole_parameter = TORCH.member(_SHARD, "unsharded_param", _FSDP2)
owner_module = TORCH.member(_SHARD, "_module_info.module", _FSDP2)
parameter_name = TORCH.member(_SHARD, "_module_info.param_name", _FSDP2)
was_dtensor = TORCH.member(_SHARD, "is_dtensor", _FSDP2)
_MANAGED = TORCH.key("sharded module", "_is_fsdp_managed_module")

_state_pre_forward = TORCH.member(_STATE, "_pre_forward", _SKIPPING)
_state_post_forward = TORCH.member(_STATE, "_post_forward", _SKIPPING)
_state_pre_backward = TORCH.member(_STATE, "_pre_backward", _SKIPPING)
_pre_forward = TORCH.member(_UNIT, "pre_forward", _SKIPPING)
_post_forward = TORCH.member(_UNIT, "post_forward", _SKIPPING)
stage = TORCH.member(_UNIT, "_training_state.name", _SKIPPING)
is_gathered = TORCH.member(_UNIT, "is_unsharded", _SKIPPING)


def all_states(modules: Sequence[nn.Module]) -> set[State]:
    """If FSDP2 may shard these modules, every state in the process: theirs may belong to a module around them."""
    public = sys.modules.get("torch.distributed.fsdp")
    if public is None or not any(is_managed(module) or isinstance(module, public.FSDPModule) for module in modules):
        return set()
    state_class = _state_class()
    states = [reference() for reference in list(_states_by_module().values())]  # weak references
    return {state for state in states if isinstance(state, state_class)}


def is_managed(module: nn.Module) -> bool:
    """FSDP1 and FSDP2 both mark the modules whose parameters they shard."""
    return bool(vars(module).get(_MANAGED))


def first_module(state: State) -> nn.Module:
    return _state_modules(state)[0]


def units(state: State) -> list[Unit]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    unit = _only_unit(state)  # before torch 2.12
    return [unit] if unit else []


def reduction_method(unit: Unit) -> str:
    """The name of the unit's method that reduces its gradients."""
    _post_backward(unit)  # raises if it is gone
    return "post_backward"


def forward_methods(unit: Unit) -> tuple[str, str]:
    """The names of the unit's methods that run before and after its module."""
    _pre_forward(unit)  # these raise if they are gone
    _post_forward(unit)
    return "pre_forward", "post_forward"


def never_gathered(unit: Unit) -> bool:
    shard = shards_of(unit)[0]
    if not hasattr(type(shard), "unsharded_param"):
        raise TORCH.missing(f"{_SHARD}.unsharded_param", _FSDP2)
    return not hasattr(shard, "unsharded_param")


def whole_parameters(shards: Iterable[ShardedParameter]) -> list[Tensor]:
    """What the modules compute with, of those shards that have ever been gathered."""
    return [shard.unsharded_param for shard in shards if hasattr(shard, "unsharded_param")]


def fills_unused(unit: Unit) -> bool:
    """Whether the user has asked for zeros in place of None, which torch 2.11 cannot do."""
    return getattr(unit, "reduce_scatter_unused_params", False)


def whole_gradient(shard: ShardedParameter) -> Tensor | None:
    """What FSDP2 will reduce. Older versions keep what they accumulate in a wider type beside the parameter."""
    accumulated = getattr(shard, "unsharded_accumulated_grad", None)
    return _whole_parameter(shard).grad if accumulated is None else accumulated


def set_zero_gradient(shard: ShardedParameter) -> None:
    parameter = _whole_parameter(shard)
    parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)


def unify_gradients(shards: Sequence[ShardedParameter], *, widen: bool) -> None:
    """Bring the whole gradients into a form that FSDP2 can reduce together, whichever passes they came from.

    With `widen`, each gets the type in which FSDP2 reduces it, which is the same on all ranks.
    """
    if hasattr(shards[0], "to_accumulated_grad_if_needed"):  # gone in torch 2.16, which reduces any mix of types
        if widen or any(shard.unsharded_accumulated_grad is not None for shard in shards):
            for shard in shards:
                shard.accumulate_unsharded_grad_if_needed()
                shard.to_accumulated_grad_if_needed()
    elif widen:
        if not hasattr(shards[0], "unsharded_grad_dtype"):
            raise TORCH.missing(f"{_SHARD}.unsharded_grad_dtype", "FSDP2 on a mesh that lacks ranks of the group")
        for shard in shards:
            parameter = _whole_parameter(shard)
            parameter.grad = parameter.grad.to(shard.unsharded_grad_dtype or parameter.dtype)


def enter(state: State) -> None:
    """Do what FSDP2 does before the state's module runs."""
    _state_pre_forward(state)(first_module(state), (), {})


def leave(state: State) -> None:
    _state_post_forward(state)(first_module(state), (), None)


def gather_for_backward(state: State) -> None:
    _state_pre_backward(state)(None)


def reduce(unit: Unit) -> None:
    _post_backward(unit)()


def check_can_follow(state: State) -> None:
    """Only the ranks that skip a module call these, and all must fail alike."""
    for method in (_state_pre_forward, _state_post_forward, _state_pre_backward):
        method(state)
