"""Works out a new family's declaration from the model class, as source code for the scaffold."""

from __future__ import annotations

import copy
import json
import re
from typing import Any, NamedTuple

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from spcore.cli.models import Source, takes, type_source
from spcore.compat import transformers as compat
from spcore.errors import SpcoreError
from spcore.host.registry import ALLOW_LIST, get_registry
from spcore.kit.family import Tower
from spcore.model.discovery.detect import unclaimed_layer_lists
from spcore.model.patching.modules import modules_along

_FINAL_NORM = re.compile(r"(final_|post_)?(layer_?)?norm(_f)?|ln_f")
_CLASS_TOKEN = re.compile(r"cls_token|class_embedding")
_MIXER_CLASS = re.compile(r"Attention|Mixer|Conv|DeltaNet|Recurrent")
_IMAGE_BATCH = """

def _batch(config: Any, length: int) -> dict[str, Any]:
    import torch

    return {"pixel_values": torch.randn(1, config.num_channels, config.image_size, config.image_size)}

"""


class _LayerList(NamedTuple):
    """A list of layers, the innermost model around it, and its path from that model."""

    layers: nn.ModuleList
    owner: PreTrainedModel
    path: str


def declare(model_type: str) -> tuple[dict[str, str], list[str]]:
    """The fields of the family's templates, and notes on what is left for the author to do."""
    source = type_source(model_type)
    model = source.skeleton()
    towers, notes = _declare_towers(model, model_type)
    images_only = not takes(model, "input_ids") and hasattr(source.config, "image_size")
    fields = {
        "model_type": model_type,
        "claims": _claims_source(towers),
        "config": _literal(_fewest_settings(model_type, source.config)),
        "batch": _IMAGE_BATCH if images_only else "",
        "example": _example_arguments(source, images_only),
    }
    return fields, notes


def _declare_towers(model: PreTrainedModel, model_type: str) -> tuple[dict[str, str], list[str]]:
    """The source of a `Tower` for each class whose layers no plugin has claimed, and notes for the author."""
    plugins = _claiming_plugins(model)
    layer_lists = _layer_lists(model)
    if not layer_lists:
        raise SpcoreError(f"{type(model).__name__} has no list of layers to split. Write its declaration by hand.")
    towers = {}
    notes = []
    for found in layer_lists:
        class_name = type(found.owner).__name__
        if found.layers in plugins:
            notes.append(f"{class_name} is left to {plugins[found.layers]}; add that to the dependencies.")
        elif class_name not in towers:
            own_mixers = _own_mixers(found.layers)
            towers[class_name] = _tower_source(found, own_mixers)
            if own_mixers:
                mixer_classes = ", ".join(dict.fromkeys(own_mixers.values()))
                notes.append(
                    f"{mixer_classes} mixes tokens without transformers' attention interface. "
                    "The test fails until you patch it; see the tutorial's second step."
                )
    if not towers:
        raise SpcoreError(
            f"{' and '.join(sorted(set(plugins.values())))} already covers {model_type}, and a second claim on a tower "
            f"is an error. To write a replacement, leave that plugin out of {ALLOW_LIST}."
        )
    return towers, notes


def _claiming_plugins(model: nn.Module) -> dict[nn.Module, str]:
    """The name of the plugin that claims each list of layers. A fallback's claim gives way, so it does not count."""
    plugins = {}
    for plugin, answer in get_registry().answers("spcore_detect", model=model):
        claims = answer if isinstance(answer, list | tuple) else [answer]
        for claim in claims:
            if isinstance(claim, Tower) and not claim.fallback:
                plugins[claim.module.get_submodule(claim.layers)] = plugin.name
    return plugins


def _layer_lists(model: PreTrainedModel) -> list[_LayerList]:
    """The lists that `spcore.detect` demands a claim for."""
    found = []
    for name in unclaimed_layer_lists(model, "", claimed=()):
        chain = modules_along(model, name)
        owner_depth = max(depth for depth, module in enumerate(chain) if isinstance(module, PreTrainedModel))
        path = ".".join(name.split(".")[owner_depth:])
        found.append(_LayerList(model.get_submodule(name), chain[owner_depth], path))
    return found


def _own_mixers(layers: nn.ModuleList) -> dict[str, str]:
    """The layers' children that seem to mix tokens without the attention interface: each one's class, by its name."""
    mixers = {}
    for layer in layers:
        for name, child in layer.named_children():
            class_name = type(child).__name__
            if _MIXER_CLASS.search(class_name) and not _uses_attention_interface(child):
                mixers[name] = class_name
    return mixers


def _uses_attention_interface(module: nn.Module) -> bool:
    return any(compat.calls_attention_interface(inner.__class__) for inner in module.modules())


def _tower_source(found: _LayerList, own_mixers: dict[str, str]) -> str:
    """The call of `spcore.Tower`, with only the fields that differ from its defaults."""
    fields: dict[str, Any] = {}
    if found.path != "layers":
        fields["layers"] = found.path
    if takes(found.owner, "pixel_values"):
        fields["kind"] = "vision"
    if any(_CLASS_TOKEN.search(name) for name, _ in found.owner.named_parameters()):
        fields["class_token"] = True
    if own_mixers:
        fields["attention"] = _mixer_names(found.layers, own_mixers)
    final_norms = tuple(name for name, _ in found.owner.named_children() if _FINAL_NORM.fullmatch(name))
    if final_norms:
        fields["tokenwise"] = final_norms
    arguments = ", ".join(f"{name}={_literal(value)}" for name, value in fields.items())
    return f"spcore.Tower({arguments})"


def _mixer_names(layers: nn.ModuleList, own_mixers: dict[str, str]) -> tuple[str, ...]:
    """A tower that names any of its token mixers must name all, its ordinary attention modules too."""
    names = []
    for layer in layers:
        for name, child in layer.named_children():
            if name not in names and (name in own_mixers or _uses_attention_interface(child)):
                names.append(name)
    return tuple(names)


def _claims_source(towers: dict[str, str]) -> str:
    """The argument of `spcore.Family`: on one line for one tower, and otherwise a line for each."""
    entries = [f'"{class_name}": {tower}' for class_name, tower in towers.items()]
    if len(entries) == 1:
        return "{" + entries[0] + "}"
    lines = "".join(f"        {entry},\n" for entry in entries)
    return "\n    {\n" + lines + "    }\n"


def _example_arguments(source: Source, images_only: bool) -> str:
    arguments = ["config=_TINY"]
    if images_only:
        arguments.append("batch=_batch")
    if source.model_class != "AutoModelForCausalLM":
        arguments.append(f'model_class="{source.model_class}"')
    if source.reference:
        arguments.append(f'reference="{source.reference}"')
    return ", ".join(arguments)


def _fewest_settings(model_type: str, config: PreTrainedConfig) -> dict[str, Any]:
    """The fewest settings that give `config`: each is dropped if the config comes out the same without it."""
    settings = config.to_dict()
    settings.pop("model_type", None)
    wanted = _config_from(model_type, settings)

    def prune(part: dict[str, Any]) -> None:
        """`part` is `settings` or a dict nested in it, so that a change to it is a change to `settings`."""
        for name in list(part):
            value = part.pop(name)
            if _config_from(model_type, settings) != wanted:
                part[name] = value
                if isinstance(value, dict):
                    prune(value)

    prune(settings)
    return settings


def _config_from(model_type: str, settings: dict[str, Any]) -> dict[str, Any] | None:
    """All the fields of the config that `settings` give, or None if transformers rejects them."""
    try:
        return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings)).to_dict()
    except Exception:  # a config's validation may raise anything
        return None


def _literal(value: object, indent: str = "") -> str:
    """Like `repr`, but laid out as formatters want it: double quotes, and a line for each entry of a dict."""
    if isinstance(value, str):
        return json.dumps(value)
    if isinstance(value, dict) and value:
        inner = indent + "    "
        lines = "".join(f"{inner}{_literal(key)}: {_literal(item, inner)},\n" for key, item in value.items())
        return "{\n" + lines + indent + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(_literal(item, indent) for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    return repr(value)
