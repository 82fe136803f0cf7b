"""Works out which `Mask` a layer attends under, from the arguments that its tower gives it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from spcore.attention.mask import Mask
from spcore.compat.conventions import is_memory_flag, is_unused_mask
from spcore.errors import SpcoreError, UnsupportedModelError
from spcore.kit.family import Tower
from spcore.kit.forward import Forward
from spcore.model.hf.placeholder import check_fits_tokens, mask_behind
from spcore.model.split.tower import SplitTower


def mask_names(tower: Tower, arguments: Mapping[str, Any]) -> list[str]:
    """The names of a layer's arguments that mask its own tokens: with a placeholder, or a 4-D mask."""
    names = [
        name
        for name, value in arguments.items()
        if mask_behind(value) is not None or ("mask" in name and len(getattr(value, "shape", ())) == 4)
    ]
    if not tower.memory:
        return names
    return [name for name in names if name != tower.memory_mask and not is_memory_flag(name)]


def _mask_in_dict(arguments: Mapping[str, Any]) -> object:
    """A layer may get its mask in a dict, beside a padding mask. None unless the dict has exactly one."""
    given = arguments.get("attention_mask")
    if not isinstance(given, Mapping):
        return None
    masks = [value for value in given.values() if len(getattr(value, "shape", ())) == 4]
    return masks[0] if len(masks) == 1 else None


class LayerMasks:
    """The masks of one pass. Layers with the same mask get the same object, and so share their attention's plan."""

    def __init__(self, tower: SplitTower, forward: Forward) -> None:
        self._tower = tower
        self._forward = forward
        self._derived: dict[int, tuple[object, Mask]] = {}  # by the id of their source, which is kept alive

    def of_layer(self, arguments: Mapping[str, Any], names: list[str]) -> Mask | None:
        """The plugin's mask, or else transformers', or else the caller's own. `names` are the `mask_names`."""
        from_plugin = self._tower.wrap.mask(self._forward, arguments)
        for name in names:
            check_fits_tokens(arguments[name])
        if from_plugin is not None:
            return self.within_documents(from_plugin)
        value = self._only_mask(arguments, names) if names else _mask_in_dict(arguments)
        if value is None:
            return None
        from_transformers = mask_behind(value)
        if from_transformers is not None:
            return self.within_documents(from_transformers)
        if self._forward.masks:
            raise UnsupportedModelError(
                f"{self._tower.label} changes its attention mask after transformers has built it. "
                "A plugin has to describe that change."
            )
        return self._once(value, lambda: self._from_caller(value))

    def to_balance(self, first_mask: Mask | None) -> list[Mask]:
        """The distinct masks that the pass is known to use, once its first layer's is. There is at least one."""
        masks = [self.within_documents(mask) for mask in self._forward.masks]
        if first_mask is not None:
            masks.append(first_mask)
        if not masks:
            return [self._forward.default_mask(causal=self._tower.spec.kind == "text")]
        return list({mask.key: mask for mask in masks}.values())

    def within_documents(self, mask: Mask) -> Mask:
        batch_size, _ = self._forward.shape
        is_packed = len(self._forward.documents) != batch_size
        if not is_packed:
            return mask
        return self._once(mask, lambda: mask & self._forward.default_mask(causal=False))

    def _only_mask(self, arguments: Mapping[str, Any], names: list[str]) -> object:
        in_use = [name for name in names if not is_unused_mask(name, arguments)]
        first, *others = (arguments[name] for name in in_use or names)
        if any(other is not first for other in others):
            raise UnsupportedModelError(
                f"The layers of {self._tower.label} take several masks. A plugin has to join them."
            )
        return first

    def _from_caller(self, value: object) -> Mask:
        """The caller's own 4-D mask says all there is to say about packing."""
        if self._forward.past:
            raise SpcoreError("A 4-D mask cannot be used to continue from a split cache. Pass a 2-D mask.")
        if not isinstance(value, Tensor):
            raise SpcoreError(f"A {type(value).__name__} cannot be split. Pass a 2-D or 4-D tensor as the mask.")
        return Mask.dense(value, *self._forward.shape)

    def _once(self, source: object, derive: Callable[[], Mask]) -> Mask:
        if id(source) not in self._derived:
            self._derived[id(source)] = (source, derive())
        _, mask = self._derived[id(source)]
        return mask
