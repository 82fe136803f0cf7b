"""Measures real training steps on CPU ranks. It reads a plan's JSON from each line, and answers on a line.

It runs as a process of its own, since the gaps in a used heap would blur the resident memory.
"""

import json
import sys
from contextlib import nullcontext

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from spcore import parallelize
from spcore.cli.measuring import tensor_memory
from spcore.cli.media import PIXELS, Media
from spcore.cli.models import find_source
from spcore.cli.workload import Workload
from spcore.testing import run_ranks
from spcore.testing.families import enable_checkpointing


def load(plan, workload):
    options = plan["options"]
    if options["tensor_size"] == options["expert_size"] == 1:
        return workload.model("cpu")
    config = transformers.distributed.DistributedConfig(
        fsdp_size=options["data_size"] * options["ranks"],
        tp_size=options["tensor_size"],
        ep_size=options["expert_size"],
        fsdp_mixed_precision=options["master_weights"],
    )
    dtype = "float32" if options["master_weights"] else plan["dtype"]
    model_class = getattr(transformers, workload.source.model_class)
    return model_class.from_pretrained(plan["model"], dtype=dtype, distributed_config=config)


def shard_as_accelerate_does(model, policy):
    layers = [module for module in model.modules() if isinstance(module, transformers.GradientCheckpointingLayer)]
    for layer in layers:
        fully_shard(layer, mp_policy=policy)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tail = [model.get_decoder().norm, head]
    if embedding.weight is head.weight:
        tail.append(embedding)
    else:
        fully_shard(embedding, mp_policy=policy)
    fully_shard(tail, mp_policy=policy, reshard_after_forward=False)
    fully_shard(model, mp_policy=policy)


def local_bytes(tensors):
    return sum((tensor.to_local() if isinstance(tensor, DTensor) else tensor).nbytes for tensor in tensors)


def measure(plan, media):
    options, dtype = plan["options"], getattr(torch, plan["dtype"])
    media = Media(*media) if media else None
    workload = Workload(find_source(plan["model"]), plan["dtype"], batch_size=plan["batch_size"], media=media)
    model = load(plan, workload).train()
    batch = workload.batch(model, plan["length"])
    batch.update({name: torch.rand_like(batch[name]) for name in PIXELS.values() if name in batch})
    if options["checkpointing"]:
        enable_checkpointing(model)
    if options["lora"]:
        targets = "all-linear" if plan["lora_targets"] == ["all-linear"] else plan["lora_targets"]
        peft.get_peft_model(model, peft.LoraConfig(r=options["lora"], target_modules=targets))

    sizes = (options["data_size"], options["ranks"], options["tensor_size"])
    mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("data", "sequence", "tensor"))
    parallelize(model, mesh["sequence"], tile_mlp=options["tile_mlp"], gather_outputs=media is None)
    autocast = nullcontext()
    if options["tensor_size"] == options["expert_size"] == 1:
        if options["master_weights"]:
            for weight in model.parameters():
                weight.data = weight.data.float() if weight.requires_grad else weight.data
        if options["shard_weights"]:
            mixed = MixedPrecisionPolicy(dtype, torch.float32)
            shard_as_accelerate_does(model, mixed if options["master_weights"] else MixedPrecisionPolicy())
        elif options["master_weights"]:
            autocast = torch.autocast("cpu", dtype)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    is_ddp = options["data_size"] > 1 and not options["shard_weights"]
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if is_ddp else model

    def step():
        with autocast:
            loss = wrapped(**batch, use_cache=False).loss
        loss.backward()

    step()
    optimizer.step()
    gradients = local_bytes(weight.grad for weight in trained if weight.grad is not None)
    if is_ddp:  # it builds its buckets anew in the second step
        step()
    optimizer.zero_grad()
    states = [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    dist.barrier()
    return {
        "weights": local_bytes(model.parameters()),
        "optimizer": local_bytes(states),
        "gradients": gradients,
        "step": tensor_memory(step, torch.device("cpu")) + (gradients if is_ddp else 0),  # the buckets were there
    }


if __name__ == "__main__":
    for line in sys.stdin:
        plan, media = json.loads(line)
        find_source(plan["model"]).skeleton()  # imports the model's code once, for all the forked ranks
        ranks = run_ranks(measure, plan["devices"], plan, media, timeout=300)
        print(json.dumps({part: max(rank[part] for rank in ranks) for part in ranks[0]}), flush=True)
