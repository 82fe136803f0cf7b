import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

import spcore


def backend(**attributes):
    return SimpleNamespace(spcore_kernel=spcore.hookimpl(lambda config: None), **attributes)


def test_each_plugin_is_described(report, only_plugins):
    only_plugins("llama", "spcore-npu")
    llama, npu = report("plugins")
    assert (llama["name"], llama["version"]) == ("spcore-llama", spcore.__version__)
    assert (llama["kind"], llama["error"]) == ("family", None)
    assert "mistral" in llama["models"] and "spcore_detect" in llama["hooks"]
    assert (npu["name"], npu["kind"], npu["models"]) == ("spcore-npu", "backend", [])
    assert "usable" not in npu


def test_the_table_has_a_line_for_each_plugin_and_explains_errors(cli, only_plugins):
    only_plugins("llama", "absent")
    lines = cli("plugins").stdout.splitlines()
    assert any(
        line.split()[:3] == ["spcore-llama", spcore.__version__, "family"] and "gpt_neox" in line for line in lines
    )
    assert "absent did not load: named in SPCORE_PLUGINS but not installed" in lines
    assert "SPCORE_PLUGINS=llama,absent is set, so no other plugin is loaded." in lines


def test_no_plugins(cli, report, only_plugins):
    only_plugins()
    assert report("plugins") == []
    assert "No plugins are loaded" in cli("plugins").stdout


def test_probing_says_why_a_backend_is_idle(cli, report, only_plugins):
    only_plugins()
    spcore.register_plugin(backend(probe=lambda: print("chatter")), "ready")
    spcore.register_plugin(backend(), "silent")
    spcore.register_plugin(backend(probe=lambda: "no [red]driver"), "idle")
    spcore.register_plugin(backend(probe=lambda: 1 / 0), "failing")
    assert [(plugin["usable"], plugin["reason"]) for plugin in report("plugins --probe")] == [
        (True, None),
        (True, None),
        (False, "no [red]driver"),
        (False, "its probe failed with ZeroDivisionError: division by zero"),
    ]
    assert "idle is idle: no [red]driver" in cli("plugins --probe").stdout


@pytest.mark.parametrize(
    ("arguments", "status"), [(["plugins", "--json"], 0), (["plugin"], 2), (["check", "--help"], 0)], ids=str
)
def test_listing_help_and_typos_import_no_torch(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "spcore", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status and "Traceback" not in result.stderr
    assert "spcore.host.registry" in imported and not imported & {"torch", "transformers", "numpy", "matplotlib"}
    if "--json" in arguments:
        assert not [plugin for plugin in json.loads(result.stdout) if plugin["error"]]


def test_version(cli):
    assert cli("--version").stdout == f"spcore {spcore.__version__}\n"
