"""Whatever a public signature takes or returns can be named by whoever uses it."""

import dataclasses
import inspect
import subprocess
import sys
import typing
from functools import cached_property

import pytest

import spcore
import spcore.testing
from spcore.host import hookspecs

PUBLIC = {name: getattr(package, name) for package in (spcore, spcore.testing) for name in package.__all__}
HOOKS = {name: hook for name, hook in vars(hookspecs).items() if name.startswith("spcore_")}
# Only the core makes these, so what their constructors take is its own business.
MADE_BY_THE_CORE = {"Shard", "LayerCache", "SplitCache", "Forward", "Target"}
# A plugin only passes a `Group` on, and sends through a `Layout`. That one has a member for the core alone.
OPAQUE, INTERNAL = {"Group"}, {"Layout.everything"}


def is_ours(value):
    return getattr(value, "__module__", "").split(".")[0] == "spcore"


def hints(owner):
    """Annotations may name what their module imports only for type checkers."""
    import torch

    namespace = {"torch": torch, "nn": torch.nn, "Tensor": torch.Tensor, **PUBLIC}
    return typing.get_type_hints(inspect.unwrap(owner), localns={**namespace, **vars(sys.modules[owner.__module__])})


def annotations(name, value):
    """Pairs of a place and an annotation, for a public function, class or type alias."""
    if name in OPAQUE:
        return
    if not isinstance(value, type):
        is_function = inspect.isfunction(inspect.unwrap(value))
        yield from ((name, hint) for hint in (hints(value).values() if is_function else [value]))
        return
    if dataclasses.is_dataclass(value):
        yield from ((f"{name}.{field}", hint) for field, hint in hints(value).items() if not field.startswith("_"))
    for member in dir(value):
        is_constructor = member == "__init__" and name not in MADE_BY_THE_CORE and not dataclasses.is_dataclass(value)
        if (member.startswith("_") and not is_constructor) or f"{name}.{member}" in INTERNAL:
            continue
        function = inspect.getattr_static(value, member, None)
        if isinstance(function, property):
            function = function.fget
        elif isinstance(function, cached_property):
            function = function.func
        elif isinstance(function, classmethod | staticmethod):
            function = function.__func__
        if inspect.isfunction(function) and is_ours(inspect.unwrap(function)):
            yield from ((f"{name}.{member}", hint) for hint in hints(function).values())


def classes_in(hint):
    if isinstance(hint, type):
        yield hint
    for argument in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from classes_in(argument)


def unexported(named):
    found = set()
    for name, value in named.items():
        for place, hint in annotations(name, value):
            hidden = [cls for cls in classes_in(hint) if is_ours(cls) and cls not in PUBLIC.values()]
            found.update(f"{place}: {cls.__name__}" for cls in hidden)
    return sorted(found)


def test_public_signatures_use_only_exported_types():
    assert unexported(PUBLIC | HOOKS) == []


def test_the_walk_finds_a_type_inside_another():
    from spcore.attention.cache.store import Store

    def function(stores: dict[str, typing.Callable[[Store], int]] | None) -> spcore.Mask: ...

    assert unexported({"function": function}) == ["function: Store"]


@pytest.mark.parametrize("name", ["Runs", "Rows", "Pointwise", "SPModelInfo", "SplitCache"])
def test_aliases_and_results_that_the_walk_cannot_see_are_exported(name):
    assert name in spcore.__all__


def test_declaring_a_family_imports_no_torch():
    code = "import sys, spcore; spcore.Family, spcore.Patch, spcore.testing, spcore.__version__; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "spcore.kit.family" in imported and "torch" not in imported
