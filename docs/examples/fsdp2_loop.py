"""Fine-tune a causal LM on a data x sequence mesh, with FSDP2 sharding the weights over all ranks.

torchrun --nproc-per-node 4 fsdp2_loop.py HuggingFaceTB/SmolLM2-135M book.txt tuned/ --sequence-ranks 2
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, GradientCheckpointingLayer

import spcore


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a checkpoint's name or folder")
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("output", type=Path, help="the folder to save to")
    parser.add_argument("--sequence-ranks", type=int, default=2, help="ranks that share a sequence")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a sequence")
    parser.add_argument("--accumulation", type=int, default=2, help="backward passes in a step")
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--bfloat16", action="store_true", help="compute in bfloat16; the weights stay float32")
    args = parser.parse_args()

    device = spcore.init()
    groups, left_over = divmod(dist.get_world_size(), args.sequence_ranks)
    if left_over:
        parser.error(f"--sequence-ranks must divide the {dist.get_world_size()} ranks")
    mesh = init_device_mesh(device.type, (groups, args.sequence_ranks), mesh_dim_names=("data", "sequence"))
    world = init_device_mesh(device.type, (dist.get_world_size(),))

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]
    steps = len(tokens) // (step_tokens := args.accumulation * groups * args.length)
    if not steps:
        parser.error(f"the text has {len(tokens)} tokens, and one step takes {step_tokens}")
    data = tokens[: steps * step_tokens].view(steps, args.accumulation, groups, 1, args.length)

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    if hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable()
    else:  # its name in older versions of transformers
        model.gradient_checkpointing_enable()
    spcore.parallelize(model, mesh["sequence"])
    policy = MixedPrecisionPolicy(torch.bfloat16 if args.bfloat16 else None, reduce_dtype=torch.float32)
    for module in [*(module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)), model]:
        fully_shard(module, mesh=world, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)

    for step, passes in enumerate(data):
        total = torch.zeros((), device=device)
        # The data rank picks the sequence, so the ranks of one group get the same.
        for sequence in passes[:, mesh["data"].get_local_rank()].to(device):
            loss = model(input_ids=sequence, labels=sequence).loss / args.accumulation
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total, group=mesh["data"].get_group())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {total.item() / groups:.6f}", flush=True)

    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:
        model.save_pretrained(args.output, state_dict=weights)
        tokenizer.save_pretrained(args.output)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
