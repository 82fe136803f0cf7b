"""Declares a library's private names. Each is looked up on use, so a missing one stops only what needs it."""

from __future__ import annotations

import importlib
import importlib.metadata
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from spcore.errors import SpcoreError


@dataclass(frozen=True)
class Library:
    """versions: those that are known to work, as pip reads them.

    members and module_names list what has been declared, as (class or module, name).
    """

    name: str
    versions: str
    members: list[tuple[str, str]] = field(default_factory=list)
    module_names: list[tuple[str, str]] = field(default_factory=list)

    def member(self, owner: str, name: str, feature: str) -> Callable[[Any], Any]:
        """A function that reads the attribute `name` from an instance of the class `owner`."""
        self.members.append((owner, name))
        read = attrgetter(name)

        def checked(instance: Any) -> Any:
            try:
                return read(instance)
            except AttributeError as error:
                raise self.missing(f"{owner}.{name}", feature) from error

        return checked

    def key(self, owner: str, name: str) -> str:
        """`name`, for an attribute that only some objects have, or that is written. Nothing checks it on use."""
        self.members.append((owner, name))
        return name

    def module_name(self, module: str, name: str, feature: str) -> Callable[[], Any]:
        """A function that returns `name`, which may be dotted, from the module."""
        self.module_names.append((module, name))
        read = attrgetter(name)

        def checked() -> Any:
            try:
                return read(sys.modules.get(module) or importlib.import_module(module))
            except (AttributeError, ImportError) as error:
                raise self.missing(f"{module}.{name}", feature) from error

        return checked

    def missing(self, name: str, feature: str) -> SpcoreError:
        installed = getattr(sys.modules.get(self.name), "__version__", None) or importlib.metadata.version(self.name)
        return SpcoreError(
            f"spcore needs `{name}` for {feature}, and {self.name} {installed} does not have it. "
            f"Install '{self.name}{self.versions}', or a newer spcore."
        )
