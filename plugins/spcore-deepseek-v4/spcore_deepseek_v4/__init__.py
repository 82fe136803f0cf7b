"""DeepSeek-V4 (compressed sparse attention)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import spcore

if TYPE_CHECKING:
    from torch import nn

_FAMILY = spcore.Family({})


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[spcore.Tower | spcore.Projector]:
    return _FAMILY.detect(model)
