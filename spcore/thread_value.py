"""A variable that says what this thread is running, for code that transformers calls with no argument of spcore's."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

Value = TypeVar("Value")


class ThreadValue(threading.local, Generic[Value]):
    """Each one lasts for a call of a model, a tower or a layer, never longer.

    It is not a `ContextVar`, since compiled layers read it and `torch.compile` cannot trace those.
    """

    def __init__(self, default: Value) -> None:
        self.value = default

    @contextmanager
    def set_to(self, value: Value) -> Iterator[None]:
        """The earlier value comes back afterwards, also if the block has assigned another."""
        before = self.value
        self.value = value
        try:
            yield
        finally:
            self.value = before
