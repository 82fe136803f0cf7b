"""Direct preference optimisation on split sequences, with no tensor of length times vocabulary.

    torchrun --nproc-per-node 2 dpo_loss.py HuggingFaceTB/SmolLM2-135M-Instruct pairs.jsonl tuned/

Each line of the data is {"prompt": "...", "chosen": "...", "rejected": "..."}.
"""

import argparse
import copy
import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import spcore


def encode(tokenizer, pair):
    """`input_ids [2, S]`, the chosen row first, and a mask of the answers' tokens."""
    prompt = tokenizer(pair["prompt"]).input_ids
    answers = [tokenizer(pair[name], add_special_tokens=False).input_ids for name in ("chosen", "rejected")]
    tokens = [torch.tensor(prompt + answer) for answer in answers]
    scored = [torch.arange(len(row)) >= len(prompt) for row in tokens]
    # No real token attends to padding on its right, so it needs no attention mask.
    return pad_sequence(tokens, batch_first=True), pad_sequence(scored, batch_first=True)


def dpo_loss(policy, reference, input_ids, scored, beta):
    with torch.no_grad():
        before = spcore.token_logprobs(reference, input_ids=input_ids)
    now = spcore.token_logprobs(policy, input_ids=input_ids)
    chosen, rejected = ((now - before) * scored[:, 1:]).sum(1)
    return -F.logsigmoid(beta * (chosen - rejected))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a checkpoint's name or folder")
    parser.add_argument("data", type=Path, help="a JSON Lines file")
    parser.add_argument("output", type=Path, help="the folder to save to")
    parser.add_argument("--beta", type=float, default=0.1)
    parser.add_argument("--learning-rate", type=float, default=1e-6)
    args = parser.parse_args()
    pairs = [json.loads(line) for line in args.data.read_text(encoding="utf-8").split("\n") if line.strip()]

    device = spcore.init()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    policy = spcore.parallelize(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device))
    reference = copy.deepcopy(policy).requires_grad_(False)  # parallel too, on the same ranks
    optimizer = torch.optim.AdamW(policy.parameters(), lr=args.learning_rate)

    for step, pair in enumerate(pairs):
        input_ids, scored = encode(tokenizer, pair)
        loss = dpo_loss(policy, reference, input_ids.to(device), scored.to(device), args.beta)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.6f}", flush=True)

    if dist.get_rank() == 0:
        policy.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
