"""Works out a new family's declaration from the model class, as source code for the scaffold."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn

from spcore.cli.models import type_source
from spcore.compat import transformers as compat
from spcore.errors import SpcoreError
from spcore.host.registry import ALLOW_LIST, get_registry
from spcore.kit.family import Tower
from spcore.model.patching.overrides import parameter_names

_FINAL_NORM = re.compile(r"(final_|post_)?(layer_?)?norm(_f)?|ln_f")
_MIXER_CLASS = re.compile(r".*(Attention|Mixer|Conv|DeltaNet|Recurrent).*")
_PICTURES = """

def _batch(config: Any, length: int) -> dict[str, Any]:
    import torch

    return {"pixel_values": torch.randn(1, config.num_channels, config.image_size, config.image_size)}

"""


def declare(model_type: str) -> tuple[dict[str, str], list[str]]:
    """The fields of the family template, and notes on what is left for the author to do."""
    source = type_source(model_type)
    model = source.skeleton()
    owners = _specific_claims(model)
    stacks = list(_stacks(model, "", model))
    if not stacks:
        raise SpcoreError(f"{type(model).__name__} has no list of layers to split. Write its declaration by hand.")
    claims, notes = {}, []
    for owner, path, stack in stacks:
        if stack in owners:
            notes.append(f"{type(owner).__name__} is left to {owners[stack]}; add that to the dependencies.")
        elif type(owner).__name__ not in claims:
            claims[type(owner).__name__] = _tower(owner, path, stack, notes)
    if not claims:
        raise SpcoreError(
            f"{' and '.join(sorted(set(owners.values())))} already covers {model_type}, and a second claim on a tower "
            f"is an error. To write a replacement, leave that plugin out of {ALLOW_LIST}."
        )
    pictures_only = "input_ids" not in parameter_names(model.__class__) and hasattr(source.config, "image_size")
    example = ["config=_TINY", *["batch=_batch"] * pictures_only]
    example += [f'model_class="{source.model_class}"'] * (source.model_class != "AutoModelForCausalLM")
    example += [f'reference="{source.reference}"'] * bool(source.reference)
    lines = [f'"{name}": {tower}' for name, tower in claims.items()]
    several = "\n    {\n" + "".join(f"        {line},\n" for line in lines) + "    }\n"
    fields = {
        "claims": several if len(lines) > 1 else f"{{{lines[0]}}}",
        "config": _literal(_overrides(model_type, source.config)),
        "batch": _PICTURES * pictures_only,
        "example": ", ".join(example),
    }
    return fields, notes


def _specific_claims(model: nn.Module) -> dict[nn.Module, str]:
    return {
        claim.module.get_submodule(claim.layers): plugin.name
        for plugin, answer in get_registry().answers("spcore_detect", model=model)
        for claim in (answer if isinstance(answer, list | tuple) else [answer])
        if isinstance(claim, Tower) and not claim.fallback
    }


def _stacks(module: nn.Module, path: str, owner: nn.Module) -> Iterator[tuple[nn.Module, str, nn.ModuleList]]:
    """Each outermost list of layers, with the innermost model around it and its path from there."""
    if isinstance(module, transformers.PreTrainedModel):
        path, owner = "", module
    if isinstance(module, nn.ModuleList) and any(compat.is_layer(layer) or _attends(layer) for layer in module):
        yield owner, path, module
        return
    for name, child in module.named_children():
        yield from _stacks(child, f"{path}.{name}".lstrip("."), owner)


def _attends(module: Any) -> bool:
    return any(compat.calls_attention_interface(inner.__class__) for inner in module.modules())


def _tower(owner: Any, path: str, stack: nn.ModuleList, notes: list[str]) -> str:
    fields: dict[str, Any] = {} if path == "layers" else {"layers": path}
    if "pixel_values" in parameter_names(owner.__class__):
        fields["kind"] = "vision"
    if any(re.search(r"cls_token|class_embedding", name) for name, _ in owner.named_parameters()):
        fields["class_token"] = True
    children = [(name, child) for layer in stack for name, child in layer.named_children()]
    foreign = {name: type(c).__name__ for name, c in children if not _attends(c) and _is_mixer(c)}
    if foreign:
        fields["attention"] = tuple(dict.fromkeys(name for name, c in children if _attends(c) or name in foreign))
        notes.append(
            f"{', '.join(dict.fromkeys(foreign.values()))} mixes tokens without transformers' attention interface. "
            "The test fails until you patch it; see the tutorial's second step."
        )
    if norms := tuple(name for name, _ in owner.named_children() if _FINAL_NORM.fullmatch(name)):
        fields["tokenwise"] = norms
    return f"spcore.Tower({', '.join(f'{name}={_literal(value)}' for name, value in fields.items())})"


def _is_mixer(module: nn.Module) -> bool:
    return bool(_MIXER_CLASS.fullmatch(type(module).__name__))


def _overrides(model_type: str, config: Any) -> dict[str, Any]:
    """The fewest settings that give `config`: each is dropped if the config comes out the same without it."""

    def built() -> Any:
        try:
            return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings)).to_dict()
        except Exception:  # whatever the config's validation raises, the setting is needed
            return None

    def prune(part: dict[str, Any]) -> None:
        for name in list(part):
            value = part.pop(name)
            if built() != wanted:
                part[name] = value
                if isinstance(value, dict):
                    prune(value)

    settings = {name: value for name, value in config.to_dict().items() if name != "model_type"}
    wanted = built()
    prune(settings)
    return settings


def _literal(value: Any, indent: str = "") -> str:
    """Like `repr`, but laid out as formatters want it."""
    if isinstance(value, dict) and value:
        inner = indent + "    "
        items = "".join(f"{inner}{_literal(key)}: {_literal(item, inner)},\n" for key, item in value.items())
        return f"{{\n{items}{indent}}}"
    if isinstance(value, list | tuple):
        items = ", ".join(_literal(item, indent) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return json.dumps(value) if isinstance(value, str) else repr(value)
