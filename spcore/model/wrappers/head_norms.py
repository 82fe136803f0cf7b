"""The norms that attention applies to each head. Under tensor parallelism a rank has only its own heads' gradient.

A plan has a rule that sums it over the tensor axis, and transformers gets that wrong in two ways: some plans lack the
rule, and the rule sums what earlier passes have left in `.grad` again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from spcore.compat import distributed_config as compat
from spcore.compat.conventions import HEAD_NORMS
from spcore.compat.fsdp import ShardedParameter, owner_module, whole_parameters
from spcore.compat.torch import own_modules, own_parameters
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.model.patching.overrides import Changes, Override, shadowed
from spcore.model.wrappers.model_parallel import find_axes, planned_forward
from spcore.model.wrappers.survey import Survey


def add_missing_sums(root: nn.Module) -> Iterator[Override]:
    axes = find_axes(root.modules())
    if axes is None or axes.tensor.size == 1:
        return
    for attention in root.modules():
        children = own_modules(attention)
        for projection_name, norm_name in HEAD_NORMS.items():
            projection, norm = children.get(projection_name), children.get(norm_name)
            if projection is None or norm is None or compat.is_in_a_plan(norm) or compat.sums_gradients(norm):
                continue
            if any(map(_keeps_own_heads, projection.modules())):  # it may be inside an adapter
                yield Override(norm, "forward", _SummingGradients(axes.tensor))


def _keeps_own_heads(module: nn.Module) -> bool:
    planned = planned_forward(module)
    return planned is not None and compat.keeps_own_columns(planned.forward)


@dataclass(frozen=True)
class _SummingGradients:
    """The override of a norm's `forward`. Each gradient is summed as it arrives, before FSDP2 or `.grad` gets it."""

    tensor_axis: Group

    @torch.compiler.disable
    def __call__(self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        changes: Changes = {}
        for name, weight in own_parameters(module).items():
            if weight is not None and weight.requires_grad and torch.is_grad_enabled():
                changes[module, name] = view = weight.view_as(weight)
                view.register_hook(self._sum)
        with shadowed(changes):
            return original(*args, **kwargs)

    def _sum(self, grad: Tensor) -> Tensor:
        return self.tensor_axis.all_reduce_(grad.clone(memory_format=torch.contiguous_format))


def summed_in_place(survey: Survey) -> dict[str, ShardedParameter]:
    """Those of FSDP2's shards that have the rule."""
    if survey.axes is None or survey.axes.tensor.size == 1:
        return {}
    return {name: shard for name, shard in survey.shards.items() if compat.sums_gradients(owner_module(shard))}


def refuse_summing_again(shards: Mapping[str, ShardedParameter]) -> None:
    """At the start of a backward pass. FSDP2 takes the whole gradients away after each, unless it is told not to."""
    for name, shard in shards.items():
        if any(weight.grad is not None for weight in whole_parameters([shard])):
            raise SpcoreError(
                f"`{name}` still has the gradient of an earlier pass, which transformers' tensor parallelism would "
                "sum over the tensor axis a second time. Accumulate without set_requires_gradient_sync(False)."
            )
