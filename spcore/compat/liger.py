"""What spcore knows of Liger-Kernel. It never imports the package, and acts only once the user has."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

# The module and the name of the function in which each of Liger's `forward` methods computes its loss.
FUSED_LOSS = ("liger_kernel.transformers.functional", "liger_fused_linear_cross_entropy")
# Its options that a caller gives to the model, which hands them on to attention too.
LOSS_OPTIONS = frozenset(
    (
        *("ce_weight", "label_smoothing", "lse_square_scale", "use_token_scaling", "accum_dtype", "chunk_mem_const"),
        *("return_z_loss", "return_token_accuracy", "return_predicted_tokens"),
    )
)
_KNOWN_PARAMETERS = LOSS_OPTIONS | {"input", "weight", "target", "bias", "ignore_index", "reduction", "softcap"}


def has_fused_loss() -> bool:
    module, name = FUSED_LOSS
    return module in sys.modules and hasattr(sys.modules[module], name)


def separable_arguments(
    fused_loss: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """All of a call's arguments by name; None unless its results are known to follow from those of the shards."""
    signature = inspect.signature(fused_loss)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    if not arguments.keys() >= {"input", "target", "reduction", "ignore_index"}:
        return None
    if arguments["reduction"] == "mean" and arguments.get("ce_weight") is not None:
        return None  # the terms of that mean have different divisors
    for name, value in arguments.items():
        if name not in _KNOWN_PARAMETERS and value is not signature.parameters[name].default:
            return None
    return arguments


def is_outermost_forward(module: nn.Module) -> bool:
    """Whether a call of this instance reaches a `forward` of Liger's before any override of spcore's."""
    forward = vars(module).get("forward")
    home = "" if forward is None else getattr(inspect.unwrap(forward), "__globals__", {}).get("__name__", "")
    return home.startswith("liger_kernel.")
