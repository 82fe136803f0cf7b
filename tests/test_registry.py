"""Discovery, with toy distributions laid out as an installer leaves them."""

import logging
import sys
from types import SimpleNamespace

import pytest

import spcore
from spcore import PluginError
from spcore.host import registry

WORKING = "import spcore\n@spcore.hookimpl\ndef spcore_wrap(tower):\n    return __name__\n"
CORE = f"spcore=={spcore.__version__}"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Only what a test installs is found: the path keeps no other distribution in sight."""
    folders = []
    find = registry.importlib_metadata.distributions
    monkeypatch.setattr(registry.importlib_metadata, "distributions", lambda: find(path=folders))
    monkeypatch.setattr(registry, "_registry", None)
    monkeypatch.delenv(registry.ALLOW_LIST, raising=False)

    def write(name, source=WORKING, *, entry=None, requires=CORE, version="1.2"):
        folder = tmp_path / str(len(folders))
        info = folder / f"toy_{name}-{version}.dist-info"
        info.mkdir(parents=True)
        metadata = f"Metadata-Version: 2.1\nName: toy-{name}\nVersion: {version}\nRequires-Dist: {requires}\n"
        (info / "METADATA").write_text(metadata)
        (info / "entry_points.txt").write_text(f"[spcore]\n{entry or name} = toy_{name}\n")
        (folder / f"toy_{name}.py").write_text(source)
        folders.append(str(folder))
        monkeypatch.syspath_prepend(folder)
        return info

    yield write
    for name in [name for name in sys.modules if name.startswith("toy_")]:
        del sys.modules[name]


def answers():
    return [answer for _, answer in registry.get_registry().answers("spcore_wrap", tower=None)]


def errors():
    return {plugin.name: plugin.error for plugin in registry.get_registry().broken}


def in_process(answer, **options):
    return SimpleNamespace(spcore_wrap=spcore.hookimpl(**options)(lambda tower: answer))


def test_a_plugin_is_described_by_its_distribution(install):
    install("a", WORKING + "examples = {'toy': spcore.Example()}")
    (plugin,) = registry.get_registry().plugins
    assert (plugin.name, plugin.entry, plugin.version, plugin.error) == ("toy-a", "a", "1.2", None)
    assert (plugin.kind, plugin.hooks, list(plugin.examples)) == ("family", ("spcore_wrap",), ["toy"])


def test_the_order_is_fixed(install):
    for name in "dacb":
        install(name)
    spcore.register_plugin(in_process("last", trylast=True), "aa")
    spcore.register_plugin(in_process("mine"), "y")
    spcore.register_plugin(in_process("first", tryfirst=True), "z")
    assert answers() == ["first", "mine", "toy_a", "toy_b", "toy_c", "toy_d", "last"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import absent_driver", "ModuleNotFoundError: No module named 'absent_driver'"),
        ("def (", "SyntaxError"),
        ("raise SystemExit('no licence')", "SystemExit: no licence"),
        (WORKING + "@spcore.hookimpl\ndef spcore_detcet(model): ...", "unknown hook 'spcore_detcet'"),
        (WORKING.replace("(tower)", "(towr)"), "towr"),
        (WORKING.replace("@spcore.hookimpl\n", ""), "mark its functions with @spcore.hookimpl"),
        (WORKING.replace("hookimpl", "hookimpl(wrapper=True)").replace("return", "yield"), "cannot be wrapped"),
        (WORKING + "examples = ['toy']", "`examples` must be a dict"),
    ],
    ids=["import", "syntax", "exit", "misspelt hook", "misspelt argument", "no hooks", "wrapper", "examples"],
)
def test_a_broken_plugin_is_named_and_harms_no_other(install, caplog, source, message):
    install("a")
    install("b", source)
    install("c")
    assert answers() == ["toy_a", "toy_c"]
    assert list(errors()) == ["toy-b"] and message in errors()["toy-b"]
    (record,) = caplog.records
    assert (record.levelno, record.fields["event"], record.fields["plugin"]) == (
        logging.WARNING,
        "plugin_broken",
        "toy-b",
    )


@pytest.mark.parametrize("damage", ["entry_points.txt", "METADATA"])
def test_damaged_metadata_harms_no_other(install, damage):
    info = install("a")
    install("b")
    (info / damage).write_text("[spcore]\nno equals sign\n") if damage != "METADATA" else (info / damage).unlink()
    assert answers() == ["toy_b"]
    (error,) = errors().values()
    assert "metadata is damaged" in error


def test_a_duplicate_name_loads_neither(install):
    install("a", entry="same")
    install("b", entry="same")
    install("c")
    assert answers() == ["toy_c"] and list(errors()) == ["toy-a", "toy-b"]
    assert all("duplicate plugin name 'same' in toy-a and toy-b" in error for error in errors().values())


def test_the_allow_list_settles_a_duplicate(install, monkeypatch):
    install("a", entry="same")
    install("b", entry="same")
    monkeypatch.setenv(registry.ALLOW_LIST, "toy-b")
    assert answers() == ["toy_b"] and not errors()


def test_one_distribution_twice_on_the_path_is_no_duplicate(install):
    install("a", version="2.0")
    install("a", version="1.0")
    assert [(plugin.version, plugin.error) for plugin in registry.get_registry().plugins] == [("2.0", None)]


def test_a_plugin_for_another_core_is_not_imported(install):
    install("a", requires="spcore>=99")
    assert errors() == {
        "toy-a": f"it needs spcore>=99, but spcore {spcore.__version__} is installed; install matching versions"
    }
    assert "toy_a" not in sys.modules


@pytest.mark.parametrize(
    ("allowed", "loaded"), [("c, TOY_A", ["toy_a", "toy_c"]), ("b,", ["toy_b"]), ("", [])], ids=repr
)
def test_the_allow_list_imports_nothing_else(install, monkeypatch, allowed, loaded):
    for name in "abc":
        install(name)
    monkeypatch.setenv(registry.ALLOW_LIST, allowed)
    assert answers() == loaded == sorted(name for name in sys.modules if name.startswith("toy_"))
    assert not errors()


def test_a_typo_in_the_allow_list_is_reported(install, monkeypatch):
    install("llama")
    monkeypatch.setenv(registry.ALLOW_LIST, "lama")
    assert errors() == {"lama": "named in SPCORE_PLUGINS but not installed"}


def test_an_interrupted_discovery_starts_again(install):
    install("a")
    install(
        "b", "import sys\nif not vars(sys.modules['toy_a']).pop('retry', False): raise KeyboardInterrupt\n" + WORKING
    )
    with pytest.raises(KeyboardInterrupt):
        registry.get_registry()
    sys.modules["toy_a"].retry = True
    assert answers() == ["toy_a", "toy_b"]


def test_a_failing_hook_names_its_plugin(install):
    install("a", WORKING.replace("__name__", "1 / 0"))
    with pytest.raises(PluginError, match=r"toy-a failed in spcore_wrap: ZeroDivisionError.*SPCORE_PLUGINS"):
        answers()


def test_an_unknown_model_names_the_broken_plugin(install):
    from torch import nn

    install("a", "import absent_driver")
    with pytest.raises(
        spcore.UnsupportedModelError, match=r"No plugin knows Linear.*toy-a did not load.*absent_driver"
    ):
        spcore.detect(nn.Linear(1, 1))


def test_registering_and_unregistering(install):
    install("a")
    spcore.register_plugin(in_process("mine"), "mine")
    assert answers() == ["mine", "toy_a"]
    spcore.unregister_plugin("toy-a")
    assert answers() == ["mine"]
    spcore.unregister_plugin("mine")
    assert answers() == []
    with pytest.raises(PluginError, match="No plugin is called 'mine'"):
        spcore.unregister_plugin("mine")


@pytest.mark.parametrize(
    ("plugin", "name", "message"),
    [
        (in_process("again"), "toy_a", "already registered"),
        (object(), "mine", "implements no hook"),
        (SimpleNamespace, "mine", "give an instance"),
        (SimpleNamespace(spcore_warp=spcore.hookimpl(lambda tower: None)), "mine", "unknown hook 'spcore_warp'"),
    ],
)
def test_a_refused_registration_changes_nothing(install, plugin, name, message):
    install("a")
    with pytest.raises(PluginError, match=message):
        spcore.register_plugin(plugin, name)
    spcore.register_plugin(in_process("mine"), "mine")
    assert answers() == ["mine", "toy_a"]
