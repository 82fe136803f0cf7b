"""The four questions that spcore asks its plugins."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    import torch

    from spcore.attention.config import AttentionConfig
    from spcore.attention.kernels.contract import Kernel
    from spcore.kit.family import Projector, Tower
    from spcore.kit.patch import Patch
    from spcore.kit.wrap import Wrap

hookspec = pluggy.HookspecMarker("spcore")
hookimpl = pluggy.HookimplMarker("spcore")


@hookspec
def spcore_detect(model: torch.nn.Module) -> Iterable[Tower | Projector] | None:
    """Claim the towers and projectors of `model` that this plugin knows. Change nothing."""


@hookspec
def spcore_wrap(tower: Tower) -> Wrap | None:
    """Say how the layers of a tower get their arguments split, or return None for the default."""


@hookspec
def spcore_patch(tower: Tower) -> Iterable[Patch] | None:
    """List the functions and methods to replace while `tower` runs split."""


@hookspec
def spcore_kernel(config: AttentionConfig, device: torch.device) -> Kernel | None:
    """Offer a kernel that computes `config` on `device`, or return None to decline."""
