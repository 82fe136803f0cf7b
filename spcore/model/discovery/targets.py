"""Resolves the plugins' patches against the model in hand. Nothing is changed here."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from types import ModuleType
from typing import Any, NoReturn

import transformers
from torch import nn

from spcore.errors import PluginError
from spcore.host.registry import ALLOW_LIST, Plugin, get_registry
from spcore.kit.family import Tower
from spcore.kit.patch import Patch


@dataclass(frozen=True)
class Target:
    """A patch, found. `owner` is a class or a module's name; `instances` are the modules whose method it replaces."""

    path: str
    plugin: str
    template: str
    device: str | None
    is_backend: bool
    owner: type | str = field(repr=False)
    name: str = field(repr=False)
    replacement: Callable[..., Any] = field(repr=False)
    instances: tuple[nn.Module, ...] = field(repr=False)

    @property
    def places(self) -> tuple[nn.Module | type | str, ...]:
        return self.instances or (self.owner,)


def resolve_patches(root: nn.Module, towers: Iterable[Tower]) -> list[Target]:
    """In the order of nesting: backends' patches, which are innermost, first."""
    winners: dict[tuple[Any, ...], Target] = {}
    for tower in towers:
        for plugin, patches in get_registry().answers("spcore_patch", tower=tower):
            listed = patches if isinstance(patches, Iterable) and not isinstance(patches, str) else [patches]
            targets = [target for patch in listed for target in _resolve(patch, plugin, tower, root)]
            # Within a plugin's answer, a later patch wins, and a model's own wins over a template's.
            answer = {
                (place, target.name, target.is_backend, target.device): target
                for target in sorted(targets, key=lambda target: not target.template)
                for place in target.places
            }
            for key, target in answer.items():
                _refuse_conflict(winners.setdefault(key, target), target)
    won: dict[int, tuple[Target, list[Any]]] = {}
    for (place, *_), target in winners.items():
        won.setdefault(id(target), (target, []))[1].append(place)
    kept = [replace(target, instances=tuple(places)) if target.instances else target for target, places in won.values()]
    return sorted(kept, key=lambda target: not target.is_backend)


def _refuse_conflict(first: Target, second: Target) -> None:
    if first.plugin != second.plugin:
        raise PluginError(
            f"Both {first.plugin} and {second.plugin} patch {second.path}. "
            f"Uninstall one of them, or leave it out of {ALLOW_LIST}."
        )
    if first.replacement != second.replacement:
        raise PluginError(
            f"Plugin {first.plugin} gives {second.path} different replacements for two towers. "
            "A patch acts in the whole model, so give both the same one."
        )


def _resolve(patch: Patch, plugin: Plugin, tower: Tower, root: nn.Module) -> list[Target]:
    if not isinstance(patch, Patch):
        raise PluginError(f"Plugin {plugin.name} answered spcore_patch with {patch!r}. Return a list of spcore.Patch.")
    path = patch.target.replace("{model_type}", _folder(tower)) if isinstance(patch.target, str) else patch.target

    def fail(problem: str) -> NoReturn:
        raise PluginError(
            f"Plugin {plugin.name} cannot patch {path} in transformers {transformers.__version__}: "
            f"{problem}. Upgrade the plugin, or install a version of transformers that it supports."
        )

    try:
        owners, name = _owners(path)
        path = path if isinstance(path, str) else f"{_label(owners[0])}.{name}"
        owners = [owner for owner in owners if callable(getattr(owner, name, None))]
        replacement = (
            pkgutil.resolve_name(patch.replacement) if isinstance(patch.replacement, str) else patch.replacement
        )
    except Exception as error:  # importing either side may raise anything
        fail(f"{type(error).__name__}: {error}")
    if not owners:
        fail("there is no such function or method")
    if not callable(replacement):
        fail(f"its replacement, {replacement!r}, is not callable")
    template, is_backend = getattr(patch, "template", ""), plugin.kind == "backend" or bool(patch.device)
    targets = []
    for owner in owners:
        if not _can_be_patched(owner, name):
            fail("only functions, and the instance methods of module classes, can be patched")
        if problem := _mismatch(getattr(owner, name), replacement, is_method=isinstance(owner, type)):
            fail(f"its signature has changed ({problem})")
        about = (f"{_label(owner)}.{name}", plugin.name, template, patch.device, is_backend)
        if isinstance(owner, ModuleType):
            targets.append(Target(*about, owner.__name__, name, replacement, ()))
        elif instances := _instances(tower.module, owner) or _instances(root, owner):
            targets.append(Target(*about, owner, name, replacement, instances))
    return targets


def _can_be_patched(owner: Any, name: str) -> bool:
    if isinstance(owner, ModuleType):
        return not isinstance(getattr(owner, name), type)
    is_module_class = isinstance(owner, type) and issubclass(owner, nn.Module)
    return is_module_class and not isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)


def _label(owner: Any) -> str:
    return owner.__name__ if isinstance(owner, ModuleType) else f"{owner.__module__}.{owner.__name__}"


def _instances(top: nn.Module, cls: type) -> tuple[nn.Module, ...]:
    return tuple(module for module in top.modules() if isinstance(module, cls))


def _folder(tower: Tower) -> str:
    homes = (base.__module__.split(".") for base in type(tower.module).__mro__)
    return next((home[2] for home in homes if home[:2] == ["transformers", "models"]), tower.model_type)


def _owners(path: str | tuple[type, str]) -> tuple[list[Any], str]:
    if not isinstance(path, str):
        cls, name = path
        return [cls], name
    owner, _, name = path.rpartition(".")
    if "*" not in owner:
        return [pkgutil.resolve_name(owner)], name
    home, _, pattern = owner.rpartition(".")
    members = vars(pkgutil.resolve_name(home)).items()
    return [c for key, c in members if fnmatchcase(key, pattern) and isinstance(c, type) and c.__module__ == home], name


def _mismatch(original: Callable[..., Any], replacement: Callable[..., Any], *, is_method: bool) -> str | None:
    """Why the replacement could not take the calls that the original takes."""
    # With the `kernels` package installed, a function that the hub may replace is a module.
    original = original.forward if isinstance(original, nn.Module) else original
    try:
        theirs = list(inspect.signature(original).parameters.values())[is_method:]
        ours = list(inspect.signature(replacement).parameters.values())
    except ValueError:  # a built-in, which has no signature to compare
        return None
    for _ in range(1 + is_method):  # `original`, then the module
        ours = ours[1:] if ours and ours[0].kind != ours[0].VAR_POSITIONAL else ours
    named = [p for p in theirs if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names = [p.name for p in named]
    for position, parameter in enumerate(ours):
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD and names[position : position + 1] != [parameter.name]:
            return (
                f"it takes ({', '.join(names)}), but the replacement expects `{parameter.name}` at position {position}"
            )
        if (
            parameter.kind == parameter.KEYWORD_ONLY
            and parameter.default is parameter.empty
            and parameter.name not in names
        ):
            return f"it no longer takes `{parameter.name}`"
    kinds, taken = {p.kind for p in ours}, {p.name for p in ours}
    for parameter in named:
        absorbed = parameter.VAR_KEYWORD in kinds or parameter.VAR_POSITIONAL in kinds
        if parameter.name not in taken and not absorbed:
            return f"it now takes `{parameter.name}`"
    return None
