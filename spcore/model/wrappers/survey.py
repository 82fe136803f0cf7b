"""Finds out, at each call, what has been wrapped around the model or added to it since the last."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from spcore.compat.deepspeed import find_engine, is_engine
from spcore.compat.fsdp import is_managed, owner_module, parameter_name, was_dtensor
from spcore.compat.torch import own_buffers, own_parameters
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.model.patching.overrides import unwrapped
from spcore.model.wrappers import fsdp, zero


@dataclass(frozen=True)
class Survey:
    """states: FSDP2's. parameters, buffers: by name, less those that FSDP2 shards. engine: DeepSpeed's, or None."""

    states: list[Any]
    parameters: dict[str, nn.Parameter]
    buffers: dict[str, Tensor]
    shards: dict[str, Any]
    engine: Any


def inner_model(model: nn.Module) -> nn.Module:
    """The model inside DDP or a DeepSpeed engine. They are found again at each call, and so need no change."""
    while isinstance(model, nn.Module) and (
        isinstance(wrapper := unwrapped(model), DistributedDataParallel) or is_engine(wrapper)
    ):
        model = wrapper.module  # type: ignore[assignment]
    return model


def survey(root: nn.Module, group: Group) -> Survey:
    """Refuses wrappers whose results spcore cannot make exact."""
    named = dict(root.named_modules())
    modules = list(named.values())
    states = fsdp.find_states(modules)
    sharded = {id(getattr(owner_module(s), parameter_name(s))): s for s in fsdp.shards(*states)}
    parameters, buffers, shards, seen = {}, {}, {}, set()
    for path, module in named.items():
        prefix = path and f"{path}."
        # ZeRO-3's dict gathers a parameter that is looked up by name, but not one that is iterated over.
        for name, parameter in own_parameters(module).items():
            if parameter is None or id(parameter) in seen:
                continue
            seen.add(id(parameter))
            if id(parameter) in sharded:
                shards[prefix + name] = sharded[id(parameter)]
            else:
                parameters[prefix + name] = parameter
        for name, buffer in own_buffers(module).items():
            if buffer is not None:
                buffers[prefix + name] = buffer
    found = Survey(states, parameters, buffers, shards, find_engine(modules))
    if group.size > 1:
        _refuse_inexact(found, modules)
        if found.engine is not None:
            zero.check_engine(found.engine, group)
    return found


def _refuse_inexact(found: Survey, modules: list[nn.Module]) -> None:
    if not found.states and any(map(is_managed, modules)):
        raise SpcoreError(
            "The model is wrapped in FullyShardedDataParallel (FSDP1), which spcore does not support. "
            "Use torch.distributed.fsdp.fully_shard (FSDP2; fsdp_version 2 in accelerate and Trainer)."
        )
    home = sys.modules.get("torch.distributed.tensor")
    split = [name for name, parameter in found.parameters.items() if home and isinstance(parameter, home.DTensor)]
    for name in (*split, *(name for name, shard in found.shards.items() if was_dtensor(shard))):
        raise SpcoreError(
            f"`{name}` is a DTensor that FSDP2 did not make, as under tensor or expert parallelism, which spcore "
            "does not support. Shard the weights with fully_shard alone."
        )
