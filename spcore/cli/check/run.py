"""Runs one step of the stock model and one of the split model, each in processes of its own, and compares them."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spcore.api.explain import explain
from spcore.api.parallelize import parallelize
from spcore.attention.planning.planner import ulysses_sizes
from spcore.cli.limits import cores
from spcore.cli.measuring import measure
from spcore.cli.models import Source
from spcore.cli.output import explained
from spcore.errors import SpcoreError
from spcore.model.discovery.backends import find_backend
from spcore.testing.comparison import TOLERANCE, Step, relative_error, run_step, step_errors
from spcore.testing.generation import generate_step
from spcore.testing.launch import report, run_ranks


@dataclass(frozen=True)
class Trial:
    """`options` are for `parallelize`."""

    source: Source
    batch: dict[str, Any]
    options: dict[str, Any]
    device: str
    new_tokens: int

    @cached_property
    def model(self) -> Any:
        return self.source.build()

    def __getstate__(self) -> dict[str, Any]:
        """Forked ranks share the parent's weights; spawned ones load their own."""
        return {name: value for name, value in vars(self).items() if name != "model"}


def check_options(ranks: int, device: str, options: dict[str, Any]) -> None:
    """Refuse what can be refused before a model is loaded."""
    ulysses_sizes(options["strategy"], options["ulysses_size"], ranks)
    find_backend(options["backend"])
    if device != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or device != accelerator.type:
            choices = "cpu" if accelerator is None else f"cpu or {accelerator.type}"
            raise SpcoreError(f"torch has no device of type {device!r} here. Use --device {choices}.")


def run_trial(trial: Trial, ranks: int, show: Callable[[str], None]) -> dict[str, Any]:
    show("Loading the model")
    _ = trial.model
    launch: dict[str, Any] = {"timeout": None, "device": trial.device, "threads": max(cores() // ranks, 1)}
    # The stock results pass through a file that the ranks map, so there is one copy however many ranks compare.
    with tempfile.TemporaryDirectory(prefix="spcore-") as folder:
        path = Path(folder, "stock.pt")
        (stock,) = run_ranks(_run_stock, 1, trial, path, on_report=lambda _, stage: show(f"Stock: {stage}"), **launch)
        show(f"Starting {ranks} rank{'s' * (ranks > 1)}")
        runs = run_ranks(_run_split, ranks, trial, path, on_report=lambda r, text: show(f"Rank {r}: {text}"), **launch)
    by_rank, plans = [run.pop("errors") for run in runs], [run.pop("plan") for run in runs]
    worst = {name: max(errors[name] for errors in by_rank) for name in by_rank[0]}
    errors = dict(sorted(worst.items(), key=lambda item: -item[1]))
    mismatches = [name for name, error in errors.items() if not error < TOLERANCE]
    return {
        "passed": not mismatches,
        "weights": "random" if trial.source.checkpoint is None else "checkpoint",
        "device": trial.device,
        "threads": launch["threads"],
        "inputs": {name: list(value.shape) for name, value in trial.batch.items() if isinstance(value, Tensor)},
        "plan": plans[0][0],
        "towers_without_traffic": plans[0][1],
        "tolerance": TOLERANCE,
        "mismatches": mismatches,
        "stock": stock,
        "ranks": runs,
        "errors": {name: error if math.isfinite(error) else None for name, error in errors.items()},
    }


def _run_stock(trial: Trial, path: Path) -> dict[str, Any]:
    model, batch = _placed(trial)
    problem = "The stock model fails on this input, without spcore"
    with explained(problem, "Try a shorter --length, or other input."):
        step, run = _measured_step(model, batch, trial.device)
    with explained(problem, "Try a smaller --generate, a shorter --length, or other input."):
        generated = _generate(model, batch, trial.new_tokens)
    with explained("Cannot store the stock model's results", "Point TMPDIR at a disk with room for the gradients."):
        torch.save((step.outputs, step.gradients, generated), path)
    return run


def _run_split(trial: Trial, path: Path) -> dict[str, Any]:
    model, batch = _placed(trial)
    report("parallelizing")
    parallelize(model, **trial.options)
    step, run = _measured_step(model, batch, trial.device)
    plan = explain(model)
    apart = [t.name for t in plan.towers if t.layers and not any(layer.sent_bytes for layer in t.layers.values())]
    outputs, gradients, generated = torch.load(path, map_location="cpu", mmap=True)
    if "logits" in outputs and "logits" not in step.outputs:
        # The step above is the one that training runs, with its loss in tiles. Logits take a call without labels.
        report("logits")
        unlabelled = {name: value for name, value in batch.items() if name != "labels"}
        step.outputs["logits"] = run_step(model, unlabelled, backward=False).outputs["logits"]
    report("comparing")
    errors = step_errors(step, Step(outputs, gradients))
    if generated is not None:
        tokens, logits = _generate(model, batch, trial.new_tokens)
        errors["generated tokens"] = float(not torch.equal(tokens.cpu(), generated[0]))
        errors["generated logits"] = relative_error(logits, generated[1])
    return {**run, "errors": errors, "plan": (repr(plan), apart if plan.ranks > 1 else [])}


def _placed(trial: Trial) -> tuple[Any, dict[str, Any]]:
    batch = {
        name: value.to(trial.device) if isinstance(value, Tensor) else value for name, value in trial.batch.items()
    }
    return trial.model.to(trial.device), batch


def _generate(model: Any, batch: dict[str, Any], new_tokens: int) -> Any:
    if not new_tokens:
        return None
    report(f"generating {new_tokens} tokens")
    return generate_step(model, batch, new_tokens)


def _measured_step(model: Any, batch: dict[str, Any], device: str) -> tuple[Step, dict[str, Any]]:
    for parameter in model.parameters():
        parameter.detach().sum()  # mapped weights become resident when first read, which is not the step's doing
    report("forward and backward")
    steps: list[Step] = []
    cost = measure(lambda: steps.append(run_step(model, batch)), torch.device(device))
    (step,) = steps
    loss = float(step.outputs["loss"]) if "loss" in step.outputs else math.nan
    run = {"tokens": step.tokens, "seconds": cost.seconds[0], "memory_bytes": cost.memory}
    return step, {"loss": loss if math.isfinite(loss) else None, **run}
