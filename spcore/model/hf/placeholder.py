"""What transformers gets in place of an attention mask: a bool `[1, 1, 1, 1]`, with the description attached.

It passes for a mask on its way to the split layers. Any other code that computes with it gets the mask that the stock
model would have built.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from spcore.attention.mask import Mask
from spcore.compat.torch import DisableTorchFunctionSubclass, tree_map_only, version_of
from spcore.errors import SpcoreError
from spcore.kit.lazy import METADATA_FUNCTIONS
from spcore.kit.shard import Shard
from spcore.thread_value import ThreadValue

_DESCRIBING = METADATA_FUNCTIONS | {Tensor.__repr__, Tensor.is_complex, Tensor.grad_fn.__get__}  # type: ignore[union-attr]

# True while the running code is known to pass a placeholder on, or to expect one.
placeholders_expected: ThreadValue[bool] = ThreadValue(False)


class AllKeys(NamedTuple):
    """Describes a mask under which every query sees every key of its row, less those that `padding` marks false."""

    padding: Tensor | None


class Placeholder(Tensor):
    """The placeholder outside the split layers, where it turns into the real mask if it is used.

    Attributes:
        mask: What it stands for, if its queries and keys are the same tokens. transformers does not say whether they
            are, so only the argument as which a layer gets it decides.
        misfit: Why they cannot be, if there is no `mask`.
        all_keys: What it stands for if its keys are a memory's, in the usual case.
        memory_part: If a memory's keys follow the tokens' own, the placeholder for those.
        implied_causal: See `compat.transformers.left_to_the_module`.
    """

    mask: Mask | None
    misfit = ""
    all_keys: AllKeys | None = None
    memory_part: Placeholder | None = None
    implied_causal: bool | None
    _build: Callable[[], Tensor]
    _real: Tensor | None
    _real_version: int

    @classmethod
    def of(
        cls, mask: Mask | None, implied_causal: bool | None, build: Callable[[], Tensor], device: torch.device | str
    ) -> Placeholder:
        """`build` makes the stock model's mask."""
        placeholder = plain_placeholder(device).as_subclass(cls)
        vars(placeholder).update(mask=mask, implied_causal=implied_causal, _build=build, _real=None)
        return placeholder

    def made_real(self) -> Tensor:
        if self._real is None:
            with torch.inference_mode(False):  # an inference tensor would not show a change
                self._real = self._build().clone()
            self._real_version = version_of(self._real)
        return self._real

    def over_memory(self) -> Tensor | None:
        """As a mask over a memory's keys: `[batch, 1, length or 1, keys]`, or None if it hides none."""
        if self.memory_part is not None:
            return self.memory_part.over_memory()
        if self.all_keys is None or self.was_changed:
            return self.made_real()
        padding = self.all_keys.padding
        return None if padding is None or padding.all() else padding.bool()[:, None, None]

    @property
    def was_changed(self) -> bool:
        return self._real is not None and version_of(self._real) != self._real_version

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.cat and placeholders_expected.value and _are_joined(args, kwargs):
            return _joined(*args[0])
        if placeholders_expected.value or function in _DESCRIBING or _moves_nowhere(function, args, kwargs):
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        args, kwargs = tree_map_only(cls, cls.made_real, (args, kwargs))
        return function(*args, **kwargs)


def _moves_nowhere(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this is `to` the device where it already is, as hooks that place a module's inputs call it."""
    if function is not Tensor.to:
        return False
    may_cast = any(isinstance(value, torch.dtype | Tensor) for value in (*args[1:], *kwargs.values()))
    if may_cast:
        return False
    with DisableTorchFunctionSubclass():
        return function(*args, **kwargs) is args[0]


def _are_joined(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether these arguments of `cat` put a second mask's keys after those of a mask over the tokens' own."""
    parts, dim = args[0], kwargs.get("dim", args[-1])
    if len(parts) != 2 or not all(is_described(part) and not is_joint_mask(part) for part in parts):
        return False
    return dim in (-1, 3) and mask_behind(parts[0]) is not None


def _joined(own: Placeholder, memory: Placeholder) -> Placeholder:
    def build() -> Tensor:
        return torch.cat([own.made_real(), memory.made_real()], dim=-1)

    joint = Placeholder.of(own.mask, None, build, own.device)
    joint.memory_part = memory
    return joint


def is_described(value: object) -> TypeGuard[Placeholder]:
    """What is computed from a placeholder has its class, but no description."""
    return isinstance(value, Placeholder) and "mask" in vars(value)


def is_joint_mask(value: object) -> bool:
    return is_described(value) and value.memory_part is not None


def check_fits_tokens(value: object) -> None:
    """For a layer's mask over its own tokens."""
    if is_described(value) and value.mask is None:
        raise SpcoreError(value.misfit)


def mask_behind(value: object) -> Mask | None:
    """The mask that `value` stands for, if it is a placeholder and still does."""
    if is_described(value) and not value.was_changed:
        return value.mask
    return None


def plain_placeholder(device: torch.device | str, shard: Shard | None = None) -> Tensor:
    """The placeholder inside a split layer: an ordinary tensor, which checkpoints and compiled code can take.

    It carries the `shard`, for a recomputation that has no other way to it.
    """
    tensor = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
    if shard is not None:
        vars(tensor)["spcore_shard"] = shard
    return tensor


def shard_behind(value: object) -> Shard | None:
    return getattr(value, "spcore_shard", None)


def has_placeholder_form(value: object) -> bool:
    """Re-entrant checkpointing hands a layer a detached copy, so only the form is sure to last."""
    return isinstance(value, Tensor) and value.shape == (1, 1, 1, 1) and value.dtype == torch.bool
