"""Shows that transfers run behind the computation, on two gloo ranks across a rate-limited link.

    python tests/benchmarks/overlap.py

It needs Linux with `unshare`, `ip` and `tc`. The link is the loopback device of a network namespace of its own, so
nothing else on the machine is slowed. One attention layer runs forward and backward three ways: on the fast link, on
the slow link, and on the slow link with each transfer finished before anything else starts.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys

import torch

from spcore import AttentionConfig, Mask
from spcore.attention.engine import Engine
from spcore.cli.measuring import measure, worst
from spcore.distributed.group import Group
from spcore.model.discovery.backends import Backends
from spcore.testing.launch import run_ranks

CONFIG = AttentionConfig(8, 32)
INSIDE = "SPCORE_OWN_NETWORK"


class BlockingGroup(Group):
    def transfer(self, sends, receives):
        transfer = super().transfer(sends, receives)
        transfer.wait()
        return transfer


def layer(strategy, blocking, length, steps):
    engine = Engine((BlockingGroup if blocking else Group).of(None), Backends(), strategy)
    mask = Mask.sequences([length], causal=True)
    layout = engine.planner.layout([mask])
    q, k, v = (torch.randn(layout.rows, CONFIG.heads, CONFIG.head_size, requires_grad=True) for _ in range(3))

    def step():
        engine.attend(q, (k, v), layout, mask, CONFIG)[0].sum().backward()

    return measure(step, torch.device("cpu"), steps)


def timed(*arguments):
    """A step's seconds, and how many of them even the busier rank spent idle. The latter varies less between runs."""
    ranks = run_ranks(layer, 2, *arguments)
    idle = [[wall - cpu for wall, cpu in zip(rank.seconds, rank.cpu_seconds, strict=True)] for rank in ranks]
    return statistics.median(worst(ranks).seconds), max(statistics.median(map(min, *idle)), 0.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mbit", type=int, default=500, help="the link's rate, shared by both directions")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    if os.environ.get(INSIDE) in (None, os.readlink("/proc/self/ns/net")):
        command = ["unshare", "--net", "--map-root-user", sys.executable, *sys.argv]
        sys.exit(subprocess.run(command, env={**os.environ, INSIDE: os.readlink("/proc/self/ns/net")}).returncode)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    sizes = options.length, options.steps
    fast = {strategy: timed(strategy, False, *sizes) for strategy in ("ring", "ulysses")}
    limit = f"tc qdisc add dev lo root tbf rate {options.mbit}mbit burst 256kb limit 64mb"
    subprocess.run(limit.split(), check=True)
    print(f"| Strategy | Fast link | {options.mbit} Mbit/s | The same, blocking | Waiting hidden |\n{'| --- ' * 5}|")
    for strategy, unhindered in fast.items():
        slow, blocking = (timed(strategy, blocks, *sizes) for blocks in (False, True))
        cells = " | ".join(f"{seconds:.2f} s ({idle:.2f} idle)" for seconds, idle in (unhindered, slow, blocking))
        print(f"| {strategy} | {cells} | {1 - slow[1] / blocking[1]:.0%} |")


if __name__ == "__main__":
    main()
