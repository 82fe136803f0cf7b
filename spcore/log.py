"""structlog events that go through standard logging and configure nothing."""

import logging
from typing import Any

import structlog

_logfmt = structlog.processors.LogfmtRenderer(key_order=["event"])


def _render(logger: Any, method: str, fields: Any) -> Any:
    # Fields travel under one key, since a field called `name` or `module` would clash with the record's own.
    extra = {"fields": dict(fields)}
    return (_logfmt(logger, method, fields),), {"extra": extra, "stacklevel": 4}


def get_logger(name: str) -> structlog.stdlib.BoundLogger:
    return structlog.wrap_logger(
        logging.getLogger(name),
        processors=[structlog.stdlib.filter_by_level, _render],
        wrapper_class=structlog.stdlib.BoundLogger,
        context_class=dict,
    )
