"""Calls a module many times while FSDP2 or ZeRO-3 sees one call.

Both gather a module's weights in its hooks. The number of tiles differs between data-parallel groups, so hooks that
ran for each tile would leave the ranks in different collectives, and would move the weights again for every tile.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from spcore.compat import deepspeed, fsdp
from spcore.compat.torch import FORWARD_HOOK_TABLES, forward_hooks, forward_pre_hooks, pre_hooks_with_kwargs
from spcore.model.patching.overrides import shadowed

_HOMES = (*fsdp.GATHERING_MODULES, *deepspeed.GATHERING_MODULES)


def as_one_call(module: nn.Module, source: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """`compute(source)`, with the weights of `module` and its children gathered for it, and for its backward pass.

    What `compute` calls again in the backward pass must see the hooks as they are now, as in `checkpoint_tiles`.
    """
    parts = list(module.modules())
    for part in parts:
        for key, hook in _gathering(forward_pre_hooks(part)).items():
            if key in pre_hooks_with_kwargs(part):
                changed = (hook(part, (source,), {}) or (None,))[0]
            else:
                changed = hook(part, (source,))
            changed = changed[0] if isinstance(changed, tuple) else changed
            if changed is not None:  # a child's precision is not for its siblings
                source = changed if part is module else changed.to(source.dtype)
    with _without_gathering(module):
        result = compute(source)
    for part in reversed(parts):
        for hook in _gathering(forward_hooks(part)).values():
            changed = hook(part, (source,), result)
            # A cast is meant for the module's own output. FSDP2 has hooked the tensor that it was given.
            result = changed if changed is not None and changed.dtype == result.dtype else result
    return result


def _without_gathering(module: nn.Module) -> AbstractContextManager[None]:
    changes: dict[tuple[object, str], Any] = {}
    for part in module.modules():
        for name in FORWARD_HOOK_TABLES:
            hooks = getattr(part, name)
            if hidden := _gathering(hooks):
                changes[part, name] = OrderedDict((key, hook) for key, hook in hooks.items() if key not in hidden)
    return shadowed(changes)


def gathers_inside(module: nn.Module) -> bool:
    """Whether a call of the module's own `forward` gathers weights."""
    return any(_gathering(forward_pre_hooks(part)) for part in module.modules() if part is not module)


def _gathering(hooks: dict[int, Any]) -> dict[int, Any]:
    return {key: hook for key, hook in hooks.items() if (getattr(hook, "__module__", None) or "").startswith(_HOMES)}
