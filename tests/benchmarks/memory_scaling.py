"""Checks that ten times the length costs a rank at most about ten times the memory, for each decoder family.

    python tests/benchmarks/memory_scaling.py [MODEL_TYPE ...] [--length 1024] [--ranks 2] [--strategy auto]

The models are the plugins' tiny examples, so that anything of size length x length would dwarf their activations.
With a bias, the portable kernel holds a block of scores that grows up to a fixed size. Below the default length, the
short run does not fill that block, which inflates the ratio for Falcon and MPT.
"""

import argparse
import ctypes
import sys

import spcore_falcon
import spcore_llama
import spcore_moe
import torch

import spcore
from spcore.cli.measuring import measure, train_step
from spcore.testing import example_model, run_ranks

LIMIT = 11
_M_MMAP_THRESHOLD = -3


def peak_bytes(model, length, strategy, device):
    """Of one training step on one row, above the weights."""
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 14)  # freed tensors then leave the resident set at once
    model = spcore.parallelize(model.to(device), strategy=strategy)
    tokens = torch.randint(3, model.config.vocab_size, (1, 10 * length), generator=torch.Generator().manual_seed(0))

    def step(count):
        row = tokens[:, :count].to(device)
        return measure(lambda: train_step(model, {"input_ids": row, "labels": row}), torch.device(device)).memory

    step(length)  # loads the libraries' code and buffers
    return step(length), step(10 * length)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "types", nargs="*", default=[*spcore_llama.examples, *spcore_falcon.examples, *spcore_moe.examples]
    )
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)

    print(f"| Model type | MiB at {options.length} tokens | MiB at {10 * options.length} | Ratio |\n|---|--:|--:|--:|")
    over = []
    for model_type in options.types:
        arguments = (example_model(model_type), options.length, options.strategy, options.device)
        peaks = run_ranks(peak_bytes, options.ranks, *arguments, device=options.device, timeout=None)
        short, long = (max(column) / 2**20 for column in zip(*peaks, strict=True))
        print(f"| {model_type} | {short:.1f} | {long:.1f} | {long / short:.1f} |", flush=True)
        if long > LIMIT * short:
            over.append(model_type)
    return f"More than {LIMIT} times the memory: {', '.join(over)}" if over else 0


if __name__ == "__main__":
    sys.exit(main())
