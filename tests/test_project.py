"""The lists and the metadata that are kept by hand, or generated, agree with the tree."""

import re
import runpy
import tomllib
from pathlib import Path

import pytest
import typer.main
from packaging.requirements import Requirement

import spcore
from spcore.cli import app

ROOT = Path(__file__).parents[1]
PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))


def settings(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())


def requirements(folder):
    return {(found := Requirement(line)).name: found for line in settings(folder)["project"]["dependencies"]}


def test_the_catalog_is_current():
    rendered = runpy.run_path(str(ROOT / ".ci" / "catalog.py"))["render"]()
    assert (ROOT / "spcore" / "host" / "catalog.py").read_text() == rendered, "Run `make catalog`."


def test_the_development_requirements_list_every_plugin():
    listed = re.findall(r"^-e \./plugins/(\S+)$", (ROOT / "requirements-dev.txt").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(folder.name for folder in PLUGINS)


def test_the_version_is_stated_alike():
    assert settings(ROOT)["project"]["version"] == spcore.__version__


def test_ci_tries_the_oldest_supported_transformers():
    (floor,) = (spec.version for spec in requirements(ROOT)["transformers"].specifier if spec.operator == ">=")
    assert f"transformers=={floor}.0" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("folder", PLUGINS, ids=lambda folder: folder.name)
def test_a_plugin_is_a_whole_package(folder):
    package = folder / folder.name.replace("-", "_")
    assert settings(folder)["project"]["name"] == folder.name
    assert (package / "py.typed").exists() and (folder / "README.md").exists() and list(folder.glob("tests/test_*.py"))
    needed = requirements(folder)
    assert spcore.__version__ in needed["spcore"].specifier
    source = "".join(path.read_text() for path in package.rglob("*.py"))
    imported = {
        name.replace("_", "-") for name in re.findall(r"^\s*(?:from|import) (spcore_\w+)", source, re.MULTILINE)
    }
    assert imported - {folder.name} <= needed.keys(), "It imports a sibling that it does not depend on."
    siblings = {name for name in needed if name.startswith("spcore")}
    assert siblings <= settings(ROOT)["tool"]["uv"]["sources"].keys(), "uv would look for a sibling on the index."


@pytest.mark.parametrize("folder", [ROOT, *PLUGINS], ids=["spcore", *(folder.name for folder in PLUGINS)])
def test_a_package_can_be_searched_for(folder):
    project = settings(folder)["project"]
    assert {"sequence-parallelism", "context-parallelism"} <= set(project["keywords"])
    assert "Topic :: Scientific/Engineering :: Artificial Intelligence" in project["classifiers"]


def test_every_command_and_option_is_documented():
    page = (ROOT / "docs" / "reference" / "cli.md").read_text()
    for name, command in typer.main.get_command(app).commands.items():
        section = page.partition(f"## `spcore {name}`")[2].partition("\n## ")[0]
        if "(#options-of-plan-and-bench)" in section:
            section += page.partition("## Options of `plan` and `bench`")[2].partition("\n## ")[0]
        options = [option for parameter in command.params for option in parameter.opts if option.startswith("--")]
        assert section and "--json" in options, name
        assert not [option for option in options if option != "--json" and option not in section], name
