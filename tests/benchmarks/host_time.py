"""Times the host's share of a layer and of a decoding step, against stock.

    python tests/benchmarks/host_time.py

The model has Llama-3.1-8B's layers and heads but is a few values wide, so its time is Python and launches. The other
ranks are torch's fake process group. A layer's time is the difference between a deep and a shallow model's training
step, and a decoding step's is that between a long and a short `generate`. Each is the least of the rounds.
"""

from __future__ import annotations

import argparse
import copy
import time
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

import spcore

TOKENS = 16
SHALLOW, DEEP = 2, 32
SHORT, LONG = 2, 8


def build(layers, device):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "vocab_size": 64}
    config = LlamaConfig(num_hidden_layers=layers, num_attention_heads=32, num_key_value_heads=8, **sizes)
    return LlamaForCausalLM(config).to(device, torch.float32 if device.type == "cpu" else torch.bfloat16)


def training(model):
    tokens = torch.arange(TOKENS, device=model.device)[None]

    def step():
        model.train().zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()

    return step


def decoding(model, new_tokens):
    tokens = torch.arange(TOKENS, device=model.device)[None]
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    return lambda: model.eval().generate(tokens, attention_mask=torch.ones_like(tokens), pad_token_id=0, **lengths)


def least(steps, rounds):
    """The steps take turns, so that a busy moment of the machine slows them alike. The first round warms up."""
    times = [[] for _ in steps]
    for _ in range(rounds + 1):
        for step, seconds in zip(steps, times, strict=True):
            start = time.process_time()
            step()
            seconds.append(time.process_time() - start)
    return [min(seconds[1:]) for seconds in times]


@contextmanager
def as_one_of(ranks):
    dist.init_process_group("fake", store=FakeStore(), rank=ranks // 2, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def compare(stock, ranks, rounds):
    """Seconds of stock and of spcore: for a layer, and for a decoding step."""
    with as_one_of(ranks):
        # On an accelerator, `auto` takes Ulysses for this model's long sequences.
        split = [spcore.parallelize(copy.deepcopy(model), strategy="ulysses") for model in stock]
        a, b, c, d = least([training(model) for model in (*stock, *split)], rounds)
        layer = (b - a) / (DEEP - SHALLOW), (d - c) / (DEEP - SHALLOW)
        a, b, c, d = least([decoding(models[1], new) for models in (stock, split) for new in (SHORT, LONG)], rounds)
        return {
            "A layer, forward and backward": layer,
            "A decoding step": ((b - a) / (LONG - SHORT), (d - c) / (LONG - SHORT)),
        }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--tiny", action="store_true", help="one round")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    stock = [build(layers, options.device) for layers in (SHALLOW, DEEP)]
    results = {}
    print(f"| Host time | Ranks | stock | spcore | Ratio |\n{'| --- ' * 5}|")
    for ranks in (1, 8):
        for name, (theirs, ours) in compare(stock, ranks, 1 if options.tiny else options.rounds).items():
            results[name, ranks] = ours / theirs
            print(f"| {name} | {ranks} | {1e3 * theirs:.2f} ms | {1e3 * ours:.2f} ms | {ours / theirs:.2f} |")
    return results


if __name__ == "__main__":
    main()
