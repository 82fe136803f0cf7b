"""transformers' own code behind a module, which may be of a subclass, as under FSDP2."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any, NoReturn

from torch import nn

from spcore import UnsupportedModelError


def stock_class(module: nn.Module) -> Any:
    """The first of the module's classes that a modeling file defines; its own class if there is none."""
    cls = type(module)
    return next((base for base in cls.__mro__ if base.__module__.startswith("transformers.models.")), cls)


def modeling_of(module: nn.Module) -> ModuleType:
    """The file that defines the module's stock class."""
    return sys.modules[stock_class(module).__module__]


def refuse_new_code(what: str) -> NoReturn:
    """For stock code that does something which it does in no version that this plugin knows."""
    raise UnsupportedModelError(
        f"{what}, which spcore's sparse attention does not follow. "
        "Upgrade spcore-glm-dsa, or install a version of transformers that it supports."
    )
