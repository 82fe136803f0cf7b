"""The stock indexer and compressor return a choice of entries for no queries, since the real one stays with spcore.

A hook would take that for the real one, and its changes would be lost. So hooks get something that cannot be used.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from spcore import SpcoreError

_REFUSAL = (
    "A hook uses the choice of entries of DeepSeek-V4's indexer or compressor, which a split model does not hand out. "
    "Remove the hook, or make that call inside spcore.unsplit(model)."
)


class WithheldChoice:
    def __init__(self, empty: Tensor) -> None:
        self.empty = empty

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        raise SpcoreError(_REFUSAL)


@contextmanager
def choice_withheld(module: nn.Module) -> Iterator[None]:
    """From the forward hooks of a module that returns a choice, or `(entries, choice)`."""
    with module.register_forward_hook(_withhold, prepend=True), module.register_forward_hook(_release):
        yield


def _withhold(module: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        entries, choice = output
        return entries, WithheldChoice(choice)
    return WithheldChoice(output)


def _release(module: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        entries, choice = output
        return entries, _release(module, args, choice)
    if not isinstance(output, WithheldChoice):
        raise SpcoreError(_REFUSAL)
    return output.empty
