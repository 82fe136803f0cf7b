"""`spcore inspect`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from spcore.cli.options import Json, Model
from spcore.cli.output import guarding_stdout, print_json, print_table, say

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedModel

    from spcore.kit.family import Tower
    from spcore.model.discovery.detect import Detection


def inspect(model: Model, as_json: Json = False) -> None:
    """Show which parts of a model would be split.

    It lists the towers, attention modules, projectors and patches, from the config alone.
    """
    with guarding_stdout():
        from spcore.cli.models import find_source
        from spcore.model.discovery.detect import detect

        skeleton = find_source(model).skeleton()
        found = detect(skeleton)
        result = {
            "model": model,
            "class": type(skeleton).__name__,
            "model_type": skeleton.config.model_type,
            "parameters": sum(parameter.numel() for parameter in skeleton.parameters()),
            "towers": [_describe_tower(found, tower) for tower in found.towers],
            "projectors": _describe_projectors(found, skeleton),
            "patches": _describe_patches(found),
        }
    if as_json:
        print_json(result)
    else:
        _print_result(result)


def _describe_tower(found: Detection, tower: Tower) -> dict[str, Any]:
    attention = [{"name": name, "class": type(module).__name__} for name, module in found.attention_modules(tower)]
    return {
        "name": tower.name,
        "class": type(tower.module).__name__,
        "kind": tower.kind,
        "plugin": tower.plugin,
        "fallback": tower.fallback,
        "replicated": tower.replicated,
        "split": tower.split,
        "by_sample": tower.by_sample,
        "layers": len(found.layers(tower)),
        "attention": attention,
        "class_token": tower.class_token,
        "tokenwise": list(tower.tokenwise),
        "merge": tower.merge,
        "note": tower.note,
    }


def _describe_projectors(found: Detection, model: PreTrainedModel) -> list[dict[str, Any]]:
    # A projector is split if it says so itself, or if a tower names it among its token-wise modules.
    split_by_towers: list[nn.Module] = []
    for tower in found.towers:
        owner = model.get_submodule(tower.name)
        split_by_towers += [owner.get_submodule(path) for path in tower.tokenwise]
    described = []
    for projector in found.projectors:
        module = model.get_submodule(projector.name)
        described.append(
            {
                "name": projector.name,
                "class": type(module).__name__,
                "plugin": projector.plugin,
                "split": projector.tokenwise or module in split_by_towers,
            }
        )
    return described


def _describe_patches(found: Detection) -> list[dict[str, Any]]:
    """A patch that applies to several modules is listed once."""
    described = []
    for patch in found.patches:
        entry = {
            "target": patch.path,
            "plugin": patch.plugin,
            "template": patch.template or None,
            "device": patch.device,
        }
        if entry not in described:
            described.append(entry)
    return described


def _print_result(result: dict[str, Any]) -> None:
    say(f"{result['model']}: {result['class']}, model type {result['model_type']}, {result['parameters']:,} parameters")
    for tower in result["towers"]:
        _print_section(f"{tower['kind'].capitalize()} tower {tower['name'] or tower['class']}", _tower_rows(tower))
    for projector in result["projectors"]:
        runs_on = "the shard" if projector["split"] else "all tokens"
        rows = [("plugin", projector["plugin"]), ("class", projector["class"]), ("runs on", runs_on)]
        _print_section(f"Projector {projector['name']}", rows)
    if result["patches"]:
        _print_section("Patches", [(patch["target"], _patch_origin(patch)) for patch in result["patches"]])
    else:
        say("\nNo patches", style="bold")


def _print_section(heading: str, rows: Iterable[tuple[str, str]]) -> None:
    say(f"\n{heading}", style="bold")
    print_table(("", ""), [(f"  {label}", value) for label, value in rows])


def _tower_rows(tower: dict[str, Any]) -> Iterator[tuple[str, str]]:
    caveat = " (a fallback: parallelize tests the layers first)" if tower["fallback"] else ""
    yield "plugin", tower["plugin"] + caveat
    yield "class", tower["class"]
    yield "layers", f"{tower['layers'] or 'no list of them'}, {_how_it_runs(tower)}"
    for line in _group_by_layer(tower["attention"]):
        yield "attention", line
    if tower["kind"] == "vision" or tower["class_token"]:
        yield "class token", "yes" if tower["class_token"] else "no"
    if tower["tokenwise"]:
        merge = f" (cut at multiples of {tower['merge']} tokens)" if tower["merge"] > 1 else ""
        yield "also split", ", ".join(tower["tokenwise"]) + merge
    if tower["note"]:
        yield "note", tower["note"]


def _how_it_runs(tower: dict[str, Any]) -> str:
    if tower["split"] == "whole":
        return "run whole on every rank"
    if tower["split"] == "sample":
        return "split by sample if those prove independent, or else run whole"
    return "split by token if they can be, or else by sample, or else run whole" if tower["by_sample"] else "split"


def _group_by_layer(modules: Iterable[dict[str, str]]) -> Iterator[str]:
    """One line for the modules that differ only in their layer, as in `layers.{0-2,4}.self_attn (Attention)`."""
    groups: dict[tuple[str, str, str], list[int]] = {}
    for module in modules:
        before, layer, after = re.split(r"\b(\d+)\b", module["name"], maxsplit=1)
        groups.setdefault((before, after, module["class"]), []).append(int(layer))
    for (before, after, class_name), layers in groups.items():
        yield before + "{" + _ranges_text(layers) + "}" + f"{after} ({class_name})"


def _ranges_text(numbers: list[int]) -> str:
    """`[0, 1, 2, 4]` gives `0-2,4`."""
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    ranges = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
    return ",".join(ranges)


def _patch_origin(patch: dict[str, Any]) -> str:
    parts = [patch["plugin"]]
    if patch["template"]:
        parts.append(f"template {patch['template']}")
    if patch["device"]:
        parts.append(f"on {patch['device']} only")
    return ", ".join(parts)
