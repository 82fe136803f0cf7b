"""Finds the forward hooks that the user has put on a model, and intercepts their calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from spcore.compat import distributed_config
from spcore.compat.torch import FORWARD_HOOK_TABLES
from spcore.compat.transformers import home_of
from spcore.model.patching.modules import submodules
from spcore.model.patching.overrides import overrides_of

# Weight sharding, checkpointing and output capture. Their hooks mix no tokens, and a probe must not set them off.
_LIBRARY_MODULES = (
    "torch.distributed.",
    "deepspeed.",
    distributed_config.HOME,
    "transformers.utils.output_capturing",
    "spcore.",
    "spcore_train.",
)

# A module's table of hooks, and the hook's key there, which is unique in the process.
Hook = tuple[dict[int, Callable[..., Any]], int]


def user_hooks(module: nn.Module) -> Iterator[Hook]:
    """Those of the module and of all inside it."""
    for inner in submodules(module):
        attributes = vars(inner)
        for table_name in FORWARD_HOOK_TABLES:
            table = attributes.get(table_name)
            if table:
                yield from ((table, key) for key, hook in table.items() if not belongs_to_a_library(hook))


def belongs_to_a_library(hook: Callable[..., Any]) -> bool:
    while isinstance(hook, partial):
        hook = hook.func
    home = getattr(hook, "__module__", None) or ""
    return home.startswith(_LIBRARY_MODULES)


def wrapped_forwards(module: nn.Module) -> list[Callable[..., Any]]:
    """A function that is put on the instance is a hook in all but name. spcore's overrides may be outside it."""
    forwards = (vars(module).get("forward"), *(override.previous for override in overrides_of(module)))
    libraries = ("torch.", "transformers.", "spcore.")
    return [forward for forward in forwards if forward is not None and not home_of(forward).startswith(libraries)]


@contextmanager
def intercepted(hooks: list[Hook], run: Callable[..., Any]) -> Iterator[None]:
    """Inside, each hook's call goes to `run(hook, *arguments)`."""
    present = [(table, key, table[key], partial(run, table[key])) for table, key in hooks if key in table]
    for table, key, _, wrapper in present:
        table[key] = wrapper
    try:
        yield
    finally:
        for table, key, hook, wrapper in reversed(present):
            if table.get(key) is wrapper:  # a hook may remove itself
                table[key] = hook
