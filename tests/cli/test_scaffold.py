import importlib
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import spcore
from spcore.host.registry import get_registry

FOLLOWER = runpy.run_path(str(Path(__file__).parents[2] / ".ci" / "tutorial.py"))


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch, only_plugins):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    only_plugins("llama")
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def load(monkeypatch):
    """Register a scaffolded package by its entry point. CI installs one for real, as it follows the tutorial."""

    def register(folder):
        project = tomllib.loads(Path(folder, "pyproject.toml").read_text())["project"]
        ((entry, module),) = project["entry-points"]["spcore"].items()
        monkeypatch.syspath_prepend(Path(folder).resolve())
        spcore.register_plugin(importlib.import_module(module), entry)
        return sys.modules[module]

    return register


def run_its_test(folder):
    (path,) = Path(folder).glob("tests/test_*.py")
    (test,) = (value for name, value in runpy.run_path(str(path)).items() if name.startswith("test_"))
    test()


def assert_tidy(folder):
    for command in (["format", "--diff"], ["check", "--select=E,F"]):
        subprocess.run([sys.executable, "-m", "ruff", *command, "--isolated", "--line-length=120", folder], check=True)


@pytest.mark.slow
def test_a_family_passes_its_own_test(report, load):
    written = report("new-plugin olmo2 --model-type olmo2")
    assert written["name"] == "spcore-olmo2" and not written["notes"]
    source = Path("spcore-olmo2/spcore_olmo2/__init__.py").read_text()
    assert len(source.splitlines()) < 30
    shown = next(text for language, path, text in FOLLOWER["blocks"]() if language == "python" and path is None)
    assert set(shown.splitlines()) <= set(source.splitlines())
    assert_tidy("spcore-olmo2")
    load("spcore-olmo2")
    run_its_test("spcore-olmo2")


@pytest.mark.slow
def test_a_backend_passes_its_own_test_and_runs_a_model(report, load):
    assert report("new-plugin Spcore_My.Chip --backend")["name"] == "spcore-my-chip"
    assert_tidy("spcore-my-chip")
    assert load("spcore-my-chip").probe() is None
    run_its_test("spcore-my-chip")
    assert "kernel my-chip" in report("check mistral --backend my-chip")["plan"]


@pytest.mark.parametrize(
    ("model_type", "tower"),
    [
        ("gpt2", {"layers": "h", "tokenwise": ("ln_f",), "kind": "text"}),
        ("opt", {"layers": "layers", "tokenwise": ("final_layer_norm",)}),
        ("deit", {"kind": "vision", "class_token": True}),
    ],
)
def test_the_declaration_follows_the_model_class(report, load, model_type, tower):
    report(f"new-plugin x --model-type {model_type}")
    assert_tidy("spcore-x")
    load("spcore-x")
    model = spcore.testing.example_model(model_type)
    (found,) = spcore.detect(model).towers
    assert {name: getattr(found, name) for name in tower} == tower
    assert spcore.testing.run_step(model, spcore.testing.example_batch(model), backward=False).outputs


def test_what_is_left_to_do_is_said(report):
    (note,) = report("new-plugin a --model-type mamba")["notes"]
    assert note.startswith("MambaMixer mixes tokens without")
    (note,) = report("new-plugin b --model-type mistral3")["notes"]
    assert note.startswith("MistralModel is left to spcore-llama")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("x", "either --model-type"),
        ("x --backend --model-type olmo2", "either --model-type"),
        ("x --model-type olmo22", "Did you mean olmo2?"),
        ("x --model-type mistral", "spcore-llama already covers mistral"),
        ("x --model-type resnet", "no list of layers"),
        ("../x --backend", "cannot name a package"),
        ("'two words' --backend", "cannot name a package"),
        ("llama --backend", "belongs to spcore-llama"),
        ("portable --backend", "the core's own kernel"),
    ],
)
def test_a_refusal_writes_nothing(refusal, tmp_path, options, message):
    assert message in refusal(f"new-plugin {options}")
    assert not list(tmp_path.iterdir())


def test_an_existing_folder_is_kept(refusal):
    Path("spcore-x").mkdir()
    assert "already exists" in refusal("new-plugin x --backend")
    assert not list(Path("spcore-x").iterdir())


def test_the_tutorials_token_mixer(capsys):
    for _, path, text in FOLLOWER["blocks"]():
        if path is not None:
            Path(path).write_text(text)
    importlib.invalidate_caches()
    script = runpy.run_path("check_convnet.py", run_name="__main__")
    assert "exact and split" in capsys.readouterr().out

    spcore.unregister_plugin("convnet")
    del script["ConvNetPlugin"].spcore_patch
    spcore.register_plugin(script["ConvNetPlugin"](), "convnet")
    assert get_registry().plugins[-1].hooks == ("spcore_detect",)
    with pytest.raises(spcore.UnsupportedModelError):
        spcore.testing.check_family(script["ConvNet"](), {"tokens": script["torch"].zeros(1, 9).long()}, ranks=2)
