"""The plugins of a release, unchanged, pass a sample of the conformance kit on today's core."""

import contextlib
import os
import shutil
import subprocess
import sys
import warnings
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import pytest
from flit_core import buildapi

import spcore

RELEASE = "0b771abceac4a261e76ba017e4429c32ed2a6742"
HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# The backends need the doubles of their ops, and the Trainer its fixtures, so these come from the release's own tests.
RELEASED_TESTS = [
    "plugins/spcore-cuda/tests/test_kernels.py::test_every_accepted_config_is_exact[doubles]",
    "plugins/spcore-cuda/tests/test_models.py::test_a_model_matches_stock[doubles-single_precision-qwen2]",
    "plugins/spcore-npu/tests/test_kernels.py::test_every_accepted_config_is_exact[double]",
    "plugins/spcore-npu/tests/test_models.py::test_a_model_matches_stock[double-qwen2_vl]",
    "plugins/spcore-train/tests/test_trainer.py::test_evaluate_and_predict_see_each_sample_once_in_order",
]


def export_release(folder):
    """Writes the release's plugins and test settings, but not its core, or skips where git cannot give them."""
    git = ["git", "-C", str(ROOT)]
    has_git = shutil.which("git") is not None and (ROOT / ".git").exists()
    if not has_git or subprocess.run([*git, "cat-file", "-e", RELEASE], capture_output=True).returncode != 0:
        reason = (
            f"SKIPPED: the released plugins were not checked, since this checkout lacks commit {RELEASE[:7]}. "
            "Run the test in a clone with its history; `git fetch --unshallow` completes a shallow one."
        )
        warnings.warn(reason, stacklevel=1)  # pytest prints warnings by default, but not the reasons for skips
        pytest.skip(reason)
    archive = subprocess.check_output([*git, "archive", RELEASE, "plugins", "conftest.py", "pyproject.toml"])
    subprocess.run(["tar", "-x", "-C", str(folder)], input=archive, check=True)


def install(plugin, site):
    """Unpacks the plugin's wheel, so that its entry points and its requirement on the core are the release's too."""
    with contextlib.chdir(plugin):
        wheel = buildapi.build_wheel(str(plugin))
    with zipfile.ZipFile(plugin / wheel) as archive:
        archive.extractall(site)


def released_entry_points(site):
    return [entry for found in distributions(path=[str(site)]) for entry in found.entry_points.select(group="spcore")]


@pytest.mark.slow
def test_the_released_plugins_pass_on_todays_core(tmp_path):
    export_release(tmp_path)
    site = tmp_path / "site"
    for plugin in sorted(tmp_path.glob("plugins/*")):
        install(plugin, site)
    shutil.copy(HERE / "plugin_sample.py", tmp_path / "test_sample.py")

    path = [str(site), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    variables = {"PYTHONPATH": os.pathsep.join(path), "RELEASED_PLUGINS": str(site), "TODAYS_CORE": spcore.__file__}
    # Plugins that came later stay out: they need later versions of these.
    variables["SPCORE_PLUGINS"] = ",".join(entry.name for entry in released_entry_points(site))
    command = [sys.executable, "-m", "pytest", "-q", "-rs", *RELEASED_TESTS, "test_sample.py"]
    run = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert run.returncode == 0 and "SKIPPED" not in run.stdout, run.stdout + run.stderr
