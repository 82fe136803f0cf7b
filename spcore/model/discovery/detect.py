"""Asks the plugins which towers of a model are theirs, and checks that the claims cover it exactly once."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NoReturn

import transformers
from torch import nn

from spcore.compat import transformers as compat
from spcore.errors import PluginError, SpcoreError, UnsupportedModelError
from spcore.host.registry import ALLOW_LIST, get_registry
from spcore.kit.family import Projector, Tower
from spcore.kit.wrap import Wrap
from spcore.model.discovery.by_sample import settle_by_sample
from spcore.model.discovery.remedies import for_unknown_model
from spcore.model.discovery.targets import resolve_patches
from spcore.model.discovery.towers import Named, layers_of, mixers, named_mixers
from spcore.model.patching.modules import modules_along, submodule_at
from spcore.model.patching.patches import Target


@dataclass(frozen=True)
class Detection:
    """What the plugins found in a model. Names are those of `model.named_modules()`.

    Attributes:
        towers: In the order of the model's modules, each with its `name`, `plugin` and `model_type` filled in.
        projectors: The outermost first.
        patches: What `parallelize` would replace while the model runs split.
    """

    towers: tuple[Tower, ...]
    projectors: tuple[Projector, ...]
    patches: tuple[Target, ...]

    def layers(self, tower: Tower) -> list[Named]:
        """The tower's layers, as pairs of a name and a module."""
        prefix = _join(tower.name, tower.layers)
        return [(f"{prefix}.{index}", layer) for index, layer in enumerate(layers_of(tower))]

    def attention_modules(self, tower: Tower) -> list[Named]:
        """The tower's token mixers, layer by layer, as pairs of a name and a module."""
        found = []
        for layer_name, layer in self.layers(tower):
            found += [(f"{layer_name}.{path}", mixer) for path, mixer in named_mixers(tower, layer)]
        return found


def detect(model: nn.Module) -> Detection:
    """Find the towers, attention modules, projector and patches. Changes nothing, and needs no ranks or weights.

    Raises:
        UnsupportedModelError: No plugin knows one of the model's lists of layers.
    """
    found = find_claims(model)
    claimed = {layers_of(tower) for tower in found.towers}
    unclaimed = next(unclaimed_layer_lists(model, "", claimed), None)
    if unclaimed is not None:
        _refuse(model, unclaimed)
    found = replace(found, towers=settle_by_sample(found.towers, find_wrap))
    split = [tower for tower in found.towers if not tower.replicated]
    if not split:
        _refuse(model, "")
    return replace(found, patches=tuple(resolve_patches(model, split)))


def find_claims(model: nn.Module) -> Detection:
    """What the plugins claim, whether or not it covers the model."""
    if not isinstance(model, nn.Module):
        raise SpcoreError(f"spcore works on a torch.nn.Module, not a {type(model).__name__}. Load the model first.")
    names = {module: name for name, module in model.named_modules()}
    claims_by_layers: dict[nn.Module, list[Tower]] = {}
    projectors = []
    for claim in _ask_for_claims(model, names):
        if isinstance(claim, Projector):
            _require(claim, claim.path, nn.Module)
            projectors.append(replace(claim, name=_join(claim.name, claim.path)))
        else:
            _check_tower(claim)
            tower = replace(claim, model_type=claim.model_type or _model_type(claim.module))
            claims_by_layers.setdefault(layers_of(tower) if tower.layers else tower.module, []).append(tower)
    towers = [_winning_claim(claims_by_layers[module]) for module in names if module in claims_by_layers]
    projectors.sort(key=lambda projector: projector.name.count("."))
    return Detection(tuple(towers), tuple(projectors), patches=())


def find_wrap(tower: Tower) -> Wrap:
    """The answer to `spcore_wrap`: that of the tower's own plugin, or else the only one, or else the default."""
    answers = list(get_registry().answers("spcore_wrap", tower=tower))
    own_answers = [(plugin, wrap) for plugin, wrap in answers if plugin.name == tower.plugin]
    answers = own_answers or answers
    wraps = [wrap for _, wrap in answers]
    if not wraps:
        return Wrap()
    if len(wraps) > 1 or not isinstance(wraps[0], Wrap):
        raise PluginError(
            f"{' and '.join(plugin.name for plugin, _ in answers)} answered spcore_wrap for `{tower.name}` with "
            f"{wraps}. One plugin at most may answer, with a spcore.Wrap."
        )
    return wraps[0]


def _ask_for_claims(model: nn.Module, names: dict[nn.Module, str]) -> Iterator[Tower | Projector]:
    for plugin, answer in get_registry().answers("spcore_detect", model=model):
        claims = answer if isinstance(answer, list | tuple) else [answer]
        for claim in claims:
            if not isinstance(claim, Tower | Projector) or claim.module not in names:
                raise PluginError(
                    f"Plugin {plugin.name} answered spcore_detect with {claim!r}. "
                    "Return Towers and Projectors whose `module` is part of the model."
                )
            yield replace(claim, name=names[claim.module], plugin=plugin.name)


def _join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def _model_type(module: nn.Module) -> str:
    return getattr(getattr(module, "config", None), "model_type", "")


def _check_tower(tower: Tower) -> None:
    if tower.kind not in ("text", "vision", "audio") and not tower.replicated:
        raise PluginError(
            f'Plugin {tower.plugin} declares a tower of kind {tower.kind!r}. Use "text" for a stack whose tokens are '
            'the batch\'s, "audio" for an encoder of sound, and "vision" for an encoder of any other signal.'
        )
    if tower.layers or tower.split != "sample":
        _require(tower, tower.layers, nn.ModuleList)
    for path in tower.tokenwise:
        _require(tower, path, nn.Module)
    if not tower.replicated and not tower.fallback and not any(mixers(tower, layer) for layer in layers_of(tower)):
        _refuse_outdated(tower, f"attention modules in `{tower.layers}`")


def _require(claim: Tower | Projector, path: str, kind: type) -> None:
    if not isinstance(submodule_at(claim.module, path), kind):
        _refuse_outdated(claim, f"a {kind.__name__} at `{path}`")


def _refuse_outdated(claim: Tower | Projector, expected: str) -> NoReturn:
    raise PluginError(
        f"Plugin {claim.plugin} expects {expected} in {type(claim.module).__name__}, and with transformers "
        f"{transformers.__version__} there is none. Upgrade the plugin, or undo the changes made to the model."
    )


def _winning_claim(claims: list[Tower]) -> Tower:
    """Among the claims on one list of layers. A fallback yields to any other, and then the priority decides."""
    candidates = [claim for claim in claims if not claim.fallback] or claims
    highest = max(claim.priority for claim in candidates)
    strongest = [claim for claim in candidates if claim.priority == highest]
    if len(strongest) > 1:
        raise PluginError(
            f"{' and '.join(claim.plugin for claim in strongest)} both claim the layers at "
            f"`{_join(claims[0].name, claims[0].layers)}`. Uninstall one, or leave it out of {ALLOW_LIST}."
        )
    return strongest[0]


def unclaimed_layer_lists(module: nn.Module, name: str, claimed: Collection[nn.Module]) -> Iterator[str]:
    """The names of the lists of layers inside `module`, itself called `name`, that hold none of the `claimed`."""
    if module in claimed:
        return
    if _is_layer_list(module) and not any(inner in claimed for inner in module.modules()):
        yield name
        return
    for child_name, child in module.named_children():
        yield from unclaimed_layer_lists(child, _join(name, child_name), claimed)


def _is_layer_list(module: nn.Module) -> bool:
    if not isinstance(module, nn.ModuleList):
        return False
    return any(compat.is_layer(inner) or compat.calls_attention_interface(type(inner)) for inner in module.modules())


def _refuse(model: nn.Module, layers_name: str) -> NoReturn:
    """For a list of layers that no plugin has claimed; or, without its name, for a model with nothing to split."""
    model_types = [_model_type(module) for module in modules_along(model, layers_name) if _model_type(module)]
    what = type(model).__name__
    if layers_name:
        what = f"the layers at `{layers_name}` in {what}"
    if model_types:
        what += f" (model type {model_types[-1]})"
    broken = [f"The plugin {plugin.name} did not load: {plugin.error}." for plugin in get_registry().broken]
    raise UnsupportedModelError(" ".join([f"No plugin knows {what}.", for_unknown_model(model_types), *broken]))
