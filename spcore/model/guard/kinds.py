"""When two modules are alike enough for one proof to do for both."""

from __future__ import annotations

import re
from collections.abc import Hashable
from functools import lru_cache, partial
from typing import Any

from torch import nn

from spcore.compat import distributed_config
from spcore.compat import transformers as compat
from spcore.compat.torch import CHECKPOINT_FUNCTION, COMPILED_CALL, own_parameters
from spcore.model.patching.modules import submodules
from spcore.model.patching.overrides import overrides_of

# Attributes that do not decide what a module computes.
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_BOOKKEEPING = _OF_EVERY_MODULE | {"gradient_checkpointing", compat.INITIALIZED_FLAG, COMPILED_CALL}
_LIBRARIES = ("torch.", "transformers.")  # their layers have numbers only to find their place in a cache
_NUMBERS = (int, float)
_PLAIN_LINEAR = ("training", "in_features", "out_features")
_LAYER_NUMBER = re.compile(r"(.*layer_|block_)?(idx|id|index|number)")


def kind_of(module: nn.Module) -> Hashable:
    """The classes, code and settings of the module and all inside it. Weights do not count."""
    return tuple(map(_describe, submodules(module)))


def _describe(module: nn.Module) -> Hashable:
    cls: Any = type(module)
    attributes = vars(module)
    names = _setting_names(tuple(attributes))
    if cls is nn.Linear and names == _PLAIN_LINEAR:  # half of a layer's modules, which every call describes
        return cls.forward
    # `dict.items`, since ZeRO-3's own dict would gather the weights.
    settings: list[Hashable] = [name for name, weight in dict.items(own_parameters(module)) if weight is not None]
    for name in names:
        value = attributes[name]
        if isinstance(value, _NUMBERS):
            settings.append((name, _number(cls, name, value)))
        elif isinstance(value, tuple):
            settings.append((name, tuple(_number(cls, "", item) for item in value if isinstance(item, int))))
        elif isinstance(value, str):
            settings.append((name, value))
        elif callable(value) and not name.endswith((compat.CHECKPOINT_FUNCTION, CHECKPOINT_FUNCTION)):
            settings.append((name, _code(module, value)))
    return cls, cls.forward, *settings


@lru_cache(maxsize=1024)
def _setting_names(attributes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in attributes if name not in _BOOKKEEPING)


@lru_cache(maxsize=8192)
def _number(cls: type, name: str, value: float) -> Hashable:
    """Only whether it is zero, and whether it is over one: counters and rates must not make a new kind each."""
    if _LAYER_NUMBER.fullmatch(name):
        return None if cls.__module__.startswith(_LIBRARIES) else value
    return bool(value), value > 1


def _code(module: nn.Module, function: Any) -> Hashable:
    """What a callable attribute runs, less spcore's own overrides and the module that it is bound to."""
    if function is module:
        return None
    if isinstance(function, int | float | str):  # an argument of a `partial`
        return function
    if isinstance(function, partial):
        parts = (function.func, *function.args, *function.keywords, *function.keywords.values())
        return tuple(_code(module, part) for part in parts)
    if distributed_config.is_planned(function):  # each module has a closure of its own
        return function.__code__, _code(module, distributed_config.inner_forward(function))
    if getattr(function, "__self__", None) is module:
        function = function.__func__
    for override in overrides_of(module):
        if function is override.function:
            return None if override.previous is None else _code(module, override.previous)
    return _Identity(function)


class _Identity:
    """Holds the object, so that its id is not used again."""

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.target is self.target

    def __deepcopy__(self, memo: dict[int, Any]) -> _Identity:
        return self
