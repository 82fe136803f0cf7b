"""Plans of sharded jobs against real runs on CPU ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from spcore.testing.examples import example_config, find_example

DENSE = dict(hidden_size=256, intermediate_size=1024, num_attention_heads=4, num_key_value_heads=2, head_dim=64)
DENSE.update(vocab_size=4096, num_hidden_layers=5)
WIDE = dict(DENSE, hidden_size=512, intermediate_size=2048)  # with short sequences, its weights set the peak
EXPERTS = dict(DENSE, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=512, num_hidden_layers=4)
VISION = dict(hidden_size=128, intermediate_size=512, out_hidden_size=256, depth=4, patch_size=8)
ROTARY = dict(rope_type="default", rope_theta=100.0, mrope_section=[16, 8, 8])
VIDEO = dict(text_config=dict(DENSE, vocab_size=128, rope_parameters=ROTARY), vision_config=VISION)
MODELS = {
    "dense": ("llama", DENSE),
    "wide": ("llama", WIDE),
    "tied": ("qwen3", dict(WIDE, tie_word_embeddings=True)),
    "experts": ("qwen3_moe", EXPERTS),
    "even": ("qwen3_moe", dict(EXPERTS, num_experts=4, num_experts_per_tok=4)),  # routed evenly, as plans assume
    "video": ("qwen3_vl", VIDEO),
}
MIXED = "--dtype bfloat16 --master-weights"


def full(*case):
    return pytest.param(*case, marks=pytest.mark.full)


@pytest.fixture(scope="module")
def real_step():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # From the start, each tensor gets small pages of its own, so that resident memory is the tensors'.
    env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "THP_MEM_ALLOC_ENABLE": "0"}
    with subprocess.Popen([sys.executable, Path(__file__).with_name("real_step.py")], env=env, **pipes) as server:

        def run(plan, media):
            print(json.dumps([plan, media]), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("dense", "--ranks 2 --data-size 2 --shard-weights --length 512 --batch-size 2 --checkpointing"),
        full("wide", "--ranks 2 --shard-weights --length 128"),
        ("wide", f"--ranks 2 --shard-weights --length 32 --checkpointing {MIXED}"),
        ("dense", "--ranks 2 --shard-weights --length 1024 --lora 16"),
        ("video", "--ranks 2 --shard-weights --length 1024 --checkpointing --video 24 --resolution 128x128"),
        ("experts", "--ranks 2 --expert-size 2 --length 1024 --checkpointing"),
        ("dense", "--ranks 2 --tensor-size 2 --length 1024"),
        full("even", "--ranks 4 --expert-size 2 --length 512"),
        full("even", "--ranks 2 --tensor-size 2 --expert-size 4 --length 1024 --checkpointing --tile-mlp"),
        full("wide", "--ranks 2 --tensor-size 2 --length 256 --checkpointing"),
        full("experts", "--ranks 2 --expert-size 2 --length 1024 --lora 8"),
        full("tied", "--ranks 4 --shard-weights --length 256 --checkpointing"),
        full("wide", f"--ranks 2 --shard-weights --length 256 --lora 16 {MIXED}"),
        full("wide", "--ranks 2 --length 256 --lora 16 --dtype bfloat16"),
        full("wide", f"--ranks 2 --length 32 --checkpointing {MIXED}"),
        full("dense", f"--ranks 2 --length 256 {MIXED}"),
        full("wide", "--ranks 2 --data-size 2 --length 256"),
        full("experts", "--ranks 2 --shard-weights --length 1024 --checkpointing"),
        full("video", "--ranks 2 --length 1024 --batch-size 2 --images 6 --video 8 --resolution 128x128"),
    ],
)
def test_a_plan_is_within_fifteen_percent_of_a_real_run(tmp_path, report, real_step, model, options):
    model_type, settings = MODELS[model]
    example = find_example(model_type)
    config = example_config(model_type, example, **settings)
    torch.manual_seed(0)
    getattr(transformers, example.model_class).from_config(config).save_pretrained(tmp_path)
    plan = report(f"plan {tmp_path} {options} --cpu")

    words = options.split()
    counts = [int(words[words.index(flag) + 1]) if flag in words else 0 for flag in ("--images", "--video")]
    real = real_step(plan, [*counts, (128, 128)] if any(counts) else None)
    predicted = {part: plan["memory_bytes"][part] for part in real}
    print({part: f"{predicted[part] / real[part] - 1:+.1%} of {real[part] >> 20} MiB" for part in real})
    assert predicted.pop("step") == pytest.approx(real.pop("step"), rel=0.15)
    assert predicted == pytest.approx(real, rel=0.01)
