"""Hides spcore's own operations from a selective checkpoint.

Such a checkpoint is a dispatch mode. It matches the recomputation's operations with the first pass's by counting them,
and hands back the results that it has kept. Neither works for a collective here, which builds its indices only once,
and writes to its results in place. So the checkpoint sees none of that, and every transfer is made again on every rank.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

from torch import Tensor

from spcore.compat import torch as torch_compat

if TYPE_CHECKING:
    from spcore.compat.torch import TorchDispatchMode


def hidden_from_checkpoint(*, but_attention: bool = False) -> AbstractContextManager[None]:
    """A context whose operations a selective checkpoint does not see. It does nothing outside such a checkpoint.

    With `but_attention`, the checkpoint's policy still decides whether to keep the results of fused attention ops.
    """
    for mode in reversed(torch_compat.dispatch_modes()):  # the innermost first
        if torch_compat.is_selective_checkpoint(mode) or type(mode) is _attention_only_class():
            return _hidden(mode, but_attention)
    return nullcontext()


@contextmanager
def _hidden(checkpoint: TorchDispatchMode, but_attention: bool) -> Iterator[None]:
    with torch_compat.disable_current_modes():
        if but_attention:
            attention_only = _attention_only_class()
            with attention_only(checkpoint):
                yield
        else:
            yield


@cache
def _attention_only_class() -> Callable[[TorchDispatchMode], TorchDispatchMode]:
    """The class is made on first use, because its base is a private name of torch, looked up only when needed."""

    class AttentionOnly(torch_compat.TorchDispatchMode):
        """Passes attention ops on to the checkpoint, and runs all others itself."""

        def __init__(self, checkpoint: TorchDispatchMode) -> None:
            super().__init__()
            self.checkpoint = checkpoint

        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = function.name()
            if "attention" not in name and "attn" not in name:
                return function(*args, **(kwargs or {}))
            results = self.checkpoint.__torch_dispatch__(function, types, args, kwargs)
            # The engine merges in place, which must not change what the checkpoint has kept.
            return torch_compat.tree_map_only(Tensor, Tensor.clone, results)

    return AttentionOnly
