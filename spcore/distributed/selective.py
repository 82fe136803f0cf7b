"""Keeps spcore's own operations from a selective checkpoint.

Such a checkpoint matches the recomputation's operations with the first pass's by counting them, and hands back the
results that it has kept. An exchange builds its indices only once, and writes to its results in place. So the
checkpoint sees none of that, and every transfer is made again on every rank. It still decides on fused attention ops.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from torch import Tensor

from spcore.compat import torch as torch_compat


def hidden_from_checkpoint(*, but_attention: bool = False) -> AbstractContextManager[None]:
    modes = torch_compat.dispatch_modes()
    if not modes:
        return nullcontext()
    checkpoints = [mode for mode in modes if torch_compat.is_selective_checkpoint(mode) or type(mode) is _filter()]
    return _hidden(checkpoints[-1], but_attention) if checkpoints else nullcontext()


@contextmanager
def _hidden(checkpoint: Any, but_attention: bool) -> Iterator[None]:
    with torch_compat.disable_current_modes(), _filter()(checkpoint) if but_attention else nullcontext():
        yield


@cache
def _filter() -> Any:
    class AttentionOnly(torch_compat.TorchDispatchMode):
        def __init__(self, checkpoint: Any) -> None:
            super().__init__()
            self.checkpoint = checkpoint

        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not any(word in function.name() for word in ("attention", "attn")):
                return function(*args, **(kwargs or {}))
            results = self.checkpoint.__torch_dispatch__(function, types, args, kwargs)
            return torch_compat.tree_map_only(Tensor, Tensor.clone, results)  # the engine merges in place

    return AttentionOnly
