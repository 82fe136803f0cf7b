"""A TRL script that knows nothing of spcore. The launcher splits it:

torchrun --nproc-per-node 2 -m spcore_train --sequence-parallel-size 2 plain_sft.py --text book.txt --output adapters
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", type=Path, required=True)
parser.add_argument("--output", required=True)
parser.add_argument("--length", type=int, default=512)
parser.add_argument("--steps", type=int, default=10)
args = parser.parse_args()

on_cpu = not torch.accelerator.is_available()
paragraphs = args.text.read_text(encoding="utf-8").split("\n\n")
trainer = SFTTrainer(
    model=args.model,
    args=SFTConfig(
        args.output,
        max_steps=args.steps,
        max_length=args.length,
        per_device_train_batch_size=1,
        learning_rate=1e-3,
        logging_steps=1,
        use_cpu=on_cpu,
        bf16=not on_cpu,
        model_init_kwargs={"dtype": "float32"},
    ),
    train_dataset=Dataset.from_dict({"text": paragraphs}),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
torch.distributed.destroy_process_group()
