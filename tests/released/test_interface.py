"""Code that was written for a release still finds its names, signatures and flags."""

import runpy
from pathlib import Path

import pytest

import spcore
from spcore.cli import app

HERE = Path(__file__).parent
PLUGINS = HERE.parents[1] / "plugins"
INTERFACE = runpy.run_path(str(HERE / "interface.py"))
describe, find_breaks, read = INTERFACE["describe"], INTERFACE["find_breaks"], INTERFACE["read"]


@pytest.mark.parametrize("snapshot", sorted(HERE.glob("*.txt")), ids=lambda path: path.stem)
def test_the_released_interface_still_holds(snapshot):
    breaks = find_breaks(read(snapshot), describe(PLUGINS))
    assert not breaks, "\n".join(breaks)


def test_breaks_in_the_real_package_are_found(monkeypatch):
    monkeypatch.setattr(spcore, "restore", lambda module: module)
    monkeypatch.delattr(spcore.Mask, "with_bias")
    monkeypatch.delitem(pytest.importorskip("spcore_llama").examples, "phi3")
    commands = [command for command in app.registered_commands if command.callback.__name__ != "plugins"]
    monkeypatch.setattr(app, "registered_commands", commands)
    breaks = find_breaks(read(HERE / "0.1.0.txt"), describe(PLUGINS))
    assert {
        "spcore.restore was (model), and is now (module)",
        "spcore.Mask.with_bias is gone",
        "spcore_llama.examples['phi3'] is gone",
        "$ spcore plugins --json is gone",
    } <= set(breaks)


@pytest.mark.parametrize(
    ("before", "now", "is_break"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)", False),
        ("(a, b)", "(a, b=1)", False),
        ("(a, *, b=1, c=2)", "(a, *, c=2, b=1)", False),
        ("(a, *, b=1)", "(a, b=1)", False),
        ("(a, b=1)", "(a)", True),
        ("(a, b=1)", "(a, c=1)", True),
        ("(a, b=1)", "(a, b=2)", True),
        ("(a, b=None)", "(a, b)", True),
        ("(a, b=1)", "(a, *, b=1)", True),
        ("(a, b=1)", "(a, /, b=1)", True),
        ("(a, b=1)", "(a, c=2, b=1)", True),
        ("(a, *, b=1)", "(a)", True),
        ("(a)", "(a, *, b)", True),
        ("(a, **options)", "(a)", True),
        ("(a, *rest)", "(a, b=1, *rest)", True),
        ("attribute", "(self)", True),
        ("option, default 2", "option, default 4", True),
    ],
)
def test_only_additions_are_allowed(before, now, is_break):
    assert bool(find_breaks({"name": before}, {"name": now, "added": "attribute"})) == is_break
