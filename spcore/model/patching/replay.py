"""Checkpoints that the user did not set, and so cannot be expected to mind.

Stock code may remove a hook, switch an adapter or leave `functional_call` before the backward pass. The
recomputation must still see the module as it was called.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from spcore.model.patching.overrides import shadowed

# A module's weights, children and hooks: these change in place.
_TABLES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, dict))


def checkpoint_tiles(
    function: Callable[..., Tensor], tiles: Iterable[Sequence[Any]], modules: Iterable[nn.Module]
) -> list[Tensor]:
    """`function(*tile)` for each tile. The backward pass computes it again, with `modules` as they are now."""
    if not torch.is_grad_enabled():
        return [function(*tile) for tile in tiles]
    if torch.compiler.is_compiling():  # a compiled graph holds its own recomputation
        return [checkpoint(function, *tile, use_reentrant=False) for tile in tiles]
    as_called: dict[tuple[object, str], Any] = {
        (module, name): OrderedDict(value.items()) if name in _TABLES else value
        for module in modules
        for name, value in vars(module).items()
    }
    changes: dict[tuple[object, str], Any] = {}  # none in this pass, in which a hook may store what it sees

    def run(*values: Any) -> Tensor:
        with shadowed(changes):
            return function(*values)

    results = [checkpoint(run, *tile, use_reentrant=False) for tile in tiles]
    changes = as_called
    return results
