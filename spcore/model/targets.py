"""Resolves the plugins' patches against the model in hand. Nothing is changed here."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from types import ModuleType
from typing import Any, NoReturn

import transformers
from torch import nn

from spcore.errors import PluginError
from spcore.family import Tower
from spcore.patch import Patch
from spcore.registry import Plugin, get_registry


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


def resolve_patches(root: nn.Module, towers: Iterable[Tower]) -> list[Target]:
    """In the order of nesting: backends' patches, which are innermost, first."""
    found: dict[tuple[Any, ...], Target] = {}
    for tower in towers:
        for plugin, patches in get_registry().answers("spcore_patch", tower=tower):
            targets = [target for patch in patches for target in _resolve(patch, plugin, tower, root)]
            # Within a plugin's answer, a later patch wins, and a model's own wins over a template's.
            for target in sorted(targets, key=lambda target: not target.template):
                found[target.path, target.plugin, target.device, tuple(map(id, target.instances))] = target
    owners: dict[tuple[Any, ...], str] = {}
    for target in found.values():
        for place in map(id, target.instances) if target.instances else (target.owner,):
            key = (place, target.name, target.device if target.is_backend else "family")
            if owners.setdefault(key, target.plugin) != target.plugin:
                raise PluginError(
                    f"Both {owners[key]} and {target.plugin} patch {target.path}. "
                    "Uninstall one of them, or leave it out of SPCORE_PLUGINS."
                )
    return sorted(found.values(), key=lambda target: not target.is_backend)


def _resolve(patch: Patch, plugin: Plugin, tower: Tower, root: nn.Module) -> list[Target]:
    if not isinstance(patch, Patch):
        raise PluginError(f"Plugin {plugin.name} answered spcore_patch with {patch!r}. Return a list of spcore.Patch.")
    path = patch.target.replace("{model_type}", _folder(tower)) if isinstance(patch.target, str) else None

    def fail(problem: str) -> NoReturn:
        raise PluginError(
            f"Plugin {plugin.name} cannot patch {path or patch.target} in transformers {transformers.__version__}: "
            f"{problem}. Upgrade the plugin, or install a version of transformers that it supports."
        )

    try:
        owners, name = _owners(path) if path is not None else ([patch.target[0]], patch.target[1])
        replacement = (
            pkgutil.resolve_name(patch.replacement) if isinstance(patch.replacement, str) else patch.replacement
        )
    except (ImportError, AttributeError, ValueError) as error:
        fail(str(error))
    owners = [owner for owner in owners if callable(getattr(owner, name, None))]
    if not owners:
        fail("there is no such function or method")
    targets = []
    for owner in owners:
        if problem := _mismatch(getattr(owner, name), replacement, is_method=isinstance(owner, type)):
            fail(f"its signature has changed ({problem})")
        instances: tuple[nn.Module, ...] = ()
        if isinstance(owner, ModuleType):
            where, label = owner.__name__, owner.__name__
        elif isinstance(owner, type) and issubclass(owner, nn.Module):
            inside, anywhere = ([m for m in top.modules() if isinstance(m, owner)] for top in (tower.module, root))
            where, label, instances = owner, f"{owner.__module__}.{owner.__name__}", tuple(inside or anywhere)  # type: ignore[assignment]
            if not instances:
                continue
        else:
            fail("only functions and the methods of module classes can be patched")
        about = (
            plugin.name,
            getattr(patch, "template", ""),
            patch.device,
            plugin.kind == "backend" or bool(patch.device),
        )
        targets.append(Target(f"{label}.{name}", *about, where, name, replacement, instances))
    return targets


def _folder(tower: Tower) -> str:
    homes = (base.__module__.split(".") for base in type(tower.module).__mro__)
    return next((home[2] for home in homes if home[:2] == ["transformers", "models"]), tower.model_type)


def _owners(path: str) -> tuple[list[Any], str]:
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
