"""What runs whole on every rank. Each such part gets one warning, and a line in `explain`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from spcore.distributed.group import Group
from spcore.log import get_logger

log = get_logger("spcore.model")


@dataclass(frozen=True)
class WholePart:
    """Something that has run whole on every rank: an item of `Explanation.whole`.

    Attributes:
        what: The module, or the part of the call.
        why: The cause, and the remedy if there is one.
    """

    what: str
    why: str


class WholeParts:
    """One model's, since `parallelize`."""

    def __init__(self, group: Group) -> None:
        self.parts: list[WholePart] = []
        self._is_reporting = group.size > 1
        launched = os.environ.get("WORLD_SIZE", "1")
        if group.process_group is None and group.size == 1 and launched != "1":
            why = (
                f"{launched} ranks were launched, but there was no process group when parallelize was called. "
                "Call spcore.init() first."
            )
            self._add(WholePart("the model", why))

    @torch.compiler.disable
    def note(self, what: str, why: str) -> None:
        if self._is_reporting:
            self._add(WholePart(what, why))

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Around an experiment, which is no part of what the model has run."""
        before, self._is_reporting = self._is_reporting, False
        try:
            yield
        finally:
            self._is_reporting = before

    def _add(self, part: WholePart) -> None:
        if part not in self.parts:
            self.parts.append(part)
            log.warning("runs_whole", what=part.what, why=part.why)
