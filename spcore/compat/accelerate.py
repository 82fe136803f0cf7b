"""accelerate's private name for the hook that brings in offloaded weights. spcore-train has its own such module."""

from __future__ import annotations

from typing import Any

from torch import nn

from spcore.compat.library import Library

ACCELERATE = Library("accelerate", ">=1.12,<1.17")
_HOOK = ACCELERATE.key("offloaded module", "_hf_hook")


def device_hook(module: nn.Module) -> Any:
    """The module's hook, or None."""
    return vars(module).get(_HOOK)
