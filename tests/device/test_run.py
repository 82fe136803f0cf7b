"""The command behind `make test-device`: what it does when parts fail, and on a machine that is not set up."""

import os
import subprocess
import sys

import environment
import run
from parts import Part


def test_it_goes_on_after_a_failure_and_reports_each_part(monkeypatch, tmp_path):
    parts = {
        "kernels": Part(("-c", "raise ValueError('a wrong gradient')")),
        "plugin": None,
        "stacks": Part(("-c", "import time; print('stuck here'); time.sleep(60)")),
        "training": Part(("-c", "print('| a table |')"), is_benchmark=True),
    }
    monkeypatch.setattr(run, "all_parts", lambda device, small: parts)
    report = tmp_path / "new" / "report.md"
    assert run.main(["--simulated", "--limit", "2", "--report", str(report)]) == 1
    text = report.read_text()
    verdicts = ("kernels | failed", "plugin | left out", "stacks | timed out", "training | passed")
    assert all(expected in text for expected in (*verdicts, "a wrong gradient", "stuck here", "| a table |", "torch 2"))
    assert run.main(["--simulated", "--parts", "training", "--report", str(report)]) == 0
    assert "kernels" not in report.read_text()


def test_it_names_what_is_missing(monkeypatch):
    monkeypatch.setattr(environment, "find_accelerator", lambda: None)
    assert "no GPU or NPU" in run.main([])
    found, installed_version = {"pluggy": None, "torch": "2.4.0"}, environment.installed_version
    monkeypatch.setattr(environment, "installed_version", lambda name: found.get(name, installed_version(name)))
    message = run.main([])
    assert "(2.4.0)" in message and "pluggy" in message and "numpy" not in message


def test_a_checkout_that_is_not_installed_has_its_entry_points(tmp_path):
    script = "from importlib.metadata import entry_points; print(*entry_points(group='spcore').names)"
    variables = {**os.environ, "PYTHONPATH": environment.checkout_path(tmp_path)}
    names = subprocess.check_output([sys.executable, "-S", "-c", script], env=variables, text=True).split()
    assert {"cuda", "npu", "llama", "generic"} <= set(names)
