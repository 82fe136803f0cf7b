"""How a run is to be split: as a constructor's arguments say, or as the launcher's flags do."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from spcore import SpcoreError
from spcore_train.groups import Groups


class Request(NamedTuple):
    """How to split.

    Attributes:
        groups: Each model is split over this rank's group.
        options: The user's further arguments for `spcore.parallelize`.
        report: Gets a sentence on each model that has been split.
    """

    groups: Groups
    options: dict[str, Any]
    report: Callable[[str], None] = logging.getLogger("spcore_train").info


launched: Request | None = None  # set under the launcher, where the script knows nothing of spcore


def resolve(size: int, options: Mapping[str, Any] | None, tensor_size: int = 1) -> Request:
    """What a trainer or an accelerator with these arguments is to do. A size of 1 is the default, and yields."""
    if launched is None:
        return Request(Groups(size, tensor_size), dict(options or {}))
    if size not in (1, launched.groups.size):
        raise SpcoreError(
            f"The script asks for sequence_parallel_size={size!r}, and the launcher for {launched.groups.size}. "
            "Give the same size, or run the script without `-m spcore_train`."
        )
    return launched._replace(options={**launched.options, **(options or {})})
