"""PEFT's private hooks, which hand a layer's adapters an argument with an entry for each batch row."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from spcore.compat.library import Library

PEFT = Library("peft", ">=0.22,<0.23")
_HOME = "peft.tuners.lora.model"
_ROW_ARGUMENTS = ("alora_offsets", "adapter_names")  # where each row's adapter starts, and which it is
_ROW_HOOKS = [
    PEFT.module_name(_HOME, f"_{name}_pre_forward_hook", "activated LoRA and mixed adapters") for name in _ROW_ARGUMENTS
]


def row_argument(hooks: Iterable[Any]) -> str | None:
    """The name of such an argument, if one of these hooks passes it."""
    bound = [hook for hook in hooks if isinstance(hook, partial)]
    for hook in bound:
        for name in _ROW_ARGUMENTS:
            if hook.keywords.get(name) is not None:
                return name
    if any(getattr(hook.func, "__module__", None) == _HOME for hook in bound):
        for look_up in _ROW_HOOKS:  # under another name, the argument would pass unseen
            look_up()
    return None
