"""Lets a probe run a module that has tensor or expert parallelism on one rank, with no collective.

Each planned module runs its own `forward` again. Under tensor parallelism it gets whole weights, as any sharded module
does in a probe. All experts together might not fit a device, so the rank's own number of them stands in for all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spcore.compat import distributed_config as compat
from spcore.compat.torch import TorchDispatchMode, own_parameters
from spcore.model.guard.sandbox import is_absent, python_modules
from spcore.model.patching.overrides import Changes, shadowed
from spcore.model.wrappers.model_parallel import planned_forward


@contextmanager
def without_plans(root: nn.Module, *, on_all_ranks: bool = False) -> Iterator[None]:
    """Inside `isolated`, and before `replace_weights`."""
    modules = python_modules(root)
    changes: Changes = {}
    for module in modules:
        planned = planned_forward(module)
        if planned is None:
            continue
        forward = compat.inner_forward(planned.forward)
        if compat.dispatches_tokens(planned.forward):
            count: Any = module.num_experts  # the plan has made it this rank's
            _keep_experts(module, count)
            forward = partial(_run_on_own_experts, forward, count)
        changes[planned.owner, planned.name] = forward
    # What runs on all ranks has spcore's own exchanges. The guard still probes each of its layers alone first.
    must_stay_local = not on_all_ranks and any(map(compat.is_in_a_plan, modules))
    with shadowed(changes), _NoCollectives() if must_stay_local else nullcontext():
        yield


def _keep_experts(module: nn.Module, count: int) -> None:
    weights = own_parameters(module)
    for name, weight in weights.items():
        if weight is not None and is_absent(weight) and weight.ndim > 0 and len(weight) > count:
            blank = torch.empty(count, *weight.shape[1:], dtype=weight.dtype, device="meta")
            weights[name] = nn.Parameter(blank, requires_grad=False)


def _run_on_own_experts(
    forward: Callable[..., Tensor], count: int, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """As after the exchange, the experts get a row for each of a token's choices."""
    tokens, choices = top_k_index.shape
    rows = hidden_states.repeat_interleave(choices, 0)
    results = forward(rows, top_k_index.reshape(-1, 1) % count, rows.new_ones(len(rows), 1))
    return (results.view(tokens, choices, -1) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


class _NoCollectives(TorchDispatchMode):
    """A planned `forward` that someone has wrapped is still there. Its peers need not be in a probe."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in function.namespace:
            raise RuntimeError(
                "it communicates, which a probe must not. Under tensor or expert parallelism, change a module with "
                "a hook, and leave its `forward` as it was loaded"
            )
        return function(*args, **(kwargs or {}))
