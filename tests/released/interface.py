"""Describes the public interface of the spcore that Python imports, and compares it with a release's snapshot.

A snapshot has one `name: description` a line. To write one, run this file with that release first on the path:

    make snapshot RELEASE=<commit> VERSION=<version>
"""

import ast
import enum
import importlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import typer.main

Entries = Iterator[tuple[str, str]]

# A member that the docs do not name is internal, even without an underscore. `__init__` stands for the constructor
# of a class that only the core makes. Extend this before writing a snapshot, if the snapshot shows such a member.
INTERNAL = {
    "Forward": {"__init__"},
    "LayerCache": {"__init__"},
    "Layout": {"__init__", "everything", "merged"},
    "Mask": {"key", "nearest_config", "table", "tiles", "work"},
    "Shard": {"__init__", "cut", "given_mask", "implied_causal", "in_layer", "index", "mixed"},
    "Family": {"claims"},
    "PatchTable": {"models"},
}
# The other members of these classes override those of transformers' classes, and change with them.
ONLY = {"SequenceParallelMixin": {"__init__", "sequence_parallel_size"}}
OPERATORS = {"__and__", "__len__"}


def describe(plugins: Path) -> dict[str, str]:
    """Every public name with its description. `plugins` is the folder of the bundled plugins."""
    entries = [*_describe_module("spcore"), *_describe_module("spcore.testing"), *_describe_hooks()]
    for package in sorted(plugins.glob("*/spcore_*/__init__.py")):
        entries += _describe_plugin(package.parent.name)
    entries += _describe_command("spcore", typer.main.get_command(importlib.import_module("spcore.cli").app))
    return dict(entries)


def _describe_module(name: str) -> Entries:
    module = importlib.import_module(name)
    for member in sorted(getattr(module, "__all__", ())):
        value = getattr(module, member)
        if inspect.isclass(value):
            yield from _describe_class(f"{name}.{member}", value)
        elif inspect.isfunction(value):
            yield f"{name}.{member}", _signature(value)
        else:
            yield f"{name}.{member}", "attribute"


def _describe_plugin(name: str) -> Entries:
    module = importlib.import_module(name)
    yield from _describe_module(name)
    if hasattr(module, "probe"):
        yield f"{name}.probe", _signature(module.probe)
    for model_type in sorted(getattr(module, "examples", ())):
        yield f"{name}.examples[{model_type!r}]", "example"


def _describe_hooks() -> Entries:
    # The module is internal, and so free to move. The registry has always imported it under this name.
    registry = sys.modules[importlib.import_module("spcore").register_plugin.__module__]
    for name, hook in vars(registry.hookspecs).items():
        if name.startswith("spcore_"):
            yield f"hook {name}", _signature(hook)


def _describe_class(name: str, cls: type) -> Entries:
    if issubclass(cls, BaseException):
        for base in cls.__mro__[1:-2]:  # less BaseException and object
            yield f"{name} < {base.__name__}", "base"
        return
    members = _members(cls) - INTERNAL.get(cls.__name__, set())
    members &= ONLY.get(cls.__name__, members)
    yield name, "class"
    if issubclass(cls, tuple):
        yield f"{name} < tuple", "base"
        yield f"{name}._fields", ", ".join(cls._fields)  # callers unpack it, so even one more field is a break
    for member in sorted(members):
        value = getattr(cls, member, None)
        if member == "__init__":
            yield f"{name}.__init__", _signature(cls)
        elif inspect.isfunction(value) or inspect.ismethod(value):
            yield f"{name}.{member}", _signature(value)
        else:
            yield f"{name}.{member}", "attribute"  # a field, a property or an instance's attribute: all read alike


def _members(cls: type) -> set[str]:
    names: set[str] = set()
    for owner in cls.__mro__:
        if owner.__module__.startswith("spcore"):
            names.update(vars(owner), inspect.get_annotations(owner), _assigned_to_self(owner))
    public = {name for name in names if not name.startswith("_") or name in OPERATORS}
    is_protocol = getattr(cls, "_is_protocol", False)
    return public if is_protocol else public | {"__init__"}


def _assigned_to_self(cls: type) -> Iterator[str]:
    for node in ast.walk(ast.parse(inspect.getsource(cls))):
        is_assignment = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_assignment and ast.unparse(node.value) == "self":
            yield node.attr


def _describe_command(name: str, command: Any) -> Entries:
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    # Written as a signature, so that the rules for functions hold: arguments by position, required options by name.
    parts = [item.name if item.required else f"{item.name}={_literal(item.default)}" for item in arguments]
    if arguments:
        parts.append("/")
    if required := [option.name for option in options if option.required]:
        parts += ["*", *required]
    yield f"$ {name}", f"({', '.join(parts)})"
    for option in options:
        kind = "flag" if option.is_flag else "repeated option" if option.multiple else "option"
        for flag in [*option.opts, *option.secondary_opts]:
            yield f"$ {name} {flag}", f"{kind}, default {_literal(option.default)}"
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        yield from _describe_command(f"{name} {subcommand_name}", subcommand)


class _Source(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


def _signature(function: Any) -> str:
    """The parameters' names, kinds, order and defaults. Annotations do not change which calls work."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.default is not parameter.empty:
            parameter = parameter.replace(default=_Source(_literal(parameter.default)))
        parameters.append(parameter.replace(annotation=parameter.empty))
    return str(inspect.Signature(parameters))


def _literal(value: Any) -> str:
    """A default as a Python expression that is the same in every process."""
    if isinstance(value, enum.Enum | Path):
        return repr(getattr(value, "value", str(value)))
    return "..." if "<" in repr(value) else repr(value)  # a dataclass's `<factory>`, or an object with an address


def render(entries: dict[str, str]) -> str:
    return "".join(f"{name}: {description}\n" for name, description in entries.items())


def read(snapshot: Path) -> dict[str, str]:
    lines = snapshot.read_text(encoding="utf-8").splitlines()
    return dict(line.split(": ", 1) for line in lines if not line.startswith("#"))


def find_breaks(released: dict[str, str], current: dict[str, str]) -> list[str]:
    """What code that was written for `released` can no longer do. Additions are allowed."""
    breaks = []
    for name, before in released.items():
        now = current.get(name)
        if now is None:
            breaks.append(f"{name} is gone")
        elif now != before and not _accepts_the_same_calls(before, now):
            breaks.append(f"{name} was {before}, and is now {now}")
    return breaks


class Parameters(NamedTuple):
    """A parsed signature.

    Attributes:
        positional: The names that can be given by position, in order.
        by_name: The names that can be given by keyword.
        defaults: Each parameter's default as source text, or None if it is required.
        variadic: Which of "*" and "**" it has.
    """

    positional: list[str]
    by_name: set[str]
    defaults: dict[str, str | None]
    variadic: set[str]


def _parse(signature: str) -> Parameters:
    parsed = ast.parse(f"def function{signature}: pass").body[0].args
    positional = [argument.arg for argument in parsed.posonlyargs + parsed.args]
    keyword_only = [argument.arg for argument in parsed.kwonlyargs]
    required = [None] * (len(positional) - len(parsed.defaults))
    nodes = zip(positional + keyword_only, required + parsed.defaults + parsed.kw_defaults, strict=True)
    return Parameters(
        positional=positional,
        by_name={argument.arg for argument in parsed.args + parsed.kwonlyargs},
        defaults={name: None if node is None else ast.unparse(node) for name, node in nodes},
        variadic={stars for stars, present in (("*", parsed.vararg), ("**", parsed.kwarg)) if present},
    )


def _accepts_the_same_calls(before: str, now: str) -> bool:
    """Whether both are signatures, and every call that fitted the first means the same to the second."""
    if not (before.startswith("(") and now.startswith("(")):
        return False
    old, new = _parse(before), _parse(now)
    if new.positional[: len(old.positional)] != old.positional:
        return False
    if "*" in old.variadic and new.positional != old.positional:
        return False  # the new parameter would take the first of `*args`
    if not (old.by_name <= new.by_name and old.variadic <= new.variadic):
        return False
    for name, default in new.defaults.items():
        if name not in old.defaults:
            if default is None:
                return False  # a new required parameter
        elif old.defaults[name] not in (None, default):
            return False  # a default that has changed or gone
    return True


if __name__ == "__main__":
    tree, commit = Path(sys.argv[1]).resolve(), sys.argv[2]
    interface = describe(tree / "plugins")
    for module_name, imported in sys.modules.items():
        if module_name.startswith("spcore") and not Path(imported.__file__).is_relative_to(tree):
            sys.exit(f"{module_name} came from {imported.__file__}, not from the release in {tree}.")
    print(f"# The public interface of commit {commit}. Written by `make snapshot`; do not edit.")
    print(render(interface), end="")
