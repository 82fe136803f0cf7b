"""The docs say what the code does, and their code runs."""

import importlib
import inspect
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import spcore_train
import torch
from torch import nn

import spcore
import spcore.testing
from spcore.host import hookspecs, registry

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
README = ROOT / "README.md"
MANUAL = sorted(DOCS.glob("**/*.md"))
PLUGIN_READMES = sorted(ROOT.glob("plugins/*/README.md"))
PAGES = [README, *MANUAL, *PLUGIN_READMES]
PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (spcore, spcore.testing, spcore_train)
    for name in package.__all__
}


def write_files(page, folder):
    """Save each block of the page that has a `title` as a file of that name."""
    for name, code in re.findall(r'^```python title="([^"]+)"\n(.*?)^```$', page.read_text(), re.M | re.S):
        (folder / name).write_text(code)


def links(page):
    """The page's relative links, as pairs of a path and an anchor. Either may be empty."""
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())


# The pages' code


@pytest.mark.slow
def test_the_readmes_script_runs_with_the_plugins_that_it_installs(tmp_path):
    text = README.read_text()
    write_files(README, tmp_path)
    plugins = re.findall(r"\./plugins/(\S+)", re.search(r"^pip install .*", text, re.M)[0])
    assert "spcore-generic" in plugins
    arguments = re.search(r"^torchrun (.*)", text, re.M)[1].split()
    # A free port, since tests run side by side.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "SPCORE_PLUGINS": ",".join(plugins), "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}

    result = subprocess.run([*torchrun, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr[-4000:]
    assert "runs_whole" not in result.stderr
    losses = re.findall(r"split loss (\d+\.\d{4}), unsplit loss (\d+\.\d{4})", result.stdout)
    assert len(losses) == 2
    for split, unsplit in losses:
        assert float(split) == pytest.approx(float(unsplit), rel=1e-4)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An importable folder for a page's files, and a registry without plugins."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(registry.ALLOW_LIST, "")
    monkeypatch.setattr(registry, "_registry", None)
    yield tmp_path
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def test_the_tutorials_step_on_caches_and_packing(scratch, capsys):
    write_files(DOCS / "plugins/tutorial.md", scratch)
    importlib.invalidate_caches()
    runpy.run_path(str(scratch / "check_lfm2.py"), run_name="__main__")
    assert "exact and split" in capsys.readouterr().out


class DecayingSum(nn.Module):
    """The mixer that `split_decay.py` splits."""

    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.tensor([0.5, 0.7, 0.9]))

    def forward(self, values):
        out, _ = importlib.import_module("split_decay").decaying_sum(values.unflatten(-1, (3, -1)), self.decay)
        return out.flatten(2)


class DecayNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 6)
        self.layers = nn.ModuleList(nn.Sequential(DecayingSum(), nn.Linear(6, 6)) for _ in range(2))

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden


class DecayPlugin:
    def __init__(self, file):
        self.file = file

    @spcore.hookimpl
    def spcore_detect(self, model):
        return [spcore.Tower(module=model, attention=("0",))]

    @spcore.hookimpl
    def spcore_patch(self, tower):
        return [spcore.Patch((DecayingSum, "forward"), f"{self.file}:forward")]


@pytest.mark.parametrize("file", ["split_decay", "hand_over_decay"])
def test_the_examples_of_a_recurrence(file, scratch):
    write_files(DOCS / "plugins/token-mixers.md", scratch)
    importlib.invalidate_caches()
    spcore.register_plugin(DecayPlugin(file), "decay")
    spcore.testing.check_family(DecayNet(), {"tokens": torch.randint(20, (1, 17))}, ranks=2, strategies=["ring"])


@pytest.mark.timeout(60)
def test_the_example_of_a_patch(scratch):
    write_files(DOCS / "plugins/patches.md", scratch)
    importlib.invalidate_caches()
    spcore.register_plugin(importlib.import_module("mlp_plugin"), "mlp")
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    example = spcore.Example(config={**sizes, "num_attention_heads": 2, "num_key_value_heads": 2, "eos_token_id": 2})
    olmo2, granite = (spcore.testing.example_model(name, example=example) for name in ("olmo2", "granite"))
    assert [patch.template for model in (olmo2, granite) for patch in spcore.detect(model).patches] == ["halves", ""]
    spcore.testing.check_generation(olmo2, ranks=2, new_tokens=2)


# Names in the pages


def test_each_hook_is_documented_with_its_signature():
    hooks = {name: hook for name, hook in vars(hookspecs).items() if name.startswith("spcore_")}
    signatures = [f"{name}({', '.join(inspect.signature(hook).parameters)})" for name, hook in hooks.items()]
    headings = re.findall(r"^## `(.+)`$", (DOCS / "plugins/hooks.md").read_text(), re.M)
    assert headings == signatures and len(signatures) == 4


def test_the_guide_has_every_option_of_parallelize():
    guide = (DOCS / "using/guide.md").read_text()
    options = list(inspect.signature(spcore.parallelize).parameters)[1:]
    assert [name for name in options if f"`{name}`" not in guide] == []


def test_the_public_names_that_pages_use_exist():
    loggers = {"spcore.backends", "spcore.trial"}
    for page in PAGES:
        if page.name == "architecture.md":  # it names modules
            continue
        names = set(re.findall(r"(?<![\w./-])(?:spcore\.testing|spcore_train|spcore)\.\w+", page.read_text()))
        assert names - PUBLIC.keys() - loggers - {"spcore.testing"} == set(), page


def test_the_members_that_pages_use_exist_with_these_parameters():
    owners = {"shard": spcore.Shard, "layout": spcore.Layout, "cache": spcore.LayerCache}
    uses = re.findall(r"`(shard|layout|cache)\.(\w+)(?:\((.*?)\))?", (DOCS / "plugins/token-mixers.md").read_text())
    assert uses
    for variable, member, arguments in uses:
        owner = owners[variable]
        if arguments:
            written = arguments.replace("*", "").split(", ")
            assert list(inspect.signature(getattr(owner, member)).parameters)[1 : 1 + len(written)] == written
        else:
            assert hasattr(owner, member) or re.search(rf"self\.{member}\b", inspect.getsource(owner)), member


def test_the_contributors_map_names_paths_and_targets_that_exist():
    text = (DOCS / "contributing/developing.md").read_text()
    paths = re.findall(r"`((?:spcore|tests|plugins|docs)/[\w./-]+)`", text)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
    targets = re.findall(r"^([a-z-]+):.*## ", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"`make ([a-z-]+)", text)) <= set(targets)


# The site


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The built API reference: the HTML of each entry, by its full name."""
    site = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", site]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    entries = {}
    for page in site.glob("reference/api/*.html"):
        article = page.read_text().partition("</article>")[0]
        entries.update(re.findall(r'<h3 id="([\w.]+)"(.*?)(?=<h[23] |\Z)', article, re.S))
    return entries


def test_the_api_reference_describes_every_public_name(reference):
    assert sorted(reference) == sorted(PUBLIC)
    assert [name for name, html in reference.items() if "<p>" not in html] == [], "These have no docstring."


def shows(html, member):
    """Whether a class's entry has a heading for the member, or a row in one of its tables."""
    return bool(re.search(rf'<h4 id="[\w.]+\.{member}"|<td>\s*<code>(<[^>]+>)*{member}<', html))


def test_the_api_reference_shows_the_released_members_and_no_internal_ones(reference):
    released = (ROOT / "tests/released/0.1.0.txt").read_text()
    members = re.findall(r"^(spcore(?:\.testing)?\.[A-Z]\w+)\.([a-z]\w*):", released, re.M)
    assert members and [f"{owner}.{member}" for owner, member in members if not shows(reference[owner], member)] == []
    internal = {
        "spcore.Shard": ["cut", "tower_pass", "given_mask", "in_layer", "mixed"],
        "spcore.Layout": ["everything", "merged"],
        "spcore.Mask": ["tiles", "nearest_config"],
        "spcore.Group": ["transfer", "all_to_all"],
    }
    for owner, names in internal.items():
        assert [name for name in names if shows(reference[owner], name)] == [], owner


# Links


def test_the_readme_links_to_every_page_and_to_nothing_else():
    """MkDocs checks the other pages' links, but does not see the README."""
    for path, anchor in links(README):
        assert (ROOT / path).exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    linked = {ROOT / path for path, _ in links(README)}
    linked |= {DOCS / "reference/api" / path for path, _ in links(DOCS / "reference/api/index.md")}
    assert [page for page in MANUAL if page not in linked] == []


@pytest.mark.parametrize("page", PLUGIN_READMES, ids=lambda page: page.parent.name)
def test_a_plugins_readme_has_no_link_that_is_dead_in_a_wheel(page):
    assert [path for path, _ in links(page) if path] == []
    assert [path for path in re.findall(r"`(docs/\S+)`", page.read_text()) if not (ROOT / path).exists()] == []


def from_an_index(text):
    """The packages of this project that the text's `pip install` commands would look for on an index."""
    found = []
    for arguments in re.findall(r"pip install ([^`\n]*)", text):
        words = shlex.split(arguments, comments=True)
        if "--no-index" not in words:
            found += [word for word in words if re.fullmatch(r"spcore[\w-]*([\[<>=~].*)?", word)]
    return found


def test_no_page_installs_these_packages_from_an_index():
    assert from_an_index("pip install 'spcore[plot]' spcore-generic") == ["spcore[plot]", "spcore-generic"]
    assert from_an_index("Run `pip install --find-links dist spcore>=0.1`.") == ["spcore>=0.1"]
    for page in [*PAGES, *ROOT.glob("spcore/cli/**/README.md.in"), *DOCS.glob("examples/*.py")]:
        assert from_an_index(page.read_text()) == [], page
