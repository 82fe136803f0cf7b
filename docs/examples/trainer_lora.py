"""Train LoRA adapters on a text file with transformers' Trainer, each sequence split over the ranks.

torchrun --nproc-per-node 2 trainer_lora.py --text book.txt --output adapters
"""

import argparse
import os
from pathlib import Path

import peft
import spcore_train
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", type=Path, required=True)
parser.add_argument("--output", required=True)
parser.add_argument("--length", type=int, default=512)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--sequence-parallel-size", type=int, default=int(os.environ.get("WORLD_SIZE", 1)))
args = parser.parse_args()


class SequenceParallelTrainer(spcore_train.SequenceParallelMixin, Trainer):
    pass


tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text(encoding="utf-8"))["input_ids"]
pieces = [tokens[start : start + args.length] for start in range(0, len(tokens) - 1, args.length)]
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))

on_cpu = not torch.accelerator.is_available()
trainer = SequenceParallelTrainer(
    model=model,
    args=TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        learning_rate=1e-3,
        logging_steps=1,
        gradient_checkpointing=True,
        ddp_find_unused_parameters=False,
        use_cpu=on_cpu,
        bf16=not on_cpu,
    ),
    train_dataset=[{"input_ids": piece, "labels": piece} for piece in pieces],
    sequence_parallel_size=args.sequence_parallel_size,
)
trainer.train()
trainer.save_model()
torch.distributed.destroy_process_group()
