"""The private side of transformers' `DistributedConfig`: its meshes, and the `forward` that a plan gives a module.

A *planned* `forward` is a closure on the module instance. It communicates, and calls the module's own in between.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from spcore.compat.torch import forward_pre_hooks
from spcore.compat.transformers import TRANSFORMERS, home_of

Meshes: TypeAlias = Any  # its class is read only through this module

HOME = "transformers.distributed."  # where the planned functions and hooks are defined
_FEATURE = "tensor and expert parallelism"
_MESHES = TRANSFORMERS.key("distributed model", "_mesh_manager")
_get_mesh = TRANSFORMERS.member("TransformersDeviceMesh", "get_mesh", _FEATURE)
HOLDS_SOME_EXPERTS = TRANSFORMERS.key("experts", "_is_expert_parallel")
_IN_A_PLAN = TRANSFORMERS.key("planned module", "_is_hooked")


def find_meshes(modules: Iterable[nn.Module]) -> Meshes | None:
    """Those of the first module whose `DistributedConfig` asks for more than FSDP2. Older versions keep none."""
    for module in modules:
        meshes = vars(module).get(_MESHES)
        if meshes is not None:
            sizes = getattr(module.config, "distributed_config", None)
            if any((getattr(sizes, name, None) or 1) > 1 for name in ("tp_size", "ep_size", "pp_size")):
                return meshes
    return None


def mesh(meshes: Meshes, axes: str | tuple[str, ...]) -> DeviceMesh:
    """Dense weights have the axes pp, dp_replicate, fsdp and tp. Experts have efsdp and ep for the last two."""
    try:
        return _get_mesh(meshes)(axes)
    except KeyError as error:
        raise TRANSFORMERS.missing(f"get_mesh({axes!r})", _FEATURE) from error


def is_in_a_plan(module: nn.Module) -> bool:
    return bool(vars(module).get(_IN_A_PLAN))


def is_planned(forward: object) -> bool:
    """Whether it is such a closure itself. `functools.wraps` does not make it so."""
    return inspect.isfunction(forward) and home_of(forward).startswith(HOME)


def dispatches_tokens(planned: Callable[..., Any]) -> bool:
    """Whether it sends each token to its experts' ranks. It then takes hidden states, expert numbers and weights."""
    return "implementation" in planned.__code__.co_freevars


def keeps_own_columns(planned: Callable[..., Any]) -> bool:
    """Whether it is a linear layer's, and returns only this rank's output features, such as some of the heads."""
    style = inspect.getclosurevars(planned).nonlocals.get("self")
    layout = getattr(style, "output_layouts", None)
    return layout is not None and layout.is_shard(-1)


def only_sums_backward(planned: Callable[..., Any]) -> bool:
    """Whether it is latent attention's rule, which shards nothing, and sums the gradient of some output channels."""
    return type(inspect.getclosurevars(planned).nonlocals.get("self")).__name__ == "MlaKvAProjParallel"


def apply_output_rule(planned: Callable[..., Any], output: Any) -> Any:
    """What it does to the result of the module's own `forward`."""
    variables = inspect.getclosurevars(planned).nonlocals
    rule = variables["self"].transform_output_post_forward
    return rule(variables["module"], output, variables["mesh"], config=variables["config"])


def sums_gradients(module: nn.Module) -> bool:
    """Whether a plan's hook sums the `.grad` of the module's weights over the tensor axis, after each backward pass."""
    return any(map(is_planned, forward_pre_hooks(module).values()))


def inner_forward(planned: Callable[..., Any]) -> Callable[..., Any]:
    """What the module's `forward` was before the plan. That of experts takes the numbers of this rank's experts."""
    variables = inspect.getclosurevars(planned).nonlocals
    if dispatches_tokens(planned):
        inner = getattr(variables["implementation"], "experts_forward", None)
    else:
        inner = variables.get("original_forward")
    if inner is None:
        raise TRANSFORMERS.missing("original_forward", _FEATURE)
    return inner
