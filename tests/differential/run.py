"""Compares spcore with the stock model on drawn cases, goes on after failures, and prints a summary.

python tests/differential/run.py --cases 2000            # seeds 0 to 1999
python tests/differential/run.py --cases 50 --first 300  # seeds 300 to 349
python tests/differential/run.py --seed 17 --seed 40     # these alone, with tracebacks
"""

import argparse
import logging
import os
import sys
import time
import warnings
from collections import Counter

import torch
import transformers
from case_runner import KINDS, PASSING, run_cases
from drawn_cases import draw_case


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=100, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--seed", type=int, action="append", help="run this seed instead; may be repeated")
    parser.add_argument("--seconds", type=float, default=120, help="a case that takes longer has hung")
    parser.add_argument("--list", action="store_true", help="describe the cases, and run none")
    arguments = parser.parse_args()
    seeds = sorted(set(arguments.seed or range(arguments.first, arguments.first + arguments.cases)))
    cases = [draw_case(seed) for seed in seeds]
    if arguments.list or not cases:
        print(*cases, sep="\n")
        return 0

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    logging.getLogger("spcore").setLevel(logging.ERROR)
    start, cpu_start = time.monotonic(), _cpu_seconds()
    verdicts = []
    for verdict in run_cases(cases, seconds=arguments.seconds):
        verdicts.append(verdict)
        if arguments.seed:
            print(verdict, flush=True)
        elif verdict.kind != "exact":
            print(*str(verdict).splitlines()[:2], sep="\n    ", flush=True)
        if len(verdicts) % 100 == 0:
            print(f"{len(verdicts)} of {len(cases)} cases after {time.monotonic() - start:.0f} s", flush=True)

    counts = Counter(verdict.kind for verdict in verdicts)
    failures = sorted((each for each in verdicts if each.kind not in PASSING), key=lambda each: each.case.seed)
    print(f"\n{len(cases)} cases:", ", ".join(f"{counts[kind]} {kind}" for kind in KINDS))
    print(f"{time.monotonic() - start:.0f} s, and {(_cpu_seconds() - cpu_start) / len(cases):.2f} CPU-seconds a case")
    for failure in failures:
        print(f"{failure.kind.upper()} {failure.case}")
    return 1 if failures else 0


def _cpu_seconds() -> float:
    """Of this process, and of the ranks that have ended."""
    return sum(os.times()[:4])


if __name__ == "__main__":
    sys.exit(main())
