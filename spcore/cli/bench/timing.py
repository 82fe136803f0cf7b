"""The runs of `spcore bench`, on local ranks or on those that torchrun started."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from spcore.api.explain import explain
from spcore.api.parallelize import parallelize
from spcore.cli.limits import cores
from spcore.cli.measuring import Measurement, measure, tensor_memory, train_step, worst
from spcore.cli.output import explained, is_out_of_memory
from spcore.cli.workload import Workload
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.kit.lazy import map_tensors
from spcore.model.discovery.detect import detect
from spcore.testing.comparison import run_step
from spcore.testing.launch import RankFailure, report, run_ranks

Show = Callable[[str], None]
_WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class Job:
    work: Workload
    batch: dict[str, Any]
    device: str
    steps: int
    options: dict[str, Any]


@dataclass(frozen=True)
class _RankRun:
    measured: Measurement
    tokens: int
    sent_bytes: int = 0
    chosen: tuple[str, ...] = ()


class _OutOfMemory(SpcoreError):
    pass


def default_device() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def distinct_strategies(ranks: int) -> list[str]:
    composite = any(ranks % size == 0 for size in range(2, ranks))
    return ["stock", "auto", *["ulysses", "ring"] * (ranks > 1), *["hybrid"] * composite]


def run_local(job: Job, strategies: Sequence[str], ranks: int, show: Show) -> list[dict[str, Any]]:
    """Each strategy gets fresh processes, so one that runs out of memory spoils no other."""
    launch: dict[str, Any] = {"timeout": None, "device": job.device, "threads": max(cores() // ranks, 1)}
    launch["on_report"] = lambda rank, stage: show(stage) if rank == 0 else None
    runs = []
    for name in strategies:
        try:
            runs.append(_summary(name, run_ranks(_run, 1 if name == "stock" else ranks, job, name, report, **launch)))
        except (RankFailure, _OutOfMemory) as error:
            runs.append({"strategy": name, "error": str(error)})
    return runs


def run_launched(job: Job, strategies: Sequence[str], show: Show) -> list[dict[str, Any]]:
    """Stock runs on the first rank while the others wait. A split run that fails ends the job."""
    if job.device != "cpu":
        module = torch.get_device_module(job.device)
        module.set_device(int(os.environ["LOCAL_RANK"]) % module.device_count())
    dist.init_process_group(dist.get_default_backend_for_device(job.device), timeout=timedelta(hours=2))
    group = Group.of(None)
    runs = []
    for name in strategies:
        if name != "stock":
            runs.append(_summary(name, group.all_gather_objects(_run(job, name, show))))
            continue
        try:
            run = _summary(name, [_run(job, name, show)]) if group.rank == 0 else None
        except SpcoreError as error:
            run = {"strategy": name, "error": str(error)}
        runs.append(group.all_gather_objects(run)[0])
    dist.destroy_process_group()
    return runs


def _run(job: Job, strategy: str, show: Show) -> _RankRun:
    with explained(f"{job.work.source.name} failed under {strategy}", "Try a shorter --length."):
        try:
            return _measure(job, strategy, lambda stage: show(f"{strategy}: {stage}"))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise _OutOfMemory("Out of memory. Try --checkpointing, --tile-mlp or a shorter --length.") from None


def _measure(job: Job, strategy: str, show: Show) -> _RankRun:
    show("building the model")
    device, split = torch.device(job.device), strategy != "stock"
    model = job.work.model(job.device)
    if split:
        parallelize(model, strategy=strategy, **job.options)
    batch = map_tensors(job.batch, lambda tensor: tensor.to(device))
    step = partial(train_step, model, batch)

    show("measuring memory")
    # A first, short step loads the code, which is not the step's memory.
    text = batch.keys() <= {"input_ids", "labels", "position_ids"}
    short = {name: value[:, :_WARM_UP_TOKENS] for name, value in batch.items()} if text else batch
    tensor_memory(partial(train_step, model, short), device)
    model.zero_grad(set_to_none=True)
    before = explain(model).sent_bytes if split else 0
    memory = tensor_memory(step, device)
    plan = explain(model) if split else None

    numbers = count(1)

    def shown_step() -> None:
        show(f"step {next(numbers)} of {job.steps}")
        step()

    measured = replace(measure(shown_step, device, job.steps, together=split), memory=memory)
    if plan is None:
        return _RankRun(measured, batch["input_ids"].numel() if text else _tokens_in_towers(model, batch))
    tokens = sum(sum(tower.tokens) for tower in plan.towers)
    chosen = dict.fromkeys(layer.strategy for tower in plan.towers for layer in tower.layers.values())
    return _RankRun(measured, tokens, plan.sent_bytes - before, tuple(chosen))


def _tokens_in_towers(model: Any, batch: dict[str, Any]) -> int:
    found, seen = detect(model), run_step(model, batch, backward=False).tokens
    towers = (tower for tower in found.towers if not tower.replicated)
    return sum(total // len(found.layers(tower)) for tower, total in zip(towers, seen.values(), strict=True))


def _summary(strategy: str, ranks: Sequence[_RankRun]) -> dict[str, Any]:
    measured = worst([rank.measured for rank in ranks])
    seconds = statistics.median(measured.seconds)
    return {
        "strategy": strategy,
        "ranks": len(ranks),
        "chosen": list(ranks[0].chosen),
        "seconds": seconds,
        "step_seconds": list(measured.seconds),
        "tokens_per_second": ranks[0].tokens / seconds,
        "memory_bytes": measured.memory,
        "sent_bytes": max(rank.sent_bytes for rank in ranks),
    }
