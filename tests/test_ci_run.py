"""`.ci/run` with stubs for its steps: it runs them all, two at a time, and fails if any does."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it needs bash 4")]


@pytest.fixture
def start(tmp_path):
    """`start(cases)` starts a copy of the script. Its `make` prints the target, and runs this bash `case` body."""

    def start(cases):
        (tmp_path / ".ci").mkdir()
        shutil.copy(Path(__file__).parents[1] / ".ci" / "run", tmp_path / ".ci")
        (tmp_path / ".ci" / "install-check").write_text("make install-check")
        (tmp_path / "make").write_text(f'#!/usr/bin/env bash\necho "output of $1"\ncase $1 in {cases} esac\n')
        (tmp_path / "make").chmod(0o755)
        variables = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        return subprocess.Popen(["bash", tmp_path / ".ci" / "run"], env=variables, stdout=subprocess.PIPE, text=True)

    return start


def test_the_other_steps_run_beside_the_tests(start):
    run = start("test-ci) until test -e swept; do sleep 0.1; done;; sweep) touch swept;;")
    printed, _ = run.communicate(timeout=120)
    assert run.returncode == 0 and "All steps passed" in printed
    assert "=== make lint\noutput of lint\n=== make lint: passed" in printed and "output of install-check" in printed


def test_failures_fail_the_run_and_stop_no_other_step(start):
    run = start("test-ci) kill -KILL $$;; sweep) exit 3;;")
    printed, _ = run.communicate(timeout=120)
    assert run.returncode == 1 and "output of test-oldest" in printed
    assert printed.endswith("FAILED: make test-ci\nFAILED: make sweep ARGS=--sample\n")


def test_a_failed_setup_ends_the_run(start):
    run = start("setup) exit 2;;")
    assert run.communicate(timeout=120)[0] == "output of setup\n" and run.returncode == 2


def test_a_stopped_run_ends_its_steps_and_shows_their_logs(start, tmp_path):
    run = start("test-ci) sleep 600 & echo $! > partial; mv partial pid; wait;;")
    while not (tmp_path / "pid").exists() and run.poll() is None:
        time.sleep(0.05)
    sleeper = psutil.Process(int((tmp_path / "pid").read_text()))
    run.send_signal(signal.SIGTERM)
    printed, _ = run.communicate(timeout=120)
    assert run.returncode == 143 and "output of test-ci\n=== make test-ci: stopped" in printed
    sleeper.wait(timeout=60)
