"""Finds one's way in a module tree, through the wrappers that compiling and checkpointing put into it."""

from __future__ import annotations

from torch import nn

from spcore.compat.torch import compiled_module, own_modules, wrapped_module


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s and `checkpoint_wrapper`'s wrappers."""
    while inner := wrapped_module(module):
        module = inner
    return module


def is_compiled(module: nn.Module) -> bool:
    """Whether a call of the module, or of the one inside its wrappers, runs compiled."""
    if compiled_module(module) is not None:
        return True
    inner = wrapped_module(module)
    return inner is not None and is_compiled(inner)


def submodules(module: nn.Module) -> list[nn.Module]:
    """As `module.modules()`, but level by level, and quick enough for each call of a layer: it builds no names."""
    found = [module]
    seen = {module, None}  # a child may be None
    for parent in found:  # the list grows as it is read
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


def submodule_at(module: nn.Module, path: str) -> nn.Module | None:
    """The submodule itself, also while a proxy hides it; None if there is none."""
    try:
        parent, name = locate(module, path)
    except AttributeError:
        return None
    return own_modules(parent).get(name)


def modules_along(root: nn.Module, name: str) -> list[nn.Module]:
    """`root`, the submodule with this dotted name, and those between them, outermost first."""
    steps = name.split(".") if name else []
    return [root.get_submodule(".".join(steps[:depth])) for depth in range(len(steps) + 1)]
