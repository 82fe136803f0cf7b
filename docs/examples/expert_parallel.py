"""Fine-tune a causal LM on a sequence x expert or a sequence x tensor mesh. All ranks share each sequence.

torchrun --nproc-per-node 8 expert_parallel.py Qwen/Qwen3-30B-A3B book.txt tuned/ --expert-ranks 8
torchrun --nproc-per-node 8 expert_parallel.py Qwen/Qwen3-8B book.txt tuned/ --tensor-ranks 2
"""

import argparse
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from transformers import AutoModelForCausalLM, AutoTokenizer, DistributedConfig

import spcore


def by_mesh(model):
    """Experts and dense weights lie on different meshes, which one call of an operator cannot mix."""
    groups = defaultdict(list)
    for weight in model.parameters():
        groups[weight.device_mesh].append(weight)
    return list(groups.values())


def clip(groups, max_norm):
    norms = [get_total_norm([weight.grad for weight in group if weight.grad is not None]) for group in groups]
    total = torch.stack([norm.full_tensor() for norm in norms]).norm()
    for group in groups:
        clip_grads_with_norm_(group, max_norm, total)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a checkpoint's name or folder")
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("output", type=Path, help="the folder to save to")
    parser.add_argument("--expert-ranks", type=int, default=1, help="ranks that divide the experts among them")
    parser.add_argument("--tensor-ranks", type=int, default=1, help="ranks that divide the heads among them")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    args = parser.parse_args()

    device = spcore.init()
    sequence_ranks, left_over = divmod(dist.get_world_size(), args.tensor_ranks)
    if left_over or sequence_ranks < 2:
        parser.error(f"--tensor-ranks must divide the {dist.get_world_size()} ranks, and leave two for the sequence")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text(encoding="utf-8"), return_tensors="pt").input_ids

    sizes = DistributedConfig(fsdp_size=sequence_ranks, tp_size=args.tensor_ranks, ep_size=args.expert_ranks)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, distributed_config=sizes).train()
    model.activation_checkpointing_enable()
    spcore.parallelize(model)  # along the `fsdp` axis
    groups = by_mesh(model)
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], lr=args.learning_rate)

    for step, sequence in enumerate(tokens.to(device).split(args.length, dim=1)):
        if sequence.shape[1] < 2:  # it has no target
            break
        loss = model(input_ids=sequence, labels=sequence).loss
        loss.backward()
        clip(groups, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.6f}", flush=True)

    model.save_pretrained(args.output)  # all ranks gather, and the first writes
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(args.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
