"""Times what the ranks check in a training step, against that step, and the fingerprint of a large input.

    python tests/benchmarks/checks.py

The time of the checks is that spent in the functions that make them, on the rank that waits least for the other.
"""

from __future__ import annotations

import argparse
import random
import statistics
import time
from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist
from cases import CASES

import spcore
from spcore.distributed.agreement import checksum
from spcore.model.entry import entry as call
from spcore.model.gradients import sync as gradients
from spcore.model.replicas import randomness
from spcore.testing import run_ranks

CHECKS = [
    (call, "compare_ranks"),  # the batch, the mode, the weights, and the fingerprint of the generators
    (gradients, "agree_on_outside_weights"),  # the walk of the graph, and its comparison
    (randomness, "_set_host_states"),
]


def timed(function, seconds):
    def run(*args, **kwargs):
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            seconds.append(time.perf_counter() - start)

    return run


def steps_on_rank(case, rounds):
    """The seconds of the checks, and of the whole step, for each round but the first."""
    device = torch.device("cpu")
    model, batch = spcore.parallelize(case.model(device)), case.batch(device)
    random.seed(dist.get_rank())  # so that the first rank's generators have to travel
    results = []
    for _ in range(rounds + 1):
        seconds = []
        with ExitStack() as stack:
            for owner, name in CHECKS:
                stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), seconds)))
            dist.barrier()
            start = time.perf_counter()
            model(**batch).loss.backward()
            results.append((sum(seconds), time.perf_counter() - start))
    return results[1:]


def fingerprint_rate(rounds):
    """GiB/s on 256 MiB, about 110 video frames of 448 x 448 in float32."""
    video, seconds = torch.rand(1 << 26), []
    for _ in range(rounds):
        timed(checksum, seconds)(video)
    return video.nbytes / 2**30 / statistics.median(seconds)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["dense", "packed", "many-images"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="run in a moment, to test the benchmark itself")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    shares = {}
    for name in options.cases:
        case = CASES[name].tiny() if options.tiny else CASES[name]
        by_rank = run_ranks(steps_on_rank, 2, case, options.rounds, timeout=1800)
        rounds = [min(both) for both in zip(*by_rank, strict=True)]
        checks, step = (statistics.median(column) for column in zip(*rounds, strict=True))
        shares[name] = checks / step
        print(f"{case.title}: {checks * 1e3:.1f} ms of {step:.2f} s ({shares[name]:.2%})")
    print(f"Fingerprint: {fingerprint_rate(options.rounds):.1f} GiB/s")
    return shares


if __name__ == "__main__":
    main()
