"""Applies patches so that they act only for one model, and only while it runs split."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from spcore.errors import UnsupportedModelError
from spcore.model.patching.overrides import Override
from spcore.thread_value import ThreadValue

_FunctionName = tuple[str, str]  # a Python module's name, and the function's in it
# `interceptor(path, patched, stock)` makes a patched target's call, with the patch or without it.
Interceptor = Callable[[str, Callable[[], Any], Callable[[], Any]], Any]


@dataclass(frozen=True)
class Target:
    """A patch, found in a model: an item of `Detection.patches`.

    Attributes:
        path: The dotted path of the function or method that it replaces.
        plugin: The plugin that gave it.
        template: The name of the `Template` that it came from, or "".
        device: The only type of device on which it acts, or None.
        is_backend: Whether it is only a faster way to compute the stock function.
        owner: The method's class, or the name of the function's module.
        name: The name of the function or method.
        replacement: What is called in its place.
        instances: The model's modules whose method it replaces. Empty for a function.
        stand_in: What the guard calls in its place, or None.
        shares_prefixes: As for its `Patch`.
    """

    path: str
    plugin: str
    template: str
    device: str | None
    is_backend: bool
    owner: type | str = field(repr=False)
    name: str = field(repr=False)
    replacement: Callable[..., Any] = field(repr=False)
    instances: tuple[nn.Module, ...] = field(repr=False)
    stand_in: Callable[..., Any] | None = field(default=None, repr=False)
    shares_prefixes: bool = field(default=False, repr=False)

    @property
    def places(self) -> tuple[nn.Module | type | str, ...]:
        """Where it is installed: on each of the `instances`, or else in the `owner`."""
        return self.instances or (self.owner,)


class Patches:
    """One model's patches.

    Methods are overridden on the model's own instances. A function is a global of its module, so for the length of a
    call it gives way to a switch that looks at which model this thread is running.
    """

    def __init__(self, targets: Sequence[Target]) -> None:
        self.targets = tuple(targets)
        self.functions: dict[_FunctionName, list[_Replacement]] = {}
        for target in targets:
            if isinstance(target.owner, str):
                replacements = self.functions.setdefault((target.owner, target.name), [])
                replacements.append(_Replacement.of(target))

    def add_function(self, name: _FunctionName, replacement: Callable[..., Any]) -> None:
        """A patch of the core's own, from the next `applied` on. A plugin's patch of that function has precedence."""
        if name not in self.functions:
            self.functions = {**self.functions, name: [_Replacement(".".join(name), replacement, None)]}

    def override_methods(self) -> Iterator[Override]:
        handlers = []
        for target in self.targets:
            replacement = _Replacement.of(target)
            for module in target.instances:
                handlers.append((module, _MethodReplacement(replacement, target, _stock_method(module, target))))
        # Only now, since `_stock_method` would take an earlier override for another library's change.
        for module, handler in handlers:
            yield Override(module, handler.target.name, handler)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the patches act on this thread."""
        functions = self.functions  # `add_function` may replace the table meanwhile
        with _switches_lock:
            for name in functions:
                _install_switch(name)
        try:
            with active_patches.set_to(self):
                yield
        finally:
            with _switches_lock:
                for name in functions:
                    _remove_switch(name)


active_patches: ThreadValue[Patches | None] = ThreadValue(None)
patch_interceptor: ThreadValue[Interceptor | None] = ThreadValue(None)
stand_ins_run: ThreadValue[bool] = ThreadValue(False)


@dataclass(frozen=True)
class _Replacement:
    path: str
    function: Callable[..., Any]
    device: str | None
    stand_in: Callable[..., Any] | None = None

    @classmethod
    def of(cls, target: Target) -> _Replacement:
        return cls(target.path, target.replacement, target.device, target.stand_in)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Replacement:
        return self

    def run(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.device is not None:
            tensor = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
            if tensor is None or tensor.device.type != self.device:
                return original(*args, **kwargs)
        interceptor = patch_interceptor.value
        if interceptor is None:
            return self.function(original, *args, **kwargs)
        function = self.stand_in if self.stand_in is not None and stand_ins_run.value else self.function
        patched = functools.partial(function, original, *args, **kwargs)
        return interceptor(self.path, patched, functools.partial(original, *args, **kwargs))


@dataclass(frozen=True)
class _MethodReplacement:
    """A method's override. `stock` is the function that the patch is written for; None if the instance has its own."""

    replacement: _Replacement
    target: Target
    stock: Callable[..., Any] | None

    def __call__(self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        target = self.target
        is_stock = getattr(type(module), target.name) is self.stock  # the class may change after `parallelize`
        if active_patches.value is None or (target.is_backend and not is_stock):
            return original(*args, **kwargs)

        called_original = False

        def unbound_original(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal called_original
            called_original = True
            return original(*args, **kwargs)

        result = self.replacement.run(unbound_original, module, *args, **kwargs)
        if not is_stock and not called_original:
            raise UnsupportedModelError(
                f"{type(module).__name__}.{target.name} is not the stock {target.path}, and the patch from "
                f"{target.plugin} would drop the difference. Undo the change, or write a plugin for this class."
            )
        return result


def _stock_method(module: nn.Module, target: Target) -> Callable[..., Any] | None:
    """The target, unless a subclass or another library has put a method of its own in its place."""
    stock = getattr(target.owner, target.name)
    actual = getattr(getattr(module, target.name), "__func__", None)
    return stock if actual is stock else None


@dataclass
class _InstalledSwitch:
    original: Callable[..., Any]
    users: int = 0  # the calls, on any thread, that need it


_switches: dict[_FunctionName, _InstalledSwitch] = {}
_switches_lock = threading.Lock()


def _install_switch(name: _FunctionName) -> None:
    if name not in _switches:
        home, attribute = name
        original = getattr(sys.modules[home], attribute)
        _switches[name] = _InstalledSwitch(original)
        setattr(sys.modules[home], attribute, _switch(name, original))
    _switches[name].users += 1


def _remove_switch(name: _FunctionName) -> None:
    _switches[name].users -= 1
    if _switches[name].users == 0:
        home, attribute = name
        setattr(sys.modules[home], attribute, _switches.pop(name).original)


def without_switch(function: Any) -> Any:
    """The function that this one stands in for during a call, if it is a switch; otherwise itself."""
    with _switches_lock:
        for name, installed in _switches.items():
            if function is _switch(name, installed.original):
                return installed.original
    return function


@functools.cache
def _switch(name: _FunctionName, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original, updated=())
    def switch(*args: Any, **kwargs: Any) -> Any:
        function = original
        patches = active_patches.value
        if patches is not None:
            for replacement in patches.functions.get(name, ()):
                function = functools.partial(replacement.run, function)
        return function(*args, **kwargs)

    return switch
