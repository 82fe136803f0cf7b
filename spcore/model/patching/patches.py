"""Applies patches so that they act only for one model, and only while it runs split."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from spcore.errors import UnsupportedModelError
from spcore.model.discovery.targets import Target
from spcore.model.patching.overrides import Override
from spcore.model.scope import scope

_lock = threading.Lock()
_installed: dict[tuple[str, str], list[Any]] = {}  # (module, function) -> [the original, calls that need the switch]


@dataclass(frozen=True)
class _Replacement:
    function: Callable[..., Any]
    device: str | None

    def __deepcopy__(self, memo: dict[int, Any]) -> _Replacement:
        return self

    def run(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.device is not None:
            tensor = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
            if tensor is None or tensor.device.type != self.device:
                return original(*args, **kwargs)
        return self.function(original, *args, **kwargs)


@dataclass(frozen=True)
class _MethodReplacement:
    """A method's override. `stock` is the function that the patch is written for; None if the instance has its own."""

    replacement: _Replacement
    target: Target
    stock: Callable[..., Any] | None

    def __call__(self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        target = self.target
        changed = getattr(type(module), target.name) is not self.stock  # the class may change after `parallelize`
        if scope.parallel is None or (changed and target.is_backend):  # only a faster way to compute the stock method
            return original(*args, **kwargs)

        def unbound(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal changed
            changed = False
            return original(*args, **kwargs)

        result = self.replacement.run(unbound, module, *args, **kwargs)
        if changed:
            raise UnsupportedModelError(
                f"{type(module).__name__}.{target.name} is not the stock {target.path}, and the patch from "
                f"{target.plugin} would drop the difference. Undo the change, or write a plugin for this class."
            )
        return result


class Patches:
    """Methods are overridden on the model's own instances. A function is a global of its module, so for the length
    of a call it gives way to a switch that looks at which model this thread is running."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self.targets = tuple(targets)
        self.functions: dict[tuple[str, str], list[_Replacement]] = {}
        for target in targets:
            if isinstance(target.owner, str):
                replacements = self.functions.setdefault((target.owner, target.name), [])
                replacements.append(_Replacement(target.replacement, target.device))

    def override_methods(self) -> Iterator[Override]:
        # Looked at before the first override, which would itself count as a change.
        found = [(target, module, _stock(module, target)) for target in self.targets for module in target.instances]
        for target, module, stock in found:
            replacement = _Replacement(target.replacement, target.device)
            yield Override(module, target.name, _MethodReplacement(replacement, target, stock))

    @contextmanager
    def applied(self) -> Iterator[None]:
        with _lock:
            for key in self.functions:
                if key not in _installed:
                    home = sys.modules[key[0]]
                    _installed[key] = [getattr(home, key[1]), 0]
                    setattr(home, key[1], _switch(key, _installed[key][0]))
                _installed[key][1] += 1
        try:
            yield
        finally:
            with _lock:
                for key in self.functions:
                    _installed[key][1] -= 1
                    if not _installed[key][1]:
                        setattr(sys.modules[key[0]], key[1], _installed.pop(key)[0])


def _stock(module: nn.Module, target: Target) -> Callable[..., Any] | None:
    """The target, unless a subclass or another library has put a method of its own in its place."""
    stock = getattr(target.owner, target.name)
    return stock if getattr(getattr(module, target.name), "__func__", None) is stock else None


@functools.cache
def _switch(key: tuple[str, str], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original, updated=())
    def switch(*args: Any, **kwargs: Any) -> Any:
        function = original
        for replacement in () if scope.parallel is None else scope.parallel.patches.functions.get(key, ()):
            function = functools.partial(replacement.run, function)
        return function(*args, **kwargs)

    return switch
