"""What `spcore plan` prints: the JSON, the same as text, and the command that trains as planned."""

from __future__ import annotations

import json
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from spcore.api.explain import TowerPlan
from spcore.cli.options import MAX_LENGTH, MAX_RANKS
from spcore.cli.output import model_text, print_table, say, size_text
from spcore.cli.plan.job import Job
from spcore.cli.plan.predict import Prediction
from spcore.cli.plan.recommend import USABLE
from spcore.cli.plan.search import PRECISION
from spcore.cli.plan.timing import weight_traffic
from spcore.cli.workload import Workload

_TENSOR_SCRIPT = "docs/examples/tensor_sft.py"


def figures(ranks: Sequence[Prediction], tokens: int) -> dict[str, Any]:
    """The entries for one step on a group's `tokens`. Each figure is that of the rank where it is largest."""
    fullest = max(ranks, key=lambda rank: rank.memory.total)
    job, memory = fullest.job, fullest.memory
    seconds = max((rank.seconds for rank in ranks), key=lambda seconds: seconds.total)
    return {
        "devices": job.mesh.devices,
        "options": _options(job),
        "towers": [_describe_tower(tower) for tower in ranks[0].simulation.plan.towers],
        "sent_bytes": max(rank.simulation.sent for rank in ranks),
        "weights_sent_bytes": sum(map(weight_traffic, fullest.weights.values())),
        "slices_sent_bytes": fullest.simulation.total("blocking_local") + fullest.simulation.total("blocking_remote"),
        "memory_bytes": {
            "weights": memory.weights,
            "optimizer": memory.optimizer,
            **memory.at_most._asdict(),
            "step": memory.step,
            "total": memory.total,
        },
        "at_peak_bytes": memory.at_peak._asdict(),
        "offloaded_bytes": max(rank.simulation.offloaded for rank in ranks),
        "pixel_bytes": fullest.simulation.pixel_bytes,
        "estimate": {
            "step_seconds": seconds.total,
            **{f"{part}_seconds": value for part, value in asdict(seconds).items()},
            "tokens_per_second": tokens * job.mesh.data / seconds.total,
            "rates": asdict(fullest.hardware),
        },
    }


def _options(job: Job) -> dict[str, Any]:
    """By the names of the command's own."""
    return {
        "ranks": job.mesh.sequence,
        "data_size": job.mesh.data,
        "tensor_size": job.mesh.tensor,
        "expert_size": job.mesh.expert,
        "shard_weights": job.mesh.is_sharded,
        "lora": job.lora_rank,
        "master_weights": job.master_weights,
        "checkpointing": job.checkpointing,
        "tile_mlp": job.tile_mlp,
        "offload_activations": job.offload_activations,
    }


def _describe_tower(tower: TowerPlan) -> dict[str, Any]:
    """Layers that have the same plan share an entry."""
    attention = []
    for plan in dict.fromkeys(tower.layers.values()):
        layers = [index for index, layer_plan in tower.layers.items() if layer_plan == plan]
        entry = {"layers": layers, **asdict(plan)}
        del entry["kernel"]  # the simulation's own, which says nothing about a real run
        attention.append(entry)
    return {"name": tower.name, "tokens": list(tower.tokens), "attention": attention}


# The command that trains.


def training_command(workload: Workload, job: Job, length: int, lora_targets: list[str]) -> str:
    """TRL's script for fine-tuning, under spcore-train's launcher."""
    mesh = job.mesh
    nodes = math.ceil(mesh.devices / mesh.ranks_per_host)
    while mesh.devices % nodes:  # torchrun starts equally many ranks on each
        nodes += 1
    torchrun = ["torchrun", "--nproc-per-node", str(mesh.devices // nodes)]
    if nodes > 1:
        torchrun += ["--nnodes", str(nodes), "--rdzv-backend", "c10d", "--rdzv-endpoint", "FIRST_NODE:29400"]

    parallel = ["--sequence-parallel-size", str(mesh.sequence)]
    if job.options:
        parallel += ["--sequence-parallel-options", json.dumps(job.options)]
    if mesh.tensor > 1:  # the launcher cannot know of a tensor axis in time
        launcher, script = [_TENSOR_SCRIPT, *parallel], []
    else:
        launcher, script = ["-m", "spcore_train", *parallel], ["-m", "trl.scripts.sft"]

    script += ["--model_name_or_path", workload.source.checkpoint or "MODEL"]
    script += ["--dataset_name", "DATASET", "--output_dir", "OUTPUT"]
    batch = ["--max_length", str(length), "--per_device_train_batch_size", str(workload.batch_size)]
    batch += ["--gradient_checkpointing", json.dumps(job.checkpointing)]
    if workload.documents > 1:
        batch += ["--packing"]
    lines = [torchrun, launcher, script, batch, _weight_arguments(workload.dtype, job)]
    if job.lora_rank:
        lines.append(["--use_peft", "--lora_r", str(job.lora_rank), "--lora_target_modules", *lora_targets])
    return " \\\n  ".join(map(shlex.join, lines))


def _weight_arguments(dtype: str, job: Job) -> list[str]:
    mesh = job.mesh
    # Trainer's own FSDP2 needs accelerators.
    by_transformers = mesh.needs_distributed_config or (mesh.is_sharded and job.on_cpu)
    by_trainer = mesh.is_sharded and not by_transformers
    # That one makes float32 of the trained weights under mixed precision, and PEFT does so always.
    loads_float32 = job.master_weights and not by_trainer and not job.lora_rank
    arguments = ["--dtype", "float32" if loads_float32 else dtype]
    arguments += ["--bf16", json.dumps(job.master_weights and dtype == "bfloat16")]
    if job.master_weights and dtype == "float16":
        arguments += ["--fp16"]
    if job.on_cpu:
        arguments += ["--use_cpu"]
    if by_trainer:
        arguments += ["--fsdp", "--fsdp_config", json.dumps({"version": 2})]
    if by_transformers:
        config = {"fsdp_size": mesh.replicas, "tp_size": mesh.tensor, "ep_size": mesh.expert}
        if job.master_weights:
            config["fsdp_mixed_precision"] = True
        arguments += ["--save_only_model", "--model_init_kwargs", json.dumps({"distributed_config": config})]
    return arguments


# The text.


def print_result(result: dict[str, Any], explanation: str) -> None:
    where = "CPUs" if result["device"] == "cpu" else "accelerators"
    say(f"{model_text(result['model'], result['tiny'])}: a training step in {result['dtype']}, on {where}")
    if "fits" in result:
        say(f"{'Recommended' if result['fits'] else 'The leanest that was tried'}: {_flags(result['options'])}")
    say(re.sub(r" kernel \w+,", "", explanation))  # the simulation's kernel says nothing about a real run
    say()
    _print_memory(result)
    say()
    _print_time(result["estimate"])
    if "longest" in result:
        say()
        say(_longest_text(result))
    if "fits" in result:
        say()
        say(_verdict(result))


def _flags(options: dict[str, Any]) -> str:
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif value and (value > 1 or name in ("ranks", "lora")):
            words.append(f"{flag} {value}")
    return " ".join(words)


def _print_memory(result: dict[str, Any]) -> None:
    memory, at_peak = result["memory_bytes"], result["at_peak_bytes"]
    rows = [("Weights", size_text(memory["weights"]), ""), ("Optimiser", size_text(memory["optimizer"]), "")]
    for part, label in (
        ("gradients", "Gradients"),
        ("activations", "Activations"),
        ("buffers", "Gathered weights and buffers"),
    ):
        if memory[part]:
            rows.append((label, size_text(at_peak[part]), size_text(memory[part])))
    rows.append(("Memory in all", f"{size_text(memory['total'])} ({memory['total'] / 1e9:,.1f} GB)", ""))
    print_table(("Each rank", "At the peak", "At most"), rows)

    others = {
        "Offloaded to host memory": result["offloaded_bytes"],
        "Pixel values, left in host memory": result["pixel_bytes"],
        "Sent in a step within the group": result["sent_bytes"],
        "Sent for tensor and expert parallelism": result["slices_sent_bytes"],
        "Sent of weights and their gradients": result["weights_sent_bytes"],
    }
    if any(others.values()):
        say()
        print_table(("", ""), [(label, size_text(size)) for label, size in others.items() if size])


def _print_time(estimate: dict[str, Any]) -> None:
    parts = [
        f"{_duration(estimate[f'{part}_seconds'])} {part}"
        for part in ("computing", "waiting", "offloading")
        if estimate[f"{part}_seconds"]
    ]
    say(
        f"Estimate, not a measurement: {_duration(estimate['step_seconds'])} a step ({', '.join(parts)}), "
        f"{estimate['tokens_per_second']:,.0f} tokens a second."
    )
    rates = estimate["rates"]
    links = [f"--{link}-bandwidth {rates[f'{link}_bytes'] / 1e9:g}" for link in ("memory", "local", "remote", "host")]
    say(f"It assumes --tflops {rates['flops'] / 1e12:g} and, in GB/s, {' '.join(links)}.")


def _duration(seconds: float) -> str:
    for unit, size in ("h", 3600), ("min", 60), ("s", 1):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.2g} ms"


def _longest_text(result: dict[str, Any]) -> str:
    length, budget = result["longest"], size_text(result["budget_bytes"])
    if length == 0:
        remedy = "Use more devices" if result["options"]["shard_weights"] else "Add --shard-weights"
        return (
            f"No sequence fits {budget}: the weights, their gradients and the optimiser leave no room. "
            f"{remedy}, or give --devices in place of --ranks for a recommendation."
        )
    search_hit_its_limit = length * (1 + PRECISION) > MAX_LENGTH
    bound = "at least " if search_hit_its_limit else ""
    return f"The longest sequence that fits {budget}: {bound}{length:,} tokens."


def _verdict(result: dict[str, Any]) -> str:
    total, budget = result["memory_bytes"]["total"], result["budget_bytes"]
    if result["fits"]:
        sentences = [f"It takes {total / budget:.0%} of {size_text(budget)}."]
        if total > USABLE * budget:
            sentences.append("That leaves little for the allocator's gaps.")
        if result["pixel_bytes"]:
            sentences.append("Add the pixel values if your trainer moves whole batches to the device, as TRL's does.")
        where = " in a checkout of spcore" if result["options"]["tensor_size"] > 1 else ""
        sentences.append(f"Fill in the capitals, and run this on each node{where}:")
        return f"{' '.join(sentences)}\n\n{result['command']}"
    if result["enough_devices"] is None:
        more = f"No number of devices up to {MAX_RANKS:,} was found to fit."
    else:
        more = f"So would --devices {result['enough_devices']}."
    smaller = "a shorter --length"
    if not result["options"]["lora"] and 2 * result["memory_bytes"]["optimizer"] > total - budget:
        smaller += ", or --lora 16"
    return (
        f"Nothing fits {size_text(budget)} on {result['devices']} devices. "
        f"Devices with {size_text(total / USABLE)} each would do. {more} Otherwise try {smaller}."
    )
