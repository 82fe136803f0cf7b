"""Finds out, at each call, what has been wrapped around the model or added to it since the last."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from spcore.compat.deepspeed import find_engine, is_engine, is_partitioned
from spcore.compat.fsdp import is_managed, owner_module, parameter_name, was_dtensor
from spcore.compat.torch import own_buffers, own_parameters
from spcore.distributed.agreement import describe
from spcore.distributed.group import Group
from spcore.errors import RankMismatchError, SpcoreError
from spcore.model.overrides import unwrapped
from spcore.model.stacks import fsdp, zero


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
    for prefix, module in named.items():
        # ZeRO-3's dict gathers a parameter that is looked up by name, but not one that is iterated over.
        for name, parameter in own_parameters(module).items():
            if parameter is None or id(parameter) in seen:
                continue
            seen.add(id(parameter))
            if id(parameter) in sharded:
                shards[f"{prefix}.{name}".lstrip(".")] = sharded[id(parameter)]
            else:
                parameters[f"{prefix}.{name}".lstrip(".")] = parameter
        for name, buffer in own_buffers(module).items():
            if buffer is not None:
                buffers[f"{prefix}.{name}".lstrip(".")] = buffer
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


def whole_tensors(found: Survey) -> dict[str, Tensor]:
    """Those that must be equal on the group's ranks, and have values to compare."""
    tensors = {**found.parameters, **found.buffers}.items()
    plain = ((name, t) for name, t in tensors if type(t) in (nn.Parameter, Tensor) and t.layout == torch.strided)
    return {name: tensor for name, tensor in plain if not tensor.is_meta and not is_partitioned(tensor)}


def identities(found: Survey) -> dict[str, Any]:
    """What changes when a weight is resized or replaced. Models replace their own buffers, so those go by shape."""
    whole = whole_tensors(found).items()
    return {name: (tensor.shape, id(tensor) if name in found.parameters else 0) for name, tensor in whole}


def new_weights(found: Survey, compared: dict[str, Any]) -> list[str]:
    return [name for name, identity in identities(found).items() if compared.get(name) != identity]


def compare_new_weights(found: Survey, group: Group, compared: dict[str, Any]) -> None:
    """Check the weights that `parallelize` could not: those new since, still on the meta device then, or sharded."""
    tensors = {**found.parameters, **found.buffers}
    mine: dict[str, tuple[Any, Tensor]] = {name: (None, tensors[name]) for name in new_weights(found, compared)}
    for name, shard in found.shards.items():
        if name not in compared:
            mine[name] = fsdp.local_part(shard)
    if not mine:
        return
    everyone = group.gather_objects({name: (part, describe(t.detach())) for name, (part, t) in mine.items()})
    first: dict[tuple[str, Any], tuple[int, str]] = {}
    for rank, theirs in enumerate(everyone):
        for name, (part, text) in theirs.items():
            other, expected = first.setdefault((name, part), (rank, text))
            if text != expected:
                raise RankMismatchError(
                    f"The ranks have different weights: {name} is {expected} on rank {other} but {text} on rank "
                    f"{rank}. Set the same seed on the group's ranks before creating or initialising weights."
                )
    compared.update({**dict.fromkeys(mine), **identities(found)})
