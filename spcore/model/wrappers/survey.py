"""Finds out, at each call, what has been wrapped around the model or added to it since the last."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from spcore.compat.deepspeed import DeepSpeedEngine, find_engine, is_engine
from spcore.compat.fsdp import ShardedParameter, State, is_managed, owner_module, parameter_name, was_dtensor
from spcore.compat.torch import is_dtensor, own_buffers, own_parameters
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.model.patching.modules import unwrapped
from spcore.model.wrappers import fsdp, zero
from spcore.model.wrappers.model_parallel import Axes, find_axes, ranks_of


@dataclass(frozen=True)
class Survey:
    """A model's weights and wrappers, as they are at one call.

    Attributes:
        states: FSDP2's.
        parameters: By name, less those that FSDP2 shards.
        buffers: By name.
        shards: The parameters that FSDP2 shards, by name.
        engine: DeepSpeed's, or None.
        axes: Those of transformers' tensor and expert parallelism, or None.
    """

    states: list[State]
    parameters: dict[str, nn.Parameter]
    buffers: dict[str, Tensor]
    shards: dict[str, ShardedParameter]
    engine: DeepSpeedEngine | None
    axes: Axes | None


def inner_model(model: nn.Module) -> nn.Module:
    """The model inside DDP or a DeepSpeed engine. They are found again at each call, and so need no change."""
    while isinstance(model, nn.Module):
        wrapper = unwrapped(model)
        if not isinstance(wrapper, DistributedDataParallel) and not is_engine(wrapper):
            break
        model = cast(nn.Module, wrapper.module)
    return model


def take_survey(root: nn.Module, group: Group) -> Survey:
    """Also refuses wrappers whose results spcore cannot make exact."""
    named_modules = dict(root.named_modules())
    modules = list(named_modules.values())
    states = fsdp.find_states(modules)
    shards_by_id = {id(getattr(owner_module(shard), parameter_name(shard))): shard for shard in fsdp.all_shards(states)}
    survey = Survey(states, parameters={}, buffers={}, shards={}, engine=find_engine(modules), axes=find_axes(modules))
    seen = set()  # a tied weight counts once
    for path, module in named_modules.items():
        prefix = f"{path}." if path else ""
        # ZeRO-3's dict gathers a parameter that is looked up by name, but not one that is iterated over.
        for name, parameter in own_parameters(module).items():
            if parameter is None or id(parameter) in seen:
                continue
            seen.add(id(parameter))
            if id(parameter) in shards_by_id:
                survey.shards[prefix + name] = shards_by_id[id(parameter)]
            else:
                survey.parameters[prefix + name] = parameter
        for name, buffer in own_buffers(module).items():
            if buffer is not None:
                survey.buffers[prefix + name] = buffer
    if group.size > 1:
        _refuse_fsdp1(survey, modules)
        _refuse_unknown_sharding(survey)
        if survey.engine is not None:
            zero.check_engine(survey.engine, group)
    return survey


def _refuse_fsdp1(survey: Survey, modules: list[nn.Module]) -> None:
    # An activation may be one module that all models share, and so be marked by another model's sharding.
    if not survey.states and any(is_managed(module) and _has_members(module) for module in modules):
        raise SpcoreError(
            "The model is wrapped in FullyShardedDataParallel (FSDP1), which spcore does not support. "
            "Use torch.distributed.fsdp.fully_shard (FSDP2; fsdp_version 2 in accelerate and Trainer)."
        )


def _has_members(module: nn.Module) -> bool:
    return bool([*module.children(), *module.parameters(recurse=False)])


def _refuse_unknown_sharding(survey: Survey) -> None:
    names = [name for name, parameter in survey.parameters.items() if is_dtensor(parameter)]
    if survey.axes is None:
        names += [name for name, shard in survey.shards.items() if was_dtensor(shard)]
    else:  # without FSDP2, as for an adapter, a weight may be sharded along the tensor axis alone
        tensor_axis = set(ranks_of(survey.axes.tensor))
        names = [name for name in names if not fsdp.mesh_ranks(survey.parameters[name]) <= tensor_axis]
    if names:
        raise SpcoreError(
            f"`{names[0]}` is a DTensor whose layout spcore does not know. For tensor or expert parallelism, load "
            "the model with transformers' DistributedConfig (as in version 5.27), and parallelize the whole model that "
            "from_pretrained returns."
        )
