"""What transformers gets in place of an attention mask: a bool `[1, 1, 1, 1]`, with the description attached.

It passes for a mask on its way to the split layers. Any other code that computes with it gets the mask that the stock
model would have built.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spcore.attention.mask import Mask
from spcore.compat.torch import DisableTorchFunctionSubclass, tree_map_only, version_of
from spcore.kit.lazy import FACTS
from spcore.model.scope import scope

_DESCRIBING = FACTS | {Tensor.__repr__, Tensor.is_complex, Tensor.grad_fn.__get__}  # type: ignore[union-attr]


def carrier(device: torch.device | str, **attached: Any) -> Tensor:
    """A plain tensor of the placeholder's form, for use inside a split layer."""
    tensor = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
    tensor.__dict__.update(attached)
    return tensor


class Placeholder(Tensor):
    """implied_causal: see `compat.left_to_the_module`."""

    mask: Mask
    implied_causal: bool | None
    _build: Callable[[], Tensor]
    _real: Tensor | None
    _real_version: int

    @classmethod
    def of(cls, mask: Mask, implied_causal: bool | None, build: Callable[[], Tensor], device: Any) -> Placeholder:
        placeholder = carrier(device).as_subclass(cls)
        vars(placeholder).update(mask=mask, implied_causal=implied_causal, _build=build, _real=None)
        return placeholder

    def made_real(self) -> Tensor:
        if self._real is None:
            with torch.inference_mode(False):  # an inference tensor would not show a change
                self._real = self._build().clone()
            self._real_version = version_of(self._real)
        return self._real

    @property
    def was_changed(self) -> bool:
        return self._real is not None and version_of(self._real) != self._real_version

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if scope.keeps_placeholders or function in _DESCRIBING or _only_moves(function, args, kwargs):
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        args, kwargs = tree_map_only(cls, cls.made_real, (args, kwargs))
        return function(*args, **kwargs)


def _only_moves(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this is `to` the device where it already is, as hooks that place a module's inputs call it."""
    if function is not Tensor.to or any(
        isinstance(value, torch.dtype | Tensor) for value in (*args[1:], *kwargs.values())
    ):
        return False
    with DisableTorchFunctionSubclass():
        return function(*args, **kwargs) is args[0]


def carried_mask(value: Any) -> Mask | None:
    """The mask that `value` stands for, if it is a placeholder and still does."""
    return value.mask if isinstance(value, Placeholder) and "mask" in vars(value) and not value.was_changed else None
