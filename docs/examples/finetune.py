"""Fine-tune a causal LM on a text file, with each sequence split over all ranks.

torchrun --nproc-per-node 2 finetune.py HuggingFaceTB/SmolLM2-135M book.txt tuned/ --length 4096
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import spcore


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a checkpoint's name or folder")
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("output", type=Path, help="the folder to save to")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    args = parser.parse_args()

    device = spcore.init()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text(encoding="utf-8"), return_tensors="pt").input_ids
    sequences = [sequence for sequence in tokens.split(args.length, dim=1) if sequence.shape[1] > 1]

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    spcore.parallelize(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)

    # There is no distributed sampler: every rank reads the same sequence, and spcore splits it.
    for step, sequence in enumerate(sequences):
        sequence = sequence.to(device)
        loss = model(input_ids=sequence, labels=sequence).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.6f}", flush=True)

    if dist.get_rank() == 0:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
