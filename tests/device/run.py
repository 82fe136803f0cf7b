"""Checks and times spcore on this machine's GPU or NPU, and writes one report. It downloads and installs nothing.

Each part is a process with a time limit. A failure does not stop the others, but makes the exit status 1.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import environment
from parts import all_parts

TAIL_LINES = 80


class Outcome(NamedTuple):
    """`verdict` is "passed", "failed", "timed out" or "left out". `tables` is what a benchmark printed."""

    verdict: str
    seconds: float = 0.0
    summary: str = ""
    tables: str = ""
    log: str = ""

    @property
    def is_failure(self):
        return self.verdict in ("failed", "timed out")


def run_part(part, variables, limit):
    if not part.is_benchmark:  # the checks compare in float32, which convolutions would otherwise round
        variables = {**variables, "NVIDIA_TF32_OVERRIDE": "0"}
    start = time.monotonic()
    # Files, since a pipe would stay open for as long as a stuck rank lives. Ranks end when their parent does.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            command, streams = [sys.executable, *part.arguments], {"stdout": output, "stderr": errors}
            process = subprocess.run(command, cwd=environment.ROOT, env=variables, timeout=limit, **streams)
            verdict = "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            verdict = "timed out"
        printed, complaints = read(output), read(errors)
    seconds = time.monotonic() - start
    if part.is_benchmark:
        return Outcome(verdict, seconds, tables=printed, log=complaints)
    return Outcome(verdict, seconds, summary=printed.rpartition("\n")[2].strip("= "), log=f"{complaints}\n{printed}")


def read(file):
    file.seek(0)
    return file.read().decode(errors="replace").strip()


def render_report(machine, outcomes):
    lines = ["# spcore on a device", "", *(f"- {name}: {value}" for name, value in machine.items()), ""]
    lines += ["| Part | Verdict | Time | Tests |", "|---|---|---|---|"]
    for name, outcome in outcomes.items():
        lines.append(f"| {name} | {outcome.verdict} | {outcome.seconds:.0f} s | {outcome.summary} |")
    for name, outcome in outcomes.items():
        if outcome.tables:
            lines += ["", f"## {name}", "", outcome.tables]
        if outcome.is_failure:
            tail = outcome.log.strip().splitlines()[-TAIL_LINES:]
            lines += ["", f"## {name}: {outcome.verdict}", "", "```text", *tail, "```"]
    return "\n".join(lines) + "\n"


def parse(arguments):
    names = list(all_parts("cuda", small=False))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--simulated", action="store_true", help="use the simulated accelerator")
    parser.add_argument("--small", action="store_true", help="fewer ranks and cases, and tiny benchmarks")
    parser.add_argument("--limit", type=float, default=470, help="seconds for each part (default: %(default)s)")
    parser.add_argument("--report", type=Path, default="device-report.md", help="default: %(default)s")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    if unmet := environment.unmet_requirements():
        return (
            f"{sys.executable} lacks {', '.join(unmet)}. Choose another interpreter with PYTHON=, or fill a folder "
            "elsewhere with `pip install --target` and put it on PYTHONPATH."
        )
    found = ("simulated", "simulated, so times mean nothing") if options.simulated else environment.find_accelerator()
    if found is None:
        return f"The torch of {sys.executable} sees no GPU or NPU. Choose another with PYTHON=, or pass --simulated."
    device, hardware = found
    machine = {"Device": hardware, **environment.describe_machine(), "Size": "small" if options.small else "full"}
    parts, outcomes = all_parts(device, small=options.small), {}
    options.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="spcore-") as scratch:
        variables = {
            **os.environ,
            "PYTHONPATH": environment.checkout_path(Path(scratch)),
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            "SPCORE_TEST_DEVICE": device,
            "SPCORE_TEST_SMALL": str(int(options.small)),
        }
        for name in options.parts:
            part = parts[name]
            outcome = outcomes[name] = run_part(part, variables, options.limit) if part else Outcome("left out")
            print(f"{name}: {outcome.verdict}, {outcome.seconds:.0f} s", flush=True)
            if outcome.is_failure:
                print(outcome.log, flush=True)
            options.report.write_text(render_report(machine, outcomes))  # each time, in case the run is cut short
    print(f"The report is in {options.report}.")
    return int(any(outcome.is_failure for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
