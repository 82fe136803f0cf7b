"""Calls a module many times while FSDP2 or ZeRO-3 sees one call.

Both gather a module's weights in its hooks. The number of chunks differs between data-parallel groups, so hooks that
ran for each chunk would leave the ranks in different collectives, and would move the weights again for every chunk.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from spcore.compat import deepspeed, fsdp
from spcore.compat.torch import FORWARD_HOOK_TABLES, forward_hooks, forward_pre_hooks, pre_hooks_with_kwargs
from spcore.model.patching.hooks import Hook
from spcore.model.patching.overrides import Changes, shadowed

_HOMES = (*fsdp.GATHERING_MODULES, *deepspeed.GATHERING_MODULES)


def as_one_call(module: nn.Module, source: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """`compute(source)`, with the weights of `module` and its children gathered for it, and for its backward pass.

    What `compute` calls again in the backward pass must see the hooks as they are now, as in `checkpoint_chunks`.
    """
    parts = list(module.modules())
    for part in parts:
        for key, hook in _gathering(forward_pre_hooks(part)).items():
            changed = _call_pre_hook(part, key, hook, source)
            if changed is not None:  # a child's precision is not for its siblings
                source = changed if part is module else changed.to(source.dtype)
    with _without_gathering(module):
        result = compute(source)
    for part in reversed(parts):
        for hook in _gathering(forward_hooks(part)).values():
            changed = hook(part, (source,), result)
            # A cast is meant for the module's own output. FSDP2 has hooked the tensor that it was given.
            if changed is not None and changed.dtype == result.dtype:
                result = changed
    return result


def _call_pre_hook(module: nn.Module, key: int, hook: Callable[..., Any], source: Tensor) -> Tensor | None:
    """As for `module(source)`. Returns the hook's replacement for `source`, if it has one."""
    if key in pre_hooks_with_kwargs(module):
        args_and_kwargs = hook(module, (source,), {})
        args = args_and_kwargs[0] if args_and_kwargs else None
    else:
        args = hook(module, (source,))
    return args[0] if isinstance(args, tuple) else args


def _without_gathering(module: nn.Module) -> AbstractContextManager[None]:
    changes: Changes = {}
    for part in module.modules():
        for name in FORWARD_HOOK_TABLES:
            hooks = getattr(part, name)
            if hidden := _gathering(hooks):
                changes[part, name] = OrderedDict((key, hook) for key, hook in hooks.items() if key not in hidden)
    return shadowed(changes)


def gathers_inside(module: nn.Module) -> bool:
    """Whether a call of the module's own `forward` gathers weights."""
    return any(_gathering(forward_pre_hooks(part)) for part in module.modules() if part is not module)


def gathering_hooks(module: nn.Module) -> list[Hook]:
    """FSDP2's or ZeRO-3's hooks on the module itself."""
    tables = (forward_pre_hooks(module), forward_hooks(module))
    return [(table, key) for table in tables for key in _gathering(table)]


def _gathering(hooks: dict[int, Callable[..., Any]]) -> dict[int, Callable[..., Any]]:
    """Those of the hooks that are FSDP2's or ZeRO-3's."""
    return {key: hook for key, hook in hooks.items() if (getattr(hook, "__module__", None) or "").startswith(_HOMES)}
