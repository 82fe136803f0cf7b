"""Lets a rank whose kernel has failed finish its transfers before it raises.

Ranks reach their first kernel call at different steps of an exchange. One that stopped at once would leave the others
waiting, and transfers unmatched that the next call would take for its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class Failure:
    """The first error of the computation in one pass of attention. After it, the pass only communicates."""

    def __init__(self) -> None:
        self._error: Exception | None = None

    @property
    def happened(self) -> bool:
        return self._error is not None

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """An error ends the block, but is kept for `raise_now`."""
        try:
            yield
        except Exception as error:
            if self._error is None:
                self._error = error

    def raise_now(self) -> None:
        """Raise the error, if there was one."""
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # its traceback holds this pass's tensors
