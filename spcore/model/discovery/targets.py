"""Resolves the plugins' patches against the model in hand. Nothing is changed here."""

from __future__ import annotations

import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from inspect import Parameter
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import transformers
from torch import nn

from spcore.errors import PluginError
from spcore.host.registry import ALLOW_LIST, Plugin, get_registry
from spcore.kit.family import Tower
from spcore.kit.patch import Patch
from spcore.model.patching.patches import Target


class _Slot(NamedTuple):
    """What only one patch can hold. A backend's and a family's patch of the same function nest, and do not compete."""

    place: nn.Module | type | str
    name: str
    is_backend: bool
    device: str | None


def resolve_patches(root: nn.Module, towers: Iterable[Tower]) -> list[Target]:
    """In the order of nesting: backends' patches, which are innermost, first."""
    winners: dict[_Slot, Target] = {}
    for tower in towers:
        for plugin, answer in get_registry().answers("spcore_patch", tower=tower):
            for slot, target in _resolve_answer(answer, plugin, tower, root).items():
                earlier = winners.setdefault(slot, target)
                _refuse_conflict(earlier, target)
    return sorted(_limited_to_slots_won(winners), key=lambda target: not target.is_backend)


def _resolve_answer(answer: Any, plugin: Plugin, tower: Tower, root: nn.Module) -> dict[_Slot, Target]:
    """Within one plugin's answer, a later patch wins, and a model's own wins over a template's."""
    is_list = isinstance(answer, Iterable) and not isinstance(answer, str)
    targets = []
    for patch in answer if is_list else [answer]:
        targets += _resolve(patch, plugin, tower, root)
    from_templates = [target for target in targets if target.template]
    models_own = [target for target in targets if not target.template]
    winners = {}
    for target in from_templates + models_own:
        for place in target.places:
            winners[_Slot(place, target.name, target.is_backend, target.device)] = target
    return winners


def _limited_to_slots_won(winners: dict[_Slot, Target]) -> Iterator[Target]:
    """Each winner once. A method's patch keeps only the instances on which it has won."""
    targets = {id(target): target for target in winners.values()}
    places_won = defaultdict(list)
    for slot, target in winners.items():
        places_won[id(target)].append(slot.place)
    for key, target in targets.items():
        instances = tuple(place for place in places_won[key] if isinstance(place, nn.Module))
        yield replace(target, instances=instances)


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
    path = patch.target
    if isinstance(path, str):
        path = path.replace("{model_type}", _folder(tower))

    def fail(problem: str) -> NoReturn:
        raise PluginError(
            f"Plugin {plugin.name} cannot patch {path} in transformers {transformers.__version__}: "
            f"{problem}. Upgrade the plugin, or install a version of transformers that it supports."
        )

    try:
        owners, name = _owners(path)
        if not isinstance(path, str):
            path = f"{_label(owners[0])}.{name}"
        owners = [owner for owner in owners if callable(getattr(owner, name, None))]
        replacement = patch.replacement
        if isinstance(replacement, str):
            replacement = pkgutil.resolve_name(replacement)
    except Exception as error:  # importing either side may raise anything
        fail(f"{type(error).__name__}: {error}")
    if not owners:
        fail("there is no such function or method")
    if not callable(replacement):
        fail(f"its replacement, {replacement!r}, is not callable")

    targets = []
    for owner in owners:
        if not _can_be_patched(owner, name):
            fail("only functions, and the instance methods of module classes, can be patched")
        if problem := _mismatch(getattr(owner, name), replacement, is_method=isinstance(owner, type)):
            fail(f"its signature has changed ({problem})")
        is_function = isinstance(owner, ModuleType)
        instances = () if is_function else (_instances(tower.module, owner) or _instances(root, owner))
        if is_function or instances:
            target = Target(
                path=f"{_label(owner)}.{name}",
                plugin=plugin.name,
                template=getattr(patch, "template", ""),
                device=patch.device,
                is_backend=plugin.kind == "backend" or bool(patch.device),
                owner=owner.__name__ if is_function else owner,
                name=name,
                replacement=replacement,
                instances=instances,
                stand_in=patch.stand_in,
                shares_prefixes=patch.shares_prefixes,
            )
            targets.append(target)
    return targets


def _can_be_patched(owner: ModuleType | type, name: str) -> bool:
    if isinstance(owner, ModuleType):
        return not isinstance(getattr(owner, name), type)
    is_module_class = isinstance(owner, type) and issubclass(owner, nn.Module)
    return is_module_class and not isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)


def _label(owner: ModuleType | type) -> str:
    return owner.__name__ if isinstance(owner, ModuleType) else f"{owner.__module__}.{owner.__name__}"


def _instances(top: nn.Module, cls: type) -> tuple[nn.Module, ...]:
    return tuple(module for module in top.modules() if isinstance(module, cls))


def _folder(tower: Tower) -> str:
    """The tower's folder in `transformers.models`, which is not always its model type."""
    for base in type(tower.module).__mro__:
        if base.__module__.startswith("transformers.models."):
            return base.__module__.split(".")[2]
    return tower.model_type


def _owners(path: str | tuple[type, str]) -> tuple[list[Any], str]:
    """The classes, or the module, that a patch's target names, and the name of the function in them."""
    if not isinstance(path, str):
        cls, name = path
        return [cls], name
    owner, _, name = path.rpartition(".")
    if "*" not in owner:
        return [pkgutil.resolve_name(owner)], name
    home, _, pattern = owner.rpartition(".")
    classes = [
        member
        for member_name, member in vars(pkgutil.resolve_name(home)).items()
        if fnmatchcase(member_name, pattern) and isinstance(member, type) and member.__module__ == home
    ]
    return classes, name


def _mismatch(original: Callable[..., Any], replacement: Callable[..., Any], *, is_method: bool) -> str | None:
    """Why the replacement could not take the calls that the original takes."""
    if isinstance(original, nn.Module):  # with the `kernels` package installed, a function that the hub may replace
        original = original.forward
    try:
        offered = list(inspect.signature(original).parameters.values())
        expected = list(inspect.signature(replacement).parameters.values())
    except ValueError:  # a built-in, which has no signature to compare
        return None
    expected = _without_first(expected)  # `original`
    if is_method:  # the module
        offered, expected = offered[1:], _without_first(expected)

    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    names = [parameter.name for parameter in offered if parameter.kind not in variadic]
    for position, parameter in enumerate(expected):
        name = parameter.name
        if parameter.kind == Parameter.POSITIONAL_OR_KEYWORD and (position >= len(names) or names[position] != name):
            return f"it takes ({', '.join(names)}), but the replacement expects `{name}` at position {position}"
        if parameter.kind == Parameter.KEYWORD_ONLY and parameter.default is Parameter.empty and name not in names:
            return f"it no longer takes `{name}`"
    if any(parameter.kind in variadic for parameter in expected):
        return None
    taken = {parameter.name for parameter in expected}
    return next((f"it now takes `{name}`" for name in names if name not in taken), None)


def _without_first(parameters: list[Parameter]) -> list[Parameter]:
    """What is left once the first positional argument is bound. `*args` takes it and stays."""
    if parameters and parameters[0].kind != Parameter.VAR_POSITIONAL:
        return parameters[1:]
    return parameters
