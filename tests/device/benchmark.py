"""Runs scripts of tests/benchmarks for `run.py`. Each argument is a script's name with its options.

It goes on after a failure, and fails if a script raised or if spcore's results were not stock's. Speed is not judged.
"""

import contextlib
import importlib
import shlex
import sys
import traceback

import simulated
from device_under_test import IS_SIMULATED

# Spawned ranks import this file, and so get the device too.
process = contextlib.ExitStack()
if IS_SIMULATED:
    simulated.device.install(devices=1)
    simulated.backend.install()
    process.enter_context(simulated.doubles.serving("cuda"))


def check_verdicts(results):
    for case in results["cases"].values():
        spcore, stock = case["entries"]["spcore"], case["entries"].get("stock")
        has_reference = stock is not None and stock["verdict"] != "out of memory"
        assert spcore["verdict"] == ("exact" if has_reference else "unchecked"), f"{case['title']}: {case['entries']}"


def succeeds(command):
    name, *arguments = shlex.split(command)
    print(f"\n`python tests/benchmarks/{name}.py {shlex.join(arguments)}`\n", flush=True)
    try:
        results = importlib.import_module(name).main(arguments)
        if name == "compare":
            check_verdicts(results)
    except Exception:
        traceback.print_exc(limit=-8)
        return False
    return True


if __name__ == "__main__":
    with process:
        outcomes = [succeeds(command) for command in sys.argv[1:]]
    sys.exit(0 if all(outcomes) else 1)
