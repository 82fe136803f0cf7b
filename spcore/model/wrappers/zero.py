"""DeepSpeed's engine, ZeRO stages 0 to 3.

It takes each gradient during the backward pass, and averages over `seq_data_parallel_group`, with two exceptions: it
sums over the ranks of its own `sequence_parallel_size`, and over all ranks under `"gradient_allreduce_op": "sum"`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary, finalize, ref

import torch.distributed as dist
from torch import Tensor, nn

from spcore.compat.deepspeed import DeepSpeedEngine, is_owned
from spcore.distributed.agreement import agree
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.model.wrappers.ddp import covers

_dividers: WeakKeyDictionary[DeepSpeedEngine, ref[Divider]] = WeakKeyDictionary()
# The ids of the parameters that have had a gradient since ZeRO-1's last reduction.
_accumulated: WeakKeyDictionary[DeepSpeedEngine, set[int]] = WeakKeyDictionary()


def check_not_owned(parameters: Iterable[nn.Parameter]) -> None:
    """For a call whose engine was not found."""
    if any(map(is_owned, parameters)):
        raise SpcoreError(
            "ZeRO owns the model's gradients, but the call bypasses the module given to deepspeed.initialize. "
            "Call the engine."
        )


def check_engine(engine: DeepSpeedEngine, group: Group) -> None:
    features = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor parallelism": hasattr(engine, "autotp_size") and engine.autotp_size() > 1,
        "expert parallelism": engine.has_moe_layers,
        "DeepCompile": hasattr(engine, "is_deepcompile_active") and engine.is_deepcompile_active(),
    }
    for feature, is_used in features.items():
        if is_used:
            raise SpcoreError(f"spcore cannot make DeepSpeed's {feature} exact. Turn it off, and use ZeRO alone.")
    if engine.sequence_parallel_size > 1:
        theirs = dist.get_process_group_ranks(engine.seq_parallel_group)
        mine = dist.get_process_group_ranks(group.process_group)
        if sorted(theirs) != sorted(mine):
            raise SpcoreError(
                f"DeepSpeed sums gradients over its sequence-parallel ranks {theirs}, but the model is split over "
                f"{mine}. Pass engine.seq_parallel_group to spcore.parallelize, or give DeepSpeed no such size."
            )
        if not averages_over(engine, group):
            raise SpcoreError(
                "DeepSpeed has a sequence-parallel size, but does not reduce over those ranks. "
                "Give the mpu a get_sequence_data_parallel_group that includes them."
            )


def averages_over(engine: DeepSpeedEngine, group: Group) -> bool:
    return covers(group, engine.seq_data_parallel_group)


def _sums(engine: DeepSpeedEngine) -> bool:
    return engine.sequence_parallel_size > 1 or not getattr(engine, "gradient_average", True)


def sums_over(engine: DeepSpeedEngine, group: Group) -> bool:
    return group.size > 1 and _sums(engine) and averages_over(engine, group)


class Divider:
    """While it lives, the engine's sum over `group` comes out as the mean. Parallel models in one engine share it.

    It covers the engine's parameters outside the model too, whose gradients may come before any of the model's.
    """

    def __init__(self, engine: DeepSpeedEngine, group: Group) -> None:
        hooks = ExitStack()
        for parameter in engine.module.parameters():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(lambda grad: None if grad is None else grad / group.size))
        finalize(self, hooks.close)

    @classmethod
    def of(cls, engine: DeepSpeedEngine, group: Group) -> Divider:
        divider = _dividers[engine]() if engine in _dividers else None
        if divider is None:
            divider = cls(engine, group)
            _dividers[engine] = ref(divider)
        return divider


def check_same_inputs(engine: DeepSpeedEngine, arguments: Mapping[str, Any]) -> None:
    """ZeRO-3 gathers each module's weights, so a tower that one data-parallel group skips would hang the others."""
    if engine.zero_optimization_stage() == 3:
        media = (name for name, value in arguments.items() if isinstance(value, Tensor) and value.is_floating_point())
        facts = {name: "given" for name in media if name != "attention_mask"}
        remedy = "ZeRO-3 needs the same towers to run in all data-parallel groups. Group such batches, or use FSDP2."
        agree(Group(engine.seq_data_parallel_group), facts, what="kinds of input", remedy=remedy)


def check_same_gradients(engine: DeepSpeedEngine, is_reached: Callable[[Tensor], bool]) -> None:
    """ZeRO fills its buckets with the gradients that a rank has, and would add up those of different parameters."""
    stage = engine.zero_optimization_stage()
    if stage == 0:
        return
    reached = {id(parameter) for parameter in engine.module.parameters() if is_reached(parameter)}
    if stage == 1 and not engine.zero_overlap_comm():
        _accumulated.setdefault(engine, set()).update(reached)
        if not engine.is_gradient_accumulation_boundary():
            return
        reached = _accumulated.pop(engine)
    facts = {name: "used" for name, parameter in engine.module.named_parameters() if id(parameter) in reached}
    remedy = "ZeRO needs a gradient for the same parameters on every rank. Use FSDP2, or DDP's find_unused_parameters."
    agree(Group(engine.seq_data_parallel_group), facts, what="parameters in use", remedy=remedy)
