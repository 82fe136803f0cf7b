"""Reversible changes to single module instances. Classes, and so other models, are never touched."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any, TypeVar, cast

from torch import nn

from spcore.compat.torch import own_modules, wrapped_module

_RECORDS = "_spcore_overrides"
_MISSING = object()
# handler(module, original, *args, **kwargs), where `original` is bound to the module
Handler = Callable[..., Any]
Function = TypeVar("Function", bound=Callable[..., Any])


class Override:
    """Routes one method of one module through `handler`.

    The installed function finds its record through the module, so a deep copy of the module uses the copied record.
    """

    def __init__(self, module: nn.Module, name: str, handler: Handler) -> None:
        self.module, self.name = module, name
        self.handler: Handler | None = handler
        self.previous = module.__dict__.get(name)
        records = module.__dict__.setdefault(_RECORDS, {})
        self.slot = slot = next(f"{name}{n}" for n in range(len(records) + 1) if f"{name}{n}" not in records)
        records[slot] = self

        def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            record = self._spcore_overrides[slot]  # type: ignore[index]
            # Not a bound method, which torch.compile cannot trace.
            original = record.previous or functools.partial(getattr(type(self), name), self)  # type: ignore[union-attr]
            if record.handler is None:  # type: ignore[union-attr]
                return original(*args, **kwargs)
            return record.handler(self, original, *args, **kwargs)  # type: ignore[union-attr]

        # Trainer and `generate` read the signature. accelerate would follow `__wrapped__`, and strip the override.
        replaced = getattr(self.previous, "__func__", getattr(type(module), name))
        self.function = functools.wraps(replaced)(method)
        vars(self.function)["__signature__"] = inspect.signature(replaced)
        del self.function.__wrapped__
        module.__dict__[name] = MethodType(self.function, module)

    def undo(self) -> None:
        attributes = self.module.__dict__
        self.handler = None
        if getattr(attributes.get(self.name), "__func__", None) is not self.function:
            return  # someone has wrapped the method since; the record stays, and passes their calls through
        del attributes[self.name], attributes[_RECORDS][self.slot]
        if self.previous is not None:
            attributes[self.name] = self.previous
        if not attributes[_RECORDS]:
            del attributes[_RECORDS]


def handlers(module: nn.Module) -> list[Handler]:
    return [record.handler for record in module.__dict__.get(_RECORDS, {}).values() if record.handler is not None]


@contextmanager
def shadowed(changes: Mapping[tuple[object, str], Any]) -> Iterator[None]:
    """Set instance attributes for a while. One that hides a submodule leaves the module tree as it is."""
    before = [(owner.__dict__, name, owner.__dict__.get(name, _MISSING)) for owner, name in changes]
    for (owner, name), value in changes.items():
        owner.__dict__[name] = value
    try:
        yield
    finally:
        for attributes, name, value in before:
            if value is _MISSING:
                attributes.pop(name, None)
            else:
                attributes[name] = value


class StandIn:
    """Looks like `module`, but a call goes to `run(module, *args, **kwargs)`.

    That puts spcore outside the module's hooks, checkpoint, weight sharding and compiled code, which therefore see
    nothing but ordinary, shorter tensors.
    """

    def __init__(self, module: nn.Module, run: Callable[..., Any]) -> None:
        self.__dict__.update(_module=module, _run=run)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._module, *args, **kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._module)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s and `checkpoint_wrapper`'s wrappers."""
    while inner := wrapped_module(module):
        module = inner
    return module


def submodules(module: nn.Module) -> list[nn.Module]:
    """`module.modules()`, level by level. That builds every name on the way, which is slow for each call of a layer."""
    found, seen = [module], {module, None}
    for parent in found:
        for child in own_modules(parent).values():
            if child not in seen:
                seen.add(child)
                found.append(child)
    return found


def locate(module: nn.Module, path: str) -> tuple[nn.Module, str]:
    """The parent of the submodule at a dotted path, and its name there."""
    *parents, name = path.split(".")
    for step in parents:
        module = getattr(unwrapped(module), step)
    return unwrapped(module), name


def cached(function: Function) -> Function:
    """`lru_cache` that keeps the signature: its own takes no class as an argument, in a type checker's eyes."""
    return cast(Function, functools.lru_cache(maxsize=1024)(function))


@cached
def parameter_names(cls: type, method: str = "forward") -> tuple[str, ...]:
    """The method's named parameters after `self`, the positional ones first."""
    parameters = list(inspect.signature(getattr(cls, method)).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))


def by_name(names: tuple[str, ...], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All the arguments of a call in one dict, the positional ones first."""
    named = {names[index] if index < len(names) else f"args[{index}]": value for index, value in enumerate(args)}
    for name in kwargs:
        if name in named:
            raise TypeError(f"got multiple values for argument {name!r}")
    return {**named, **kwargs}


def by_position(arguments: Mapping[str, Any], positional: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inverse of `by_name`."""
    items = list(arguments.items())
    return tuple(value for _, value in items[:positional]), dict(items[positional:])
