"""GRPO on a long prompt: find one entry in a list. Each group generates, scores and trains as one device.

torchrun --nproc-per-node 2 grpo.py --entries 200 --output adapters
"""

import argparse
import os
import random
from difflib import SequenceMatcher

import spcore_train
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output", required=True)
parser.add_argument("--entries", type=int, default=200, help="each takes about 13 tokens of the prompt")
parser.add_argument("--generations", type=int, default=4)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--sequence-parallel-size", type=int, default=int(os.environ.get("WORLD_SIZE", 1)))
args = parser.parse_args()


class SequenceParallelGRPO(spcore_train.SequenceParallelMixin, GRPOTrainer):
    pass


def make_task(seed):
    rng = random.Random(seed)
    codes = [rng.randrange(1000, 10000) for _ in range(args.entries)]
    wanted = rng.randrange(args.entries)
    listing = "\n".join(f"Locker {number} has code {code}." for number, code in enumerate(codes))
    question = f"{listing}\nWhat is the code of locker {wanted}?"
    return {"prompt": [{"role": "user", "content": question}], "answer": f"The code is {codes[wanted]}."}


def likeness(completions, answer, **_):
    """It runs once for each group."""
    pairs = zip(completions, answer, strict=True)
    return [SequenceMatcher(a=completion[0]["content"], b=right).ratio() for completion, right in pairs]


on_cpu = not torch.accelerator.is_available()
trainer = SequenceParallelGRPO(
    model=args.model,
    reward_funcs=likeness,
    args=GRPOConfig(
        args.output,
        max_steps=args.steps,
        num_generations=args.generations,
        per_device_train_batch_size=args.generations,
        max_completion_length=12,
        learning_rate=1e-4,
        logging_steps=1,
        use_cpu=on_cpu,
        bf16=not on_cpu,
        model_init_kwargs={"dtype": "float32"},
    ),
    train_dataset=Dataset.from_list([make_task(seed) for seed in range(256)]),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    sequence_parallel_size=args.sequence_parallel_size,
)
trainer.train()
trainer.save_model()
torch.distributed.destroy_process_group()
