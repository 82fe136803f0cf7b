"""The runs of `spcore bench`, on local ranks or on those that torchrun started."""

from __future__ import annotations

import itertools
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from spcore.api.explain import explain
from spcore.api.parallelize import parallelize
from spcore.cli.measuring import Measurement, measure, tensor_memory, train_step, worst
from spcore.cli.output import OutOfMemory, Show, explained, refusing_out_of_memory
from spcore.cli.ranks import threads_per_rank
from spcore.cli.workload import Workload
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.model.discovery.detect import detect
from spcore.model.discovery.towers import label_of
from spcore.nested import map_tensors
from spcore.testing.comparison import run_step
from spcore.testing.launch import RankFailure, report, run_ranks

_WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class Job:
    """What is timed under each strategy.

    Attributes:
        workload: Builds the model.
        batch: The model's keyword arguments, on the CPU.
        device: The type of device that the ranks use.
        steps: How many steps are timed.
        options: For `parallelize`, besides the strategy.
    """

    workload: Workload
    batch: dict[str, Any]
    device: str
    steps: int
    options: dict[str, Any]


@dataclass(frozen=True)
class _RankRun:
    """One rank's results under one strategy.

    Attributes:
        measured: The steps' times, and one step's memory.
        tokens: The tokens of one step, on all ranks together.
        sent_bytes: What this rank sends in one step.
        chosen: The strategies that the layers used.
    """

    measured: Measurement
    tokens: int
    sent_bytes: int = 0
    chosen: tuple[str, ...] = ()


def distinct_strategies(ranks: int) -> list[str]:
    """The strategies that differ on this many ranks."""
    strategies = ["stock", "auto"]
    if ranks > 1:
        strategies += ["ulysses", "ring"]
    if any(ranks % size == 0 for size in range(2, ranks)):  # on a prime number, hybrid is one of those two
        strategies.append("hybrid")
    return strategies


def run_local(job: Job, strategies: Sequence[str], ranks: int, show: Show) -> list[dict[str, Any]]:
    """Each strategy gets fresh processes, so one that runs out of memory spoils no other."""

    def show_first_rank(rank: int, stage: str) -> None:
        if rank == 0:
            show(stage)

    runs = []
    for strategy in strategies:
        size = 1 if strategy == "stock" else ranks
        try:
            by_rank = run_ranks(
                _run,
                size,
                job,
                strategy,
                report,
                timeout=None,
                device=job.device,
                threads=threads_per_rank(ranks),
                on_report=show_first_rank,
            )
        except (RankFailure, OutOfMemory) as error:
            runs.append({"strategy": strategy, "error": str(error)})
        else:
            runs.append(_summary(strategy, by_rank))
    return runs


def run_under_torchrun(job: Job, strategies: Sequence[str], show: Show) -> list[dict[str, Any]]:
    """Stock runs on the first rank while the others wait. A split run that fails ends the job."""
    if job.device != "cpu":
        accelerator = torch.get_device_module(job.device)
        accelerator.set_device(int(os.environ["LOCAL_RANK"]) % accelerator.device_count())
    dist.init_process_group(dist.get_default_backend_for_device(job.device), timeout=timedelta(hours=2))
    group = Group.of(None)
    runs = []
    for strategy in strategies:
        if strategy == "stock":
            run = _run_stock_here(job, show) if group.rank == 0 else {}
            runs.append(group.all_gather_objects(run)[0])
        else:
            by_rank = group.all_gather_objects(_run(job, strategy, show))
            runs.append(_summary(strategy, by_rank))
    dist.destroy_process_group()
    return runs


def _run_stock_here(job: Job, show: Show) -> dict[str, Any]:
    try:
        return _summary("stock", [_run(job, "stock", show)])
    except SpcoreError as error:
        return {"strategy": "stock", "error": str(error)}


def _run(job: Job, strategy: str, show: Show) -> _RankRun:
    with (
        explained(f"{job.workload.source.name} failed under {strategy}", "Try a shorter --length."),
        refusing_out_of_memory("Out of memory. Try --checkpointing, --tile-mlp or a shorter --length."),
    ):
        return _measure(job, strategy, lambda stage: show(f"{strategy}: {stage}"))


def _measure(job: Job, strategy: str, show: Show) -> _RankRun:
    show("building the model")
    device = torch.device(job.device)
    is_split = strategy != "stock"
    model = job.workload.model(job.device)
    if is_split:
        parallelize(model, strategy=strategy, **job.options)
    batch = map_tensors(job.batch, lambda tensor: tensor.to(device))

    show("measuring memory")
    _warm_up(model, batch, device)
    sent_before = explain(model).sent_bytes if is_split else 0
    memory = tensor_memory(lambda: train_step(model, batch), device)
    plan = explain(model) if is_split else None

    step_numbers = itertools.count(1)

    def timed_step() -> None:
        show(f"step {next(step_numbers)} of {job.steps}")
        train_step(model, batch)

    times = measure(timed_step, device, job.steps, together=is_split)
    measured = replace(times, memory=memory)
    if plan is None:
        return _RankRun(measured, _stock_tokens(model, batch))
    tokens = sum(sum(tower.tokens) for tower in plan.towers)
    layer_strategies = [layer.strategy for tower in plan.towers for layer in tower.layers.values()]
    return _RankRun(measured, tokens, plan.sent_bytes - sent_before, chosen=tuple(dict.fromkeys(layer_strategies)))


def _is_text(batch: dict[str, Any]) -> bool:
    return batch.keys() <= {"input_ids", "labels", "position_ids"}


def _warm_up(model: nn.Module, batch: dict[str, Any], device: torch.device) -> None:
    """A first, short step loads the code, which is not the step's memory."""
    if _is_text(batch):
        batch = {name: tensor[:, :_WARM_UP_TOKENS] for name, tensor in batch.items()}
    tensor_memory(lambda: train_step(model, batch), device)
    model.zero_grad(set_to_none=True)


def _stock_tokens(model: nn.Module, batch: dict[str, Any]) -> int:
    """The tokens in all the towers that would be split: the count that `explain` gives for a split model."""
    if _is_text(batch):
        return batch["input_ids"].numel()
    found = detect(model)
    towers = [tower for tower in found.towers if not tower.replicated]
    summed_over_layers = run_step(model, batch, backward=False).tokens
    return sum(summed_over_layers[label_of(tower)] // len(found.layers(tower)) for tower in towers)


def _summary(strategy: str, by_rank: Sequence[_RankRun]) -> dict[str, Any]:
    """One entry of the report's `runs`."""
    measured = worst([run.measured for run in by_rank])
    seconds = statistics.median(measured.seconds)
    return {
        "strategy": strategy,
        "ranks": len(by_rank),
        "chosen": list(by_rank[0].chosen),
        "seconds": seconds,
        "step_seconds": list(measured.seconds),
        "tokens_per_second": by_rank[0].tokens / seconds,
        "memory_bytes": measured.memory,
        "sent_bytes": max(run.sent_bytes for run in by_rank),
    }
