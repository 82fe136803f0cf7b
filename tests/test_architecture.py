"""docs/architecture.md leads through the code as it runs. import-linter checks the layers."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import torch

import spcore
from spcore.testing import example_batch, example_model, run_ranks

ROOT = Path(__file__).parents[1]
CORE = Path(spcore.__file__).parent
PAGE = (ROOT / "docs/architecture.md").read_text()
REFERENCE = r"`([\w/]+\.py::[\w.]+)`"


def section(title):
    return PAGE.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def steps(title):
    found = re.findall(rf"^\d+\. {REFERENCE}", section(title), re.MULTILINE)
    assert len(found) == len(re.findall(r"^\d+\. ", section(title), re.MULTILINE)) > 0
    return found


def functions_called(run):
    """The core's functions, named as the page does, in the order of their first calls."""
    codes = {}
    sys.setprofile(lambda frame, event, _: event == "call" and codes.setdefault(frame.f_code))
    try:
        run()
    finally:
        sys.setprofile(None)
    own = [code for code in codes if Path(code.co_filename).is_relative_to(CORE)]
    return [f"{Path(code.co_filename).relative_to(CORE)}::{code.co_qualname.replace('.<locals>', '')}" for code in own]


def test_the_steps_run_in_the_order_that_the_page_gives():
    def main():
        model = example_model("llama")
        batch = example_batch(model)
        runs = {
            "`parallelize`": lambda: spcore.parallelize(model, strategy="ring"),
            "One training step": lambda: model(**batch).loss.backward(),
            "One `generate`": lambda: model.eval().generate(torch.arange(3, 40)[None], max_new_tokens=3),
        }
        return {title: functions_called(run) for title, run in runs.items()}

    for by_section in run_ranks(main, 2):
        for title, called in by_section.items():
            assert [name for name in dict.fromkeys(called) if name in steps(title)] == steps(title)


def test_every_name_on_the_page_exists():
    for reference in re.findall(REFERENCE, PAGE):
        path, _, dotted = reference.partition("::")
        node = ast.parse((CORE / path).read_text())
        for name in dotted.split("."):
            node = next((child for child in node.body if getattr(child, "name", None) == name), None)
            assert node is not None, reference


def test_the_page_lists_the_folders_in_the_order_of_their_layers():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    folders = []
    for contract in (contract for contract in contracts if contract["type"] == "layers"):
        parent = ROOT / contract["containers"][0].replace(".", "/")
        folders += [name for layer in contract["layers"] for name in layer.split(" | ") if (parent / name).is_dir()]
    assert re.findall(r"^\| `(\w+)` \|", section("The folders"), re.MULTILINE) == folders


def test_no_folder_has_more_than_14_files():
    for package in CORE.rglob("__init__.py"):
        assert sum(path.is_file() for path in package.parent.iterdir()) <= 14, package.parent


def test_no_module_imports_a_facade():
    """A package's `__init__` imports its modules, so that would be a circle which import-linter does not look for."""
    for path in CORE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module in ("spcore", "spcore.testing", "spcore.cli"):
                package = CORE.parent / node.module.replace(".", "/")
                is_module = [
                    any(package.glob(f"{alias.name}.py")) or (package / alias.name).is_dir() for alias in node.names
                ]
                assert all(is_module) or path.name == "__main__.py", path
