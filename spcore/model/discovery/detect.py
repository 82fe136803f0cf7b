"""Asks the plugins which towers of a model are theirs, and checks that the claims cover it exactly once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import transformers
from torch import nn

from spcore.compat import transformers as compat
from spcore.compat.torch import own_modules
from spcore.errors import PluginError, SpcoreError, UnsupportedModelError
from spcore.host import catalog
from spcore.host.registry import ALLOW_LIST, get_registry
from spcore.kit.family import Projector, Tower
from spcore.model.discovery.targets import Target, resolve_patches
from spcore.model.patching.overrides import locate, unwrapped

Named = tuple[str, nn.Module]


@dataclass(frozen=True)
class Detection:
    """What the plugins found in a model. Names are those of `model.named_modules()`."""

    towers: tuple[Tower, ...]
    projectors: tuple[Projector, ...]
    patches: tuple[Target, ...]

    def layers(self, tower: Tower) -> list[Named]:
        prefix = _join(tower.name, tower.layers)
        return [(f"{prefix}.{index}", layer) for index, layer in enumerate(_stack(tower))]

    def attention_modules(self, tower: Tower) -> list[Named]:
        """The tower's token mixers, layer by layer."""
        return [(f"{name}.{path}", mixer) for name, layer in self.layers(tower) for path, mixer in mixers(tower, layer)]


def mixers(tower: Tower, layer: nn.Module) -> list[Named]:
    if not tower.attention:
        return [
            (path, module) for path, module in layer.named_modules() if compat.calls_attention_interface(type(module))
        ]
    found = ((path, _submodule(layer, path)) for path in tower.attention)
    return [(path, unwrapped(module)) for path, module in found if module is not None]


def detect(model: nn.Module) -> Detection:
    """Find the towers, attention modules, projector and patches. Changes nothing, and needs no ranks or weights."""
    found = find_claims(model)
    for name in _unclaimed(model, "", {_stack(tower) for tower in found.towers}):
        _refuse(model, name)
    split = [tower for tower in found.towers if not tower.replicated]
    if not split:
        _refuse(model, None)
    return replace(found, patches=tuple(resolve_patches(model, split)))


def find_claims(model: nn.Module) -> Detection:
    """What the plugins claim, whether or not it covers the model."""
    if not isinstance(model, nn.Module):
        raise SpcoreError(f"spcore works on a torch.nn.Module, not a {type(model).__name__}. Load the model first.")
    names = {module: name for name, module in model.named_modules()}
    claims: dict[nn.Module, list[Tower]] = {}
    projectors = []
    for plugin, answer in get_registry().answers("spcore_detect", model=model):
        for claim in answer if isinstance(answer, list | tuple) else [answer]:
            if not isinstance(claim, Tower | Projector) or claim.module not in names:
                raise PluginError(
                    f"Plugin {plugin.name} answered spcore_detect with {claim!r}. "
                    "Return Towers and Projectors whose `module` is part of the model."
                )
            claim = replace(claim, name=names[claim.module], plugin=plugin.name)
            if isinstance(claim, Projector):
                _require(claim, claim.path, nn.Module)
                projectors.append(replace(claim, name=_join(claim.name, claim.path)))
            else:
                _check_paths(claim)
                model_type = claim.model_type or getattr(getattr(claim.module, "config", None), "model_type", "")
                claims.setdefault(_stack(claim), []).append(replace(claim, model_type=model_type))
    towers = tuple(_settle(claims[module]) for module in names if module in claims)
    return Detection(towers, tuple(sorted(projectors, key=lambda projector: projector.name.count("."))), ())


def _join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _submodule(module: nn.Module, path: str) -> nn.Module | None:
    try:
        owner, name = locate(module, path)
    except AttributeError:
        return None
    return own_modules(owner).get(name)


def _stack(tower: Tower) -> Any:
    return _submodule(tower.module, tower.layers)


def _require(claim: Tower | Projector, path: str, kind: type) -> None:
    if not isinstance(_submodule(claim.module, path), kind):
        _stale(claim, f"a {kind.__name__} at `{path}`")


def _stale(claim: Tower | Projector, expected: str) -> NoReturn:
    raise PluginError(
        f"Plugin {claim.plugin} expects {expected} in {type(claim.module).__name__}, and with transformers "
        f"{transformers.__version__} there is none. Upgrade the plugin, or undo the changes made to the model."
    )


def _check_paths(tower: Tower) -> None:
    if tower.kind not in ("text", "vision") and not tower.replicated:
        raise PluginError(
            f'Plugin {tower.plugin} declares a tower of kind {tower.kind!r}. Use "text" for a stack whose tokens are '
            'the batch\'s, and "vision" for an encoder of any other signal.'
        )
    _require(tower, tower.layers, nn.ModuleList)
    for path in tower.tokenwise:
        _require(tower, path, nn.Module)
    if not tower.replicated and not tower.fallback and not any(mixers(tower, layer) for layer in _stack(tower)):
        _stale(tower, f"attention modules in `{tower.layers}`")


def _settle(claims: list[Tower]) -> Tower:
    strongest = [claim for claim in claims if not claim.fallback] or claims
    if len(strongest) > 1:
        raise PluginError(
            f"{' and '.join(claim.plugin for claim in strongest)} both claim the layers at "
            f"`{_join(claims[0].name, claims[0].layers)}`. Uninstall one, or leave it out of {ALLOW_LIST}."
        )
    return strongest[0]


def _unclaimed(module: nn.Module, name: str, claimed: Any) -> Iterator[str]:
    if module in claimed:
        return
    if (
        isinstance(module, nn.ModuleList)
        and any(compat.is_layer(inner) or compat.calls_attention_interface(type(inner)) for inner in module.modules())
        and not any(inner in claimed for inner in module.modules())
    ):
        yield name
        return
    for child_name, child in module.named_children():
        yield from _unclaimed(child, _join(name, child_name), claimed)


def _refuse(model: nn.Module, stack: str | None) -> NoReturn:
    steps = stack.split(".") if stack else []
    owners = [model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps), -1, -1)]
    configs = (getattr(owner, "config", None) for owner in owners)
    types = list(dict.fromkeys(kind for config in configs if (kind := getattr(config, "model_type", None))))
    registry = get_registry()
    working = {plugin.name for plugin in registry.plugins if not plugin.error}
    # The outermost model's plugin comes first: it brings the plugins of its towers.
    fitting = next(
        (name for kind in reversed(types) if (name := catalog.PLUGINS.get(kind)) and name not in working), None
    )
    if fitting is not None:
        remedy = f"Install {fitting}, and if {ALLOW_LIST} is set, add it there."
    elif types and catalog.FALLBACK not in working:
        remedy = f"Install {catalog.FALLBACK}, which covers many more models, or write a plugin (`spcore new-plugin`)."
    else:
        remedy = "Write a plugin for it (`spcore new-plugin`)."
    broken = [f"The plugin {plugin.name} did not load: {plugin.error}." for plugin in registry.broken]
    what = f"the layers at `{stack}` in " if stack else ""
    kind = f" (model type {types[0]})" if types else ""
    raise UnsupportedModelError(" ".join([f"No plugin knows {what}{type(model).__name__}{kind}.", remedy, *broken]))
