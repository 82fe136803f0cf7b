"""Shows shards to the hooks that FSDP2 and ZeRO-3 have on the models inside a model.

They pass a module's inputs and outputs through autograd functions of their own, only to time the backward pass. That
would gather every lazy tensor among them, and a shard serves them as well.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from spcore.compat.torch import own_modules
from spcore.kit.lazy import Sharded
from spcore.kit.selected import as_sharded, is_split
from spcore.model.patching.hooks import intercepted
from spcore.model.prologue.pixels import Pixels
from spcore.model.wrappers.gathering import gathering_hooks
from spcore.nested import list_tensors, map_tensors


def wrapper_hooks_on_shards(module: nn.Module) -> AbstractContextManager[None]:
    """Around the `forward` of a module, for the transformers models among its children."""
    models = [child for child in own_modules(module).values() if isinstance(child, PreTrainedModel)]
    return intercepted([hook for model in models for hook in gathering_hooks(model)], _run_hook)


@torch.compiler.disable
def _run_hook(hook: Callable[..., Any], module: nn.Module, /, *values: Any) -> Any:
    lazies: list[Sharded | Pixels | None] = []  # an entry for each tensor among the values

    def stand_in(tensor: Tensor) -> Tensor:
        if is_split(tensor):
            sharded = as_sharded(tensor)
            lazies.append(sharded)
            return sharded.local
        if isinstance(tensor, Pixels) and tensor.is_split:
            lazies.append(tensor)
            return torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        lazies.append(None)
        return tensor

    result = hook(module, *map_tensors(values, stand_in))

    # A hook's result takes the place of its last arguments: the module's inputs, or its output.
    replaced = iter(lazies[len(lazies) - len(list_tensors(result)) :])

    def lazy_again(tensor: Tensor) -> Tensor:
        lazy = next(replaced)
        if isinstance(lazy, Pixels):
            return lazy.cast(tensor.dtype)
        return tensor if lazy is None else lazy.with_local(tensor)

    return map_tensors(result, lazy_again)
