"""Decides, for one call, who averages which gradient over the group, and when.

There are three ways. A wrapper that covers the group does it anyway. A gradient that something consumes during the
backward pass is averaged *early*, as it arrives. All others are averaged *late*, in `.grad`: layer by layer during
the pass if there is no wrapper (see `overlap`), and the rest at its end, after any wrapper has finished. What earlier
passes left in `.grad` is equal on all ranks or still awaits this, so accumulation is exact.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor, nn

from spcore.compat import deepspeed
from spcore.compat.deepspeed import DeepSpeedEngine
from spcore.compat.distributed_config import HOLDS_SOME_EXPERTS
from spcore.compat.fsdp import owner_module, sharded_parameter
from spcore.compat.torch import (
    ddp_communication_hooks,
    is_composable_ddp,
    is_dtensor,
    is_read_during_backward,
    running_ddp,
)
from spcore.distributed.group import Group
from spcore.model.wrappers import ddp, zero
from spcore.model.wrappers.survey import Survey

SyncMode = bool | Literal["auto"]  # `sync_gradients`


@dataclass
class Duties:
    """What a backward pass through one call has to do.

    Attributes:
        trainable: By name, the parameters that FSDP2 does not shard, and the tensors that are used as such.
        early: Those of them that are averaged as they arrive.
        late: Those of them that are averaged in `.grad`.
        sources: All the weights that take a gradient, whoever averages it.
        trains_divided_experts: Whether any experts that are divided among ranks take a gradient.
        wrapped: Whether a wrapper may reduce `.grad` during the pass, which rules out averaging layer by layer.
        postponed: Whether the call was made under DDP's `no_sync`.
        engine: DeepSpeed's, if it trains the model.
        through_engine: Whether the call came through it.
        last_pass: The id of the last backward pass that has taken these duties on.
    """

    trainable: dict[str, Tensor] = field(default_factory=dict)
    early: dict[str, Tensor] = field(default_factory=dict)
    late: dict[str, nn.Parameter] = field(default_factory=dict)
    sources: list[Tensor] = field(default_factory=list)
    trains_divided_experts: bool = False
    wrapped: bool = True
    postponed: bool = False
    engine: DeepSpeedEngine | None = None
    through_engine: bool = False
    last_pass: int = -1


def find_duties(root: nn.Module, survey: Survey, group: Group, mode: SyncMode) -> Duties:
    trainable = {name: parameter for name, parameter in survey.parameters.items() if parameter.requires_grad}
    duties = Duties(sources=list(trainable.values()), trains_divided_experts=_trains_divided_experts(survey))
    if not mode:
        return duties
    if survey.engine is not None:
        duties.engine = survey.engine
        duties.through_engine = deepspeed.is_calling(survey.engine)
    if group.size == 1:
        return duties
    duties.trainable.update(trainable)

    if survey.engine is not None:  # it takes each gradient as it arrives
        if not (mode == "auto" and zero.averages_over(survey.engine, group)):
            duties.early.update(trainable)
        return duties
    zero.check_not_owned(trainable.values())

    wrapper = running_ddp()
    duties.postponed = wrapper is not None and not wrapper.require_backward_grad_sync
    duties.wrapped = wrapper is not None or bool(survey.states) or is_composable_ddp(root)
    averaged_by_ddp = ddp.averaged_by(wrapper, group) if mode == "auto" else set()
    # A communication hook may step the optimiser before the pass ends.
    ddp_has_hooks = wrapper is not None and bool(ddp_communication_hooks(wrapper))
    for name, parameter in trainable.items():
        # One that is not a leaf, as `functional_call` may give, passes its gradient on.
        if not parameter.is_leaf or is_read_during_backward(parameter) or is_dtensor(parameter):
            duties.early[name] = parameter
        elif id(parameter) in averaged_by_ddp:
            continue
        elif ddp_has_hooks:
            duties.early[name] = parameter
        else:
            duties.late[name] = parameter
    return duties


def _trains_divided_experts(survey: Survey) -> bool:
    if survey.axes is None:
        return False
    trained = (shard for shard in survey.shards.values() if sharded_parameter(shard).requires_grad)
    return any(vars(owner_module(shard)).get(HOLDS_SOME_EXPERTS) for shard in trained)
