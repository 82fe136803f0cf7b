"""`spcore plugins`."""

import os
from typing import Annotated, Any

import typer

from spcore.cli.options import Json
from spcore.cli.output import guarding_stdout, print_json, print_table, say
from spcore.host.registry import ALLOW_LIST, Plugin, get_registry


def plugins(
    probe: Annotated[bool, typer.Option("--probe", help="Also ask each backend whether it is usable here.")] = False,
    as_json: Json = False,
) -> None:
    """List the installed plugins."""
    with guarding_stdout():
        listed = [_describe(plugin, probe) for plugin in get_registry().plugins]
    if as_json:
        print_json(listed)
    else:
        _print_result(listed)


def _print_result(listed: list[dict[str, Any]]) -> None:
    if listed:
        print_table(("Name", "Version", "Kind", "Hooks", "Covers"), [_row(plugin) for plugin in listed])
    else:
        say("No plugins are loaded. Install the one for your model, such as spcore-llama.")
    notes = []
    for plugin in listed:
        note = _note(plugin)
        if note is not None:
            notes.append(note)
    if ALLOW_LIST in os.environ:
        notes.append(f"{ALLOW_LIST}={os.environ[ALLOW_LIST]} is set, so no other plugin is loaded.")
    if notes:
        say()
        say("\n".join(notes))


def _describe(plugin: Plugin, probe: bool) -> dict[str, Any]:
    described: dict[str, Any] = {
        "name": plugin.name,
        "version": plugin.version,
        "entry_point": plugin.entry,
        "summary": plugin.summary,
        "kind": plugin.kind,
        "models": list(plugin.examples),
        "hooks": list(plugin.hooks),
        "error": plugin.error,
    }
    if probe and "spcore_kernel" in plugin.hooks:
        reason = _why_idle(plugin)
        described |= {"usable": reason is None, "reason": reason}
    return described


def _why_idle(plugin: Plugin) -> str | None:
    """What the backend's `probe()` says against this machine. A backend without one counts as usable."""
    try:
        reason = plugin.target.probe() if hasattr(plugin.target, "probe") else None
    except (Exception, SystemExit) as error:
        return f"its probe failed with {type(error).__name__}: {error}"
    return None if reason is None else str(reason)


def _row(plugin: dict[str, Any]) -> tuple[str, ...]:
    hooks = ", ".join(hook.removeprefix("spcore_") for hook in plugin["hooks"])
    covers = ", ".join(plugin["models"]) or plugin["summary"]
    return plugin["name"], plugin["version"], plugin["kind"] or "broken", hooks, covers


def _note(plugin: dict[str, Any]) -> str | None:
    if plugin["error"]:
        return f"{plugin['name']} did not load: {plugin['error']}"
    if "usable" not in plugin:
        return None
    if plugin["usable"]:
        return f"{plugin['name']} is usable here."
    return f"{plugin['name']} is idle: {plugin['reason']}"
