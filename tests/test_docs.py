"""The docs say what the code does."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import spcore
import spcore.testing
from spcore.host import hookspecs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("plugins/*/README.md"))]
HOOKS = (ROOT / "docs/plugins/hooks.md").read_text()


def test_each_hook_is_documented_with_its_signature():
    hooks = {name: hook for name, hook in vars(hookspecs).items() if name.startswith("spcore_")}
    signatures = [f"{name}({', '.join(inspect.signature(hook).parameters)})" for name, hook in hooks.items()]
    assert re.findall(r"^## `(.+)`$", HOOKS, re.M) == signatures and len(signatures) == 4


def table(name):
    rows = re.search(rf"^\| `{re.escape(name)}` \w+ \|.*\n.*\n((?:\|.*\n)+)", HOOKS, re.M)[1].splitlines()
    return [entry for row in rows for entry in re.findall(r"`(\w+)(?:\((.*?)\))?`", row.split("|")[1])]


@pytest.mark.parametrize(
    "name", ["Tower", "Wrap", "Forward", "Shard", "Layout", "LayerCache", "Kernel", "spcore.testing"]
)
def test_documented_members_exist_with_these_parameters(name):
    owner = spcore.testing if name == "spcore.testing" else getattr(spcore, name)
    for member, parameters in table(name):
        if parameters:
            actual = [p for p in inspect.signature(getattr(owner, member)).parameters if p in parameters.split(", ")]
            assert actual == parameters.split(", "), member
        else:
            assert hasattr(owner, member) or re.search(rf"(self\.|^    ){member}\b", inspect.getsource(owner), re.M), (
                member
            )


def test_every_field_of_a_tower_and_option_of_parallelize_is_documented():
    assert {member for member, _ in table("Tower")} == {field.name for field in dataclasses.fields(spcore.Tower)}
    guide = (ROOT / "docs/using/guide.md").read_text()
    assert [
        name for name in list(inspect.signature(spcore.parallelize).parameters)[1:] if f"`{name}`" not in guide
    ] == []


def test_every_public_name_imports_and_is_documented():
    text = "\n".join(page.read_text() for page in PAGES)
    for module in (spcore, spcore.testing):
        assert all(getattr(module, name) is not None for name in module.__all__)
        assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", text)] == []


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        links = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
        assert [link for link in links if not (page.parent / link).exists()] == [], page
    readme = PAGES[0].read_text()
    assert [page.name for page in ROOT.glob("docs/**/*.md") if str(page.relative_to(ROOT)) not in readme] == []
