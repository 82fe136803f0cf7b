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

from spcore.model.patching.overrides import Changes, shadowed

# A module's weights, children and hooks: these change in place.
_TABLES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, dict))


def checkpoint_chunks(
    function: Callable[..., Tensor], chunks: Iterable[Sequence[Any]], modules: Iterable[nn.Module]
) -> list[Tensor]:
    """`function(*chunk)` for each chunk. The backward pass computes it again, with `modules` as they are now."""
    if not torch.is_grad_enabled():
        return [function(*chunk) for chunk in chunks]
    if torch.compiler.is_compiling():  # a compiled graph holds its own recomputation
        return [checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks]

    as_called = _snapshot(modules)
    is_recomputing = False

    def run(*values: Any) -> Tensor:
        if not is_recomputing:  # a hook may store on its module what it sees in this pass
            return function(*values)
        with shadowed(as_called):
            return function(*values)

    results = [checkpoint(run, *chunk, use_reentrant=False) for chunk in chunks]
    is_recomputing = True  # any later call of `run` comes from a backward pass
    return results


def _snapshot(modules: Iterable[nn.Module]) -> Changes:
    snapshot: Changes = {}
    for module in modules:
        for name, value in vars(module).items():
            snapshot[module, name] = OrderedDict(value.items()) if name in _TABLES else value
    return snapshot
