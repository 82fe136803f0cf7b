"""Gradients of which a rank has only its own heads' part under tensor parallelism, and that a plan fails to sum.

| Gradient | What transformers does |
|---|---|
| Of the norms that attention applies to each head | Some plans have no rule. The rule sums earlier passes' again. |
| Of latent attention's rotary channels | It sums that of the projection, and not that of an adapter around it. |

`replicas/tensor_axis.py` refuses any other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from spcore.compat import distributed_config as compat
from spcore.compat.conventions import HEAD_NORMS
from spcore.compat.torch import accumulation_hooks, own_modules, own_parameters
from spcore.distributed.group import Group
from spcore.model.patching.overrides import Changes, Override, overrides_of, shadowed
from spcore.model.wrappers.model_parallel import find_axes, planned_forward


def sum_partial_gradients(root: nn.Module) -> Iterator[Override]:
    axes = find_axes(root.modules())
    if axes is None or axes.tensor.size == 1:
        return
    head_norms = {norm for module in root.modules() for norm in _unplanned_head_norms(module)}
    for module in root.modules():
        if module in head_norms or compat.sums_gradients(module):
            yield Override(module, "forward", _SummingGradients(axes.tensor))
        adapted = own_modules(module).get("base_layer")
        planned = None if adapted is None else planned_forward(adapted)
        if planned is not None and compat.only_sums_backward(planned.forward):
            yield Override(module, "forward", _with_rule_outside)


def _unplanned_head_norms(attention: nn.Module) -> Iterator[nn.Module]:
    children = own_modules(attention)
    for norm_name, projection_name in HEAD_NORMS.items():
        norm, projection = children.get(norm_name), children.get(projection_name)
        if norm is None or projection is None or compat.is_in_a_plan(norm):
            continue
        if any(map(_keeps_own_heads, projection.modules())):  # it may be inside an adapter
            yield norm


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
                _suspend_stock_sum(module, weight)
                changes[module, name] = view = weight.view_as(weight)
                view.register_hook(self._sum)
        with shadowed(changes):
            return original(*args, **kwargs)

    def _sum(self, grad: Tensor) -> Tensor:
        return self.tensor_axis.all_reduce_(grad.clone(memory_format=torch.contiguous_format))


def _suspend_stock_sum(module: nn.Module, weight: Tensor) -> None:
    """The rule hooks each weight only once, so its hook has to stay, and work again after `restore`."""
    hooks = accumulation_hooks(weight) or {}
    for key, hook in list(hooks.items()):
        if compat.is_planned(hook):
            hooks[key] = _SuspendedSum(hook, module)


@dataclass(frozen=True)
class _SuspendedSum:
    stock: Callable[[Tensor], None]
    module: nn.Module

    def __call__(self, weight: Tensor) -> None:
        if not any(isinstance(override.handler, _SummingGradients) for override in overrides_of(self.module)):
            self.stock(weight)


@torch.compiler.disable
def _with_rule_outside(adapter: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The override of an adapter's `forward`: the rule of the layer inside applies to the sum of both their results."""
    planned = planned_forward(adapter.get_submodule("base_layer"))
    if planned is None:  # in a probe
        return original(*args, **kwargs)
    with shadowed({(planned.owner, planned.name): compat.inner_forward(planned.forward)}):
        output = original(*args, **kwargs)
    return compat.apply_output_rule(planned.forward, output)
