"""Pixel values that stay where the caller has put them, until a rank knows which of them it needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from spcore.compat import dynamo
from spcore.compat.conventions import is_patch_table
from spcore.distributed import runs
from spcore.distributed.layout import Layout
from spcore.kit.lazy import Lazy
from spcore.model.split.state import Parallel
from spcore.model.wrappers import fsdp
from spcore.model.wrappers.placement import compute_device


class Pixels(Lazy):
    """`[patches, values]` on the model's device. Every rank has them all, so reading them needs no other rank.

    Attributes:
        given: The caller's tensor.
        casts: The dtypes that they have been cast to since.
    """

    given: Tensor
    casts: tuple[torch.dtype, ...]

    @classmethod
    def of(cls, given: Tensor, device: torch.device, casts: tuple[torch.dtype, ...] = ()) -> Pixels:
        on_device = torch.empty(0, device=device)
        pixels = cls.make(given.shape, (given.dtype, *casts)[-1], on_device, lambda grad: grad)
        pixels.given = given
        pixels.casts = casts
        return pixels

    def cast(self, dtype: torch.dtype) -> Pixels:
        return Pixels.of(self.given, self.device, (*self.casts, dtype))

    def reshaped(self, shape: tuple[int, ...]) -> Pixels:
        """With another shape for each patch's values."""
        return Pixels.of(self.given.reshape(shape), self.device, self.casts)

    def on(self, layout: Layout, token_shape: tuple[int, ...]) -> Tensor | None:
        return self.share(layout) if self.is_split and token_shape == self.shape[:1] else None

    def share(self, layout: Layout) -> Tensor:
        """This rank's patches."""
        rows = runs.rows(layout.runs_with_dummies[layout.rank], self.given.device)
        return self._uploaded(runs.take(self.given, rows))

    def _assemble(self) -> Tensor:
        return self._uploaded(self.given)

    def _uploaded(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.device)
        for dtype in self.casts:
            rows = rows.to(dtype)
        return rows


def defer_pixels(arguments: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """A call's arguments, with its pixel values deferred. Those that take a gradient go to the device at once."""
    deferred: dict[str, Tensor] = {}
    for name, value in arguments.items():
        if is_patch_table(name, value):
            deferred[name] = value.to(device) if value.requires_grad else Pixels.of(value, device)
    return {**arguments, **deferred}


@dataclass(frozen=True)
class DeferringCall:
    """The override of a model's call. It comes before FSDP2's hook, which would upload and cast all pixel values."""

    parallel: Parallel

    @dynamo.never_traced
    def __call__(self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **self._deferred(module, kwargs))

    @torch.compiler.disable
    def _deferred(self, module: nn.Module, arguments: dict[str, Any]) -> dict[str, Any]:
        if self.parallel.alone or not any(is_patch_table(name, value) for name, value in arguments.items()):
            return arguments
        states = fsdp.find_states(list(module.modules()))
        return defer_pixels(arguments, compute_device(module, arguments.values(), states))
