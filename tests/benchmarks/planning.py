"""How long planning takes, from the documents' lengths to one rank's schedule, and how even the result is.

python tests/benchmarks/planning.py
"""

from __future__ import annotations

import argparse
import statistics
import time

import numpy as np
import torch

from spcore import AttentionConfig, Mask
from spcore.attention.planning.planner import Planner
from spcore.cli.plan.simulate import ImaginaryGroup

LLAMA_8B = AttentionConfig(32, 128, kv_heads=8, dtype=torch.bfloat16)


def document_lengths(seed, tokens, documents):
    """Log-normal, as in web text: most are short, and a few are a hundred times as long."""
    weights = np.random.default_rng(seed).lognormal(sigma=1.5, size=documents)
    return 1 + np.diff(np.r_[0, np.round(weights.cumsum() / weights.sum() * (tokens - documents))]).astype(int)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=1 << 20)
    parser.add_argument("--documents", type=int, default=2000)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--batches", type=int, default=15)
    options = parser.parse_args(arguments)
    times, imbalances = [], []
    for seed in range(options.batches):
        lengths = document_lengths(seed, options.tokens, options.documents)
        planner = Planner(ImaginaryGroup(seed * 7 % options.ranks, options.ranks, ranks_per_host=8))
        start = time.perf_counter()
        mask = Mask.sequences(lengths, causal=True)
        plan = planner.plan(planner.layout([mask]), mask, LLAMA_8B, on_cpu=False)
        times.append(1e3 * (time.perf_counter() - start))
        imbalances.append(plan.estimate.imbalance)
    print(f"Planning takes {statistics.median(times):.1f} ms (at most {max(times):.1f}).")
    print(f"The busiest rank has at most {max(imbalances):.3f} of the mean work.")
    return max(imbalances)


if __name__ == "__main__":
    main()
