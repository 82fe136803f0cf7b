"""`spcore inspect`."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from spcore.cli.output import Json, Model, guarding_stdout, print_json, print_table, say


def inspect(model: Model, as_json: Json = False) -> None:
    """Show which parts of a model would be split.

    It lists the towers, attention modules, projectors and patches, from the config alone.
    """
    with guarding_stdout():
        from spcore.cli.models import find_source

        found = {"model": model, **_describe(find_source(model).skeleton())}
    if as_json:
        print_json(found)
        return
    say(f"{model}: {found['class']}, model type {found['model_type']}, {found['parameters']:,} parameters")
    for tower in found["towers"]:
        say(f"\n{tower['kind'].capitalize()} tower {tower['name'] or tower['class']}", style="bold")
        print_table(("", ""), ((f"  {label}", value) for label, value in _tower_rows(tower)))
    for projector in found["projectors"]:
        say(f"\nProjector {projector['name']}", style="bold")
        rows = [("  plugin", projector["plugin"]), ("  class", projector["class"])]
        print_table(("", ""), [*rows, ("  runs on", "the shard" if projector["split"] else "all tokens")])
    say("\nPatches" if found["patches"] else "\nNo patches", style="bold")
    if found["patches"]:
        print_table(("", ""), ((f"  {patch['target']}", _patch_origin(patch)) for patch in found["patches"]))


def _describe(model: Any) -> dict[str, Any]:
    from spcore.model.discovery.detect import detect

    found = detect(model)
    towers = [
        {
            "name": tower.name,
            "class": type(tower.module).__name__,
            "kind": tower.kind,
            "plugin": tower.plugin,
            "fallback": tower.fallback,
            "replicated": tower.replicated,
            "layers": len(found.layers(tower)),
            "attention": [{"name": n, "class": type(m).__name__} for n, m in found.attention_modules(tower)],
            "class_token": tower.class_token,
            "tokenwise": list(tower.tokenwise),
            "merge": tower.merge,
            "note": tower.note,
        }
        for tower in found.towers
    ]
    on_shard = [model.get_submodule(f"{t.name}.{path}".lstrip(".")) for t in found.towers for path in t.tokenwise]
    projectors = [
        {
            "name": projector.name,
            "class": type(module := model.get_submodule(projector.name)).__name__,
            "plugin": projector.plugin,
            "split": projector.tokenwise or module in on_shard,
        }
        for projector in found.projectors
    ]
    patches = dict.fromkeys((p.path, p.plugin, p.template or None, p.device) for p in found.patches)
    return {
        "class": type(model).__name__,
        "model_type": model.config.model_type,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "towers": towers,
        "projectors": projectors,
        "patches": [dict(zip(("target", "plugin", "template", "device"), patch, strict=True)) for patch in patches],
    }


def _tower_rows(tower: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "plugin", tower["plugin"] + (" (a fallback: parallelize tests the layers first)" * tower["fallback"])
    yield "class", tower["class"]
    yield "layers", f"{tower['layers']}, {'run whole on every rank' if tower['replicated'] else 'split'}"
    for line in _grouped(tower["attention"]):
        yield "attention", line
    if tower["kind"] == "vision" or tower["class_token"]:
        yield "class token", "yes" if tower["class_token"] else "no"
    if tower["tokenwise"]:
        merge = f" (cut at multiples of {tower['merge']} tokens)" if tower["merge"] > 1 else ""
        yield "also split", ", ".join(tower["tokenwise"]) + merge
    if tower["note"]:
        yield "note", tower["note"]


def _grouped(modules: Iterable[dict[str, str]]) -> Iterator[str]:
    """One line for the modules that differ only in their layer, as in `layers.{0-2,4}.self_attn (Attention)`."""
    groups: dict[tuple[str, str, str], list[int]] = {}
    for module in modules:
        before, index, after = re.split(r"\b(\d+)\b", module["name"], maxsplit=1)
        groups.setdefault((before, after, module["class"]), []).append(int(index))
    for (before, after, cls), indices in groups.items():
        starts, stops = ([i for i in indices if i + step not in indices] for step in (-1, 1))
        ranges = ",".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, stops, strict=True))
        yield f"{before}{{{ranges}}}{after} ({cls})"


def _patch_origin(patch: dict[str, Any]) -> str:
    template = f", template {patch['template']}" if patch["template"] else ""
    return patch["plugin"] + template + (f", on {patch['device']} only" if patch["device"] else "")
