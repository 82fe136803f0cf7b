"""`use_liger_kernel=True` patches the model when training starts, which is after the constructor has split it."""

from __future__ import annotations

import inspect

from torch import nn
from transformers import PreTrainedModel


def replaced_by_liger(model: nn.Module) -> bool:
    """Whether Liger has put a `forward` in the place of spcore's, so that the model has to be split again."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and "forward" in vars(module):
            # Not `__module__`, which spcore's override copies from the function that it routes.
            home = getattr(inspect.unwrap(module.forward), "__globals__", {}).get("__name__", "")
            if home.startswith("liger_kernel."):
                return True
    return False
