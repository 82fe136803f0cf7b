"""What a model that computes attention inline may ask for, and spcore cannot give. `spcore-gpt` uses these too."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

import spcore


def check_targets(original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Around a causal LM's `forward`: refuses a label that is predicted from left padding."""
    refuse_targets_of_padding(model, args, kwargs)
    return original(model, *args, **kwargs)


def refuse_targets_of_padding(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    *,
    shifts_labels: bool = True,
    window: int | None = None,
) -> None:
    """Refuse a label that is predicted from padding which sees no real token.

    In stock, all the scores of such a query round to the mask's value, so it attends evenly to hidden keys.

    Args:
        model: A causal LM.
        args: The positional arguments of its `forward`.
        kwargs: The other arguments.
        shifts_labels: Whether a token's label is predicted from the token before it, and not from itself.
        window: How many keys a query sees in the layers that have a window, if any has.
    """
    names = inspect.signature(type(model).forward).parameters
    arguments = {**dict(zip(names, (model, *args), strict=False)), **kwargs}
    mask, labels = arguments.get("attention_mask"), arguments.get("labels")
    if labels is None or not isinstance(mask, Tensor) or mask.ndim != 2:
        return
    targets = arguments.get("shift_labels") if shifts_labels else labels
    if targets is None:
        targets = labels[..., 1:]
    is_scored = targets != arguments.get("ignore_index", -100)

    def predicts_from(tokens: Tensor) -> bool:
        tokens = tokens[:, -labels.shape[-1] :]  # the mask covers cached tokens too
        tokens = tokens[:, : targets.shape[-1]].to(targets.device)
        return tokens.shape == targets.shape and bool((tokens & is_scored).any())

    real_so_far = mask.bool().cumsum(1)
    if predicts_from(real_so_far == 0):
        raise spcore.SpcoreError(
            f"A label is predicted from left padding, which in {type(model).__name__} sees later tokens. "
            "Pad on the right, or set the labels of the padding and of each row's first real token to -100."
        )
    if window is None or window >= mask.shape[1]:
        return
    real_before_window = nn.functional.pad(real_so_far[:, :-window], (window, 0))
    if predicts_from(real_so_far == real_before_window):
        raise spcore.SpcoreError(
            f"A label is predicted from padding with no real token in its window of {window}, which in "
            f"{type(model).__name__} then sees hidden tokens. Set the labels of the padding, and of a real token "
            "that follows it, to -100."
        )
