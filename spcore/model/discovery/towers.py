"""Finds a declared tower's parts in the model."""

from __future__ import annotations

from typing import cast

from torch import nn

from spcore.compat import transformers as compat
from spcore.kit.family import Tower
from spcore.model.patching.modules import locate, submodule_at, unwrapped

Named = tuple[str, nn.Module]


def label_of(tower: Tower) -> str:
    """What messages call the tower. It has no name if it is the whole model."""
    return tower.name or type(tower.module).__name__


def layers_of(tower: Tower) -> nn.ModuleList:
    """Look them up at each use, since checkpointing and compiling may put wrappers in the list."""
    if not tower.layers:
        return nn.ModuleList()
    return cast(nn.ModuleList, submodule_at(tower.module, tower.layers))


def named_mixers(tower: Tower, layer: nn.Module) -> list[Named]:
    """The layer's token mixers, with their paths from it."""
    if not tower.attention:
        return [
            (path, module) for path, module in layer.named_modules() if compat.calls_attention_interface(type(module))
        ]
    paths = [entry for entry in tower.attention if isinstance(entry, str)]
    classes: tuple[type[nn.Module], ...] = tuple(entry for entry in tower.attention if isinstance(entry, type))
    found = []
    for path in paths:
        module = submodule_at(layer, path)
        if module is not None:
            found.append((path, unwrapped(module)))
    if classes:
        found += [(path, module) for path, module in layer.named_modules() if isinstance(module, classes)]
    return found


def mixers(tower: Tower, layer: nn.Module) -> list[nn.Module]:
    return [module for _, module in named_mixers(tower, layer)]


def modules_with_config(tower: Tower) -> list[nn.Module]:
    """Those that may look up the attention implementation: the tower, the way down to its layers, and all in them."""
    modules = [tower.module]
    steps = tower.layers.split(".")
    for depth in range(1, len(steps) + 1):
        parent, _ = locate(tower.module, ".".join(steps[:depth]))
        modules.append(parent)
    for layer in layers_of(tower):
        modules.extend(layer.modules())
    return [module for module in modules if "config" in vars(module)]
