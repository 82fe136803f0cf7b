"""A model, not a measurement: prices one attention layer on an H200 by counting what spcore-cuda would launch.

    python tests/benchmarks/attention_model.py

The real engine and kernels run, forward and backward, on the meta device, as each rank in turn. cuDNN's calls are
priced at 552 TFLOP/s, padding included, flash's at 325, and every other kernel by its bytes at 2.5 TB/s. "Ideal" is
the visible pairs at 552. Launch gaps and idle SMs are left out, and so is the wire, except in the last table.
"""

from __future__ import annotations

import argparse
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
from spcore_cuda.cudnn import WithCudnn
from spcore_cuda.ragged import FlashKernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from spcore import AttentionConfig, Mask
from spcore.attention.engine import Engine
from spcore.cli.plan.simulate import ImaginaryGroup
from spcore.distributed import runs
from spcore.distributed.group import Transfer
from spcore.model.discovery.backends import Backends

CUDNN_FLOPS, FLASH_FLOPS, MEMORY_BYTES = 552e12, 325e12, 2.5e12
WIRE_BYTES, WIRE_LATENCY = 1.5e11, 3e-5
FORWARD, BACKWARD = 4, 10  # operations for each pair and channel
LLAMA_8B = AttentionConfig(32, 128, kv_heads=8, dtype=torch.bfloat16)
QWEN_7B = AttentionConfig(28, 128, kv_heads=4, dtype=torch.bfloat16)
_ALLOCATIONS = {"empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided", "_unsafe_view", "lift_fresh"}


@dataclass
class Cost:
    """Seconds. `busy` is the device's work, and `elapsed` adds its waits for the wire."""

    ideal: float = 0.0
    busy: float = 0.0
    elapsed: float = 0.0
    launches: int = 0
    cudnn_shapes: set = field(default_factory=set)

    def run(self, seconds):
        self.busy += seconds
        self.elapsed += seconds
        self.launches += 1


def size_of(value):
    return sum(tensor.nbytes for tensor in tree_leaves(value) if torch.is_tensor(tensor) and tensor.is_meta)


def traffic(name, args, result):
    if name in ("index", "index_select"):
        return 2 * size_of(result)
    if name == "index_put_":
        return 2 * size_of(args[2])
    if name == "index_add_":
        return 3 * size_of(args[3])
    if name == "copy_":
        return size_of(args[:2])
    return size_of(result) if name.startswith("new_") else size_of(args) + size_of(result)


class Pricing(TorchDispatchMode):
    def __init__(self, cost):
        super().__init__()
        self.cost = cost

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if "cudnn" in name:
            backward = name.endswith("backward")
            q, k = args[1:3] if backward else args[:2]
            _, heads, queries, size = q.shape
            causal = args[14] if backward else args[6:7] == (True,)
            pairs = queries * (queries + 1) // 2 if causal else queries * k.shape[2]
            self.cost.run((BACKWARD if backward else FORWARD) * pairs * heads * size / CUDNN_FLOPS)
            self.cost.cudnn_shapes.add((q.shape, k.shape, q.stride(), k.stride(), causal))
        elif "flash" in name:
            self.cost.launches += 1  # `PricedFlash` knows the lengths
        elif not op.is_view and name not in _ALLOCATIONS and (moved := traffic(name, args, result)):
            self.cost.run(moved / MEMORY_BYTES)
        return result


class PricedFlash(FlashKernel):
    def __init__(self, cost):
        self.cost = cost

    def forward(self, q, k, v, work):
        self.price(FORWARD, q, work)
        return super().forward(q, k, v, work)

    def backward(self, grad, q, k, v, out, lse, work):
        self.price(BACKWARD, q, work)
        return super().backward(grad, q, k, v, out, lse, work)

    def price(self, operations, q, work):
        seconds = operations * sum(tile.area for tile in work.tiles) * q[0].numel() / FLASH_FLOPS
        self.cost.busy += seconds
        self.cost.elapsed += seconds


class Wire(ImaginaryGroup):
    """Transfers run one after another beside the device's work, and the peers are never late."""

    def __init__(self, rank, size, cost):
        super().__init__(rank, size)
        self.cost, self.free_at = cost, 0.0

    def transfer(self, sends, receives):
        return self.start(max(sum(tensor.nbytes for tensor in way.values()) for way in (sends, receives)))

    def has_all_to_all(self, device):
        return True

    def all_to_all(self, sent, sent_sizes, received, received_sizes):
        own = sent_sizes[self.rank] * sent.element_size()
        self.cost.run(2 * own / MEMORY_BYTES)
        return self.start(max(sent.nbytes, received.nbytes) - own)

    def start(self, size):
        if not size:
            return Transfer()
        self.cost.launches += 1
        self.free_at = end = max(self.free_at, self.cost.elapsed) + WIRE_LATENCY + size / WIRE_BYTES

        def wait():
            self.cost.elapsed = max(self.cost.elapsed, end)

        return Transfer([mock.Mock(wait=wait)])


def one_rank(mask, rank, ranks, config, strategy, cudnn):
    cost = Cost()
    engine = Engine(Wire(rank, ranks, cost), Backends(), strategy)
    kernel = WithCudnn(PricedFlash(cost)) if cudnn else PricedFlash(cost)
    engine.kernel = lambda config, device: kernel
    layout = engine.planner.layout([mask])
    inputs = [
        torch.empty(layout.rows, heads, config.head_size, dtype=config.dtype, device="meta", requires_grad=True)
        for heads in (config.heads, config.kv_heads, config.kv_heads)
    ]
    with Pricing(cost):
        out, _ = engine.attend(inputs[0], inputs[1:], layout, mask, config)
        torch.autograd.grad(out, inputs, torch.empty_like(out))
    pairs = int(mask.widths[runs.numbers(layout.runs[rank])].sum())
    cost.ideal = (FORWARD + BACKWARD) * pairs * config.heads * config.head_size / CUDNN_FLOPS
    return cost


def layer(mask, ranks, config=LLAMA_8B, strategy="auto", *, cudnn=True):
    return [one_rank(mask, rank, ranks, config, strategy, cudnn) for rank in range(ranks)]


def over_ideal(masks, ranks, **options):
    """All ranks' time over all the work's, for these batches together."""
    costs = [cost for mask in masks for cost in layer(mask, ranks, **options)]
    return sum(cost.busy for cost in costs) / sum(cost.ideal for cost in costs)


def with_wire(masks, ranks, config, strategy):
    """The slowest rank's time for a layer, as the mean over these batches."""
    return np.mean([max(cost.elapsed for cost in layer(mask, ranks, config, strategy)) for mask in masks])


def dense(length, window=None):
    return Mask.sequences([length], causal=True, window=window)


def packed(seed, total=32768):
    """Documents of log-normal length, with a median of 2,000 tokens."""
    rng, lengths = np.random.default_rng(seed), []
    while sum(lengths) < total:
        lengths.append(min(int(rng.lognormal(np.log(2000), 1.2)) + 16, total - sum(lengths)))
    return Mask.sequences(lengths, causal=True)


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="two batches and lengths of each kind")
    options = parser.parse_args(arguments)
    packs = [packed(seed) for seed in range(2 if options.tiny else 12)]
    # Just above a power of two, the padding is at its largest.
    lengths = [16385, 65537, 32769, *np.random.default_rng(0).integers(16384, 131072, 16), 131071]
    lengths = lengths[:2] if options.tiny else lengths
    cases = {"32,000 tokens": [dense(32000)], "Packed, 32k": packs, "Window of 4,096, 32k": [dense(32768, 4096)]}
    results = {}

    row("Modelled time over ideal", "1 rank", "8 ranks", "Flash alone, 1 rank", "Flash alone, 8 ranks")
    row(*["---"] * 5)
    for name, masks in cases.items():
        results[name] = [over_ideal(masks, ranks, cudnn=cudnn) for cudnn in (True, False) for ranks in (1, 8)]
        row(name, *(f"{ratio:.2f}" for ratio in results[name]))
    name = f"The worst of {len(lengths)} lengths from 16k to 128k"
    results["Any length"] = [max(over_ideal([dense(length)], ranks) for length in lengths) for ranks in (1, 8)]
    row(name, *(f"{ratio:.2f}" for ratio in results["Any length"]), "", "")

    print()
    strategies = ("auto", "ring", "hybrid", "ulysses")
    row("Modelled ms on 8 ranks, with the wire", *strategies, "auto / best")
    row(*["---"] * 6)
    cases |= {"131,000 tokens": [dense(131000)]}
    for config in (LLAMA_8B, QWEN_7B):
        for name, masks in cases.items():
            auto, *fixed = (with_wire(masks, 8, config, strategy) for strategy in strategies)
            results[name, config.heads] = auto / min(fixed)
            times = (f"{1e3 * seconds:.2f}" for seconds in (auto, *fixed))
            row(f"{name}, {config.heads}/{config.kv_heads} heads", *times, f"{auto / min(fixed):.2f}")
    return results


if __name__ == "__main__":
    main()
