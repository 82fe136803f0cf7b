"""Three reversible changes to single objects. Classes, and so other models, are never touched.

| Change | Lasts | Use |
|---|---|---|
| `Override` | Until it is undone | Routes a method through a handler, inside the module's hooks |
| `shadowed` | For a block | Sets attributes |
| `ModuleProxy` | While `shadowed` puts it in a module's place | Routes a call, outside the module's hooks |
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import nn

from spcore.compat.dynamo import only_inlined

# handler(module, original, *args, **kwargs), where `original` is bound to the module
Handler = Callable[..., Any]
# For `shadowed`: the new value of each (object, attribute).
Changes = dict[tuple[object, str], Any]

_OVERRIDES = "_spcore_overrides"  # the attribute in which a module keeps its overrides, by slot
_MISSING = object()


class Override:
    """Routes one method of one module through `handler`.

    Attributes:
        handler: None once the override is undone.
        previous: The instance's own method, if another library had given it one.
        function: What is installed on the instance.
    """

    def __init__(self, module: object, name: str, handler: Handler) -> None:
        self.module = module
        self.name = name
        self.handler: Handler | None = handler
        self.previous = module.__dict__.get(name)

        overrides = module.__dict__.setdefault(_OVERRIDES, {})
        self.slot = next(f"{name}{number}" for number in itertools.count() if f"{name}{number}" not in overrides)
        overrides[self.slot] = self

        replaced = getattr(self.previous, "__func__", getattr(type(module), name))
        self.function = _routing_function(name, self.slot, replaced)
        module.__dict__[name] = MethodType(self.function, module)

    def undo(self) -> None:
        attributes = self.module.__dict__
        self.handler = None
        if getattr(attributes.get(self.name), "__func__", None) is not self.function:
            return  # someone has wrapped the method since; the override stays, and passes their calls through
        del attributes[self.name]
        # A shallow copy of the module shares the table, and still looks this override up there.
        attributes[_OVERRIDES] = {slot: other for slot, other in attributes[_OVERRIDES].items() if other is not self}
        if self.previous is not None:
            attributes[self.name] = self.previous
        if not attributes[_OVERRIDES]:
            del attributes[_OVERRIDES]


def _routing_function(name: str, slot: str, replaced: Callable[..., Any]) -> Callable[..., Any]:
    """It finds its override through the module, so that a deep copy of the module uses the copied override."""

    @only_inlined  # all overrides share this code, and would soon use up its limit of recompilations
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        override = getattr(self, _OVERRIDES, {}).get(slot)
        if override is None:  # it has been undone, but someone has kept this method, as `Module.compile` does
            return getattr(type(self), name)(self, *args, **kwargs)
        # Not a bound method, which torch.compile cannot trace.
        original = override.previous or functools.partial(getattr(type(self), name), self)
        if override.handler is None:
            return original(*args, **kwargs)
        return override.handler(self, original, *args, **kwargs)

    # Trainer and `generate` read the signature. accelerate would follow `__wrapped__`, and strip the override.
    function = functools.wraps(replaced)(method)
    vars(function)["__signature__"] = inspect.signature(replaced)
    del function.__wrapped__
    return function


def overrides_of(module: nn.Module) -> list[Override]:
    return list(vars(module).get(_OVERRIDES, {}).values())


def source_of(module: nn.Module) -> object:
    """The module itself, unless it is a shallow copy of one with overrides, as accelerate's `compile_regions` makes."""
    for override in overrides_of(module):
        if override.handler is not None:
            return override.module
    return module


def rebound(original: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
    """A handler's `original`. In a shallow copy, another library's method would still be bound to the source."""
    if isinstance(original, MethodType) and original.__self__ is source_of(module):
        return MethodType(original.__func__, module)
    return original


@contextmanager
def shadowed(changes: Mapping[tuple[object, str], Any]) -> Iterator[None]:
    """Set attributes of other libraries' objects for a while. One that hides a submodule leaves the tree as it is."""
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


class ModuleProxy:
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
