"""Times each rank's share of one attention layer on a single device, against the unsplit layer.

    python tests/benchmarks/attention_share.py --device cuda

The shape is Llama-3.1-8B's, forward and backward. The other ranks are torch's fake process group, so the figures
include packing and merging, and leave communication out. Efficiency is the unsplit time over the ranks times the
busiest rank's time. Unsplit is the faster of spcore on one rank and torch's sdpa, called once a document.
"""

from __future__ import annotations

import argparse
import statistics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from planning import document_lengths
from torch.testing._internal.distributed.fake_pg import FakeStore

from spcore import AttentionConfig, Mask
from spcore.attention.engine import Engine
from spcore.cli.measuring import measure
from spcore.distributed.group import Group
from spcore.model.discovery.backends import Backends


def seconds(attend, rows, config, device, steps):
    heads = (config.heads, config.kv_heads, config.kv_heads, config.heads)
    *inputs, grad = (
        torch.randn(rows, count, config.head_size, dtype=config.dtype, device=device, requires_grad=True)
        for count in heads
    )
    times = measure(lambda: torch.autograd.grad(attend(*inputs), inputs, grad), device, steps + 1, together=False)
    return statistics.median(times.seconds[1:])  # the first step chooses the kernels


def with_engine(mask, config, strategy, *timing):
    engine = Engine(Group.of(None), Backends(), strategy)
    layout = engine.planner.layout([mask])
    return seconds(lambda q, k, v: engine.attend(q, (k, v), layout, mask, config)[0], layout.rows, config, *timing)


def with_sdpa(lengths, config, *timing):
    def attend(*inputs):
        documents = zip(*(tensor.transpose(0, 1)[None].split(lengths, 2) for tensor in inputs), strict=True)
        outs = [F.scaled_dot_product_attention(*each, is_causal=True, enable_gqa=True) for each in documents]
        return (outs[0] if len(outs) == 1 else torch.cat(outs, 2))[0].transpose(0, 1)

    return seconds(attend, sum(lengths), config, *timing)


def as_rank(rank, ranks, device, *arguments):
    backend = "fake" if device.type == "cpu" else f"cpu:fake,{device.type}:fake"  # by default it serves no NPU
    dist.init_process_group(backend, store=FakeStore(), rank=rank, world_size=ranks)
    try:
        return with_engine(*arguments)
    finally:
        dist.destroy_process_group()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--length", type=int, default=1 << 17)
    parser.add_argument("--documents", type=int, default=16, help="in the packed case")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--strategies", nargs="+", default=["auto", "ring", "ulysses"])
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args(arguments)
    dtype = torch.float32 if options.device.type == "cpu" else torch.bfloat16
    config, timing = AttentionConfig(32, 128, kv_heads=8, dtype=dtype), (options.device, options.steps)
    cases = {"Dense": [options.length], "Packed": document_lengths(0, options.length, options.documents).tolist()}
    efficiencies = {}
    print(f"| Case | Strategy | Unsplit | Busiest rank | Efficiency, without communication |\n{'| --- ' * 5}|")
    for name, lengths in cases.items():
        mask = Mask.sequences(lengths, causal=True)
        whole = min(with_engine(mask, config, "auto", *timing), with_sdpa(lengths, config, *timing))
        for strategy in options.strategies:
            ranks = range(options.ranks)
            busiest = max(
                as_rank(rank, options.ranks, options.device, mask, config, strategy, *timing) for rank in ranks
            )
            efficiency = efficiencies[name, strategy] = whole / options.ranks / busiest
            print(f"| {name} | {strategy} | {1e3 * whole:.1f} ms | {1e3 * busiest:.1f} ms | {efficiency:.2f} |")
    return efficiencies


if __name__ == "__main__":
    main()
