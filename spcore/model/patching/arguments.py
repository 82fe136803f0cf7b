"""A call's arguments as one dict by name, however the caller has passed them, and back."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def cached(function: Function) -> Function:
    """`lru_cache` that keeps the signature: its own takes no class as an argument, in a type checker's eyes."""
    return cast(Function, functools.lru_cache(maxsize=1024)(function))


@cached
def parameter_names(cls: type, method: str = "forward") -> tuple[str, ...]:
    """The method's named parameters after `self`, the positional ones first."""
    parameters = list(inspect.signature(getattr(cls, method)).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))


def by_name(names: tuple[str, ...], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All the arguments of a call in one dict, the positional ones first. `names` are the function's parameters."""
    named = {}
    for index, value in enumerate(args):
        name = names[index] if index < len(names) else f"args[{index}]"
        named[name] = value
    for name in kwargs:
        if name in named:
            raise TypeError(f"got multiple values for argument {name!r}")
    return {**named, **kwargs}


def by_position(arguments: Mapping[str, Any], positional: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inverse of `by_name`: `args` has the first `positional` arguments, and `kwargs` the rest."""
    items = list(arguments.items())
    args = tuple(value for _, value in items[:positional])
    return args, dict(items[positional:])


def hidden_states_name(layer_arguments: Mapping[str, Any]) -> str:
    """Which of a layer's arguments holds its hidden states."""
    return "hidden_states" if "hidden_states" in layer_arguments else next(iter(layer_arguments))
