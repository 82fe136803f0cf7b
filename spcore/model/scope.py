"""What this thread is running right now.

A value lasts for one call of the model, of a tower or of a layer, never longer: a checkpointed layer is bound again
when it is recomputed (see `recompute`).
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from spcore.errors import SpcoreError

if TYPE_CHECKING:
    from spcore.kit.shard import Shard
    from spcore.model.entry.entry import Call
    from spcore.model.split.state import Parallel


class Scope(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None
        self.parallel: Parallel | None = None  # set only while the model runs split
        self.shard: Shard | None = None
        self.keeps_placeholders = False  # the running code is known to pass a mask's placeholder on, or to expect it
        self.probe: Any = None  # stands in for attention while the guard tries a layer out

    @contextmanager
    def bound(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        self.__dict__.update(values)
        try:
            yield
        finally:
            self.__dict__.update(before)


scope = Scope()


def current_shard() -> Shard:
    """For a patch or a hook: this rank's share of the layer that is running, or of the last one if between layers."""
    if scope.shard is None:
        raise SpcoreError(
            "No split layer is running. Call spcore.current_shard() from a patch or a hook of code that runs "
            "in or after a tower's first layer."
        )
    scope.shard.mixed = True
    return scope.shard
