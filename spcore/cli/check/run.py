"""Runs one step of the stock model and one of the split model, each in processes of its own, and compares them."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from spcore.api.explain import Explanation, explain
from spcore.api.parallelize import keep_logits, parallelize
from spcore.cli.measuring import measure
from spcore.cli.models import Source
from spcore.cli.output import Show, explained, ranks_text
from spcore.cli.ranks import threads_per_rank
from spcore.nested import map_tensors
from spcore.testing.comparison import TOLERANCE, Step, batch_on, relative_error, run_step, step_errors
from spcore.testing.generation import generate_step
from spcore.testing.launch import report, run_ranks
from spcore.testing.speech import is_speech_model


@dataclass(frozen=True)
class Check:
    """What the stock model and the split one both run.

    Attributes:
        source: Builds the model.
        batch: The model's keyword arguments, on the CPU.
        options: For `parallelize`.
        device: The type of device that the ranks use.
        new_tokens: How many tokens to generate after the training step, or 0.
        dtype: Of the weights and the batch, `"float32"` or `"float64"`.
    """

    source: Source
    batch: dict[str, Any]
    options: dict[str, Any]
    device: str
    new_tokens: int
    dtype: str = "float32"

    @cached_property
    def model(self) -> PreTrainedModel:
        return self.source.build().to(getattr(torch, self.dtype))

    def batch_on_device(self) -> dict[str, Any]:
        dtype = getattr(torch, self.dtype)
        batch = batch_on(self.device, self.batch)
        return map_tensors(batch, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def __getstate__(self) -> dict[str, Any]:
        """Forked ranks share the parent's weights; spawned ones load their own."""
        return {name: value for name, value in vars(self).items() if name != "model"}


@dataclass(frozen=True)
class _RankResult:
    """What one rank of the split model found.

    Attributes:
        summary: The rank's entry in the report: its loss, tokens, time and memory.
        errors: The relative error of each output and gradient.
        plan: `explain`'s text.
        towers_without_traffic: The towers in which the ranks exchanged no keys.
    """

    summary: dict[str, Any]
    errors: dict[str, float]
    plan: str
    towers_without_traffic: list[str]


def run_check(check: Check, ranks: int, show: Show) -> dict[str, Any]:
    """Run the stock model and then the split one. Returns the comparison, as the report has it."""
    show("Loading the model")
    _ = check.model  # before the fork, so that all ranks share one copy
    threads = threads_per_rank(ranks)
    launch = partial(run_ranks, timeout=None, device=check.device, threads=threads)
    # The stock results pass through a file that the ranks map, so there is one copy however many ranks compare.
    with tempfile.TemporaryDirectory(prefix="spcore-") as folder:
        path = Path(folder, "stock.pt")
        (stock,) = launch(_run_stock, 1, check, path, on_report=lambda _, stage: show(f"Stock: {stage}"))
        show(f"Starting {ranks_text(ranks)}")
        by_rank = launch(_run_split, ranks, check, path, on_report=lambda rank, stage: show(f"Rank {rank}: {stage}"))

    errors = _worst_errors(by_rank)
    mismatches = [name for name, error in errors.items() if not error < TOLERANCE]
    return {
        "passed": not mismatches,
        "weights": "random" if check.source.is_tiny else "checkpoint",
        "device": check.device,
        "dtype": check.dtype,
        "threads": threads,
        "inputs": {name: list(value.shape) for name, value in check.batch.items() if isinstance(value, Tensor)},
        "plan": by_rank[0].plan,
        "towers_without_traffic": by_rank[0].towers_without_traffic,
        "tolerance": TOLERANCE,
        "mismatches": mismatches,
        "stock": stock,
        "ranks": [result.summary for result in by_rank],
        "errors": {name: _for_json(error) for name, error in errors.items()},
    }


def _worst_errors(by_rank: Sequence[_RankResult]) -> dict[str, float]:
    """Each result's error on the rank where it is largest, with the worst result first."""
    worst = {name: max(result.errors[name] for result in by_rank) for name in by_rank[0].errors}
    return dict(sorted(worst.items(), key=lambda item: item[1], reverse=True))


def _for_json(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _run_stock(check: Check, path: Path) -> dict[str, Any]:
    """Store the stock results in `path`, and return the step's summary."""
    model = check.model.to(check.device)
    batch = check.batch_on_device()
    problem = "The stock model fails on this input, without spcore"
    other_input = "a longer or a shorter --audio" if is_speech_model(model) else "a shorter --length"
    with explained(problem, f"Try {other_input}, or other input."):
        step, summary = _measured_step(model, batch, check.device)
    generated = None
    if check.new_tokens:
        with explained(problem, "Try a smaller --generate, a shorter --length, or other input."):
            generated = _generate(model, batch, check.new_tokens)
    with explained("Cannot store the stock model's results", "Point TMPDIR at a disk with room for the gradients."):
        torch.save((step.outputs, step.gradients, generated), path)
    return summary


def _run_split(check: Check, path: Path) -> _RankResult:
    """Compare this rank's results with the stock ones in `path`."""
    model = check.model.to(check.device)
    batch = check.batch_on_device()
    report("parallelizing")
    parallelize(model, **check.options)
    step, summary = _measured_step(model, batch, check.device)
    plan = explain(model)

    stock_outputs, stock_gradients, stock_generated = torch.load(path, map_location="cpu", mmap=True)
    if "logits" in stock_outputs and "logits" not in step.outputs:
        # The step above is the one that training runs, with its loss in chunks. Logits take another call.
        report("logits")
        step.outputs["logits"] = _logits(model, batch)
    report("comparing")
    errors = step_errors(step, Step(stock_outputs, stock_gradients))
    if check.new_tokens:
        tokens, logits = _generate(model, batch, check.new_tokens)
        stock_tokens, stock_logits = stock_generated
        errors["generated tokens"] = 0.0 if torch.equal(tokens.cpu(), stock_tokens) else 1.0
        errors["generated logits"] = relative_error(logits, stock_logits)
    return _RankResult(summary, errors, repr(plan), _towers_without_traffic(plan))


def _logits(model: PreTrainedModel, batch: dict[str, Any]) -> Tensor:
    if not model.config.is_encoder_decoder:  # such a model makes its decoder's input from the labels
        batch = {name: value for name, value in batch.items() if name != "labels"}
    with keep_logits(model):
        return run_step(model, batch, backward=False).outputs["logits"]


def _towers_without_traffic(plan: Explanation) -> list[str]:
    if plan.ranks == 1:
        return []
    names = []
    for tower in plan.towers:
        if tower.layers and not any(layer.sent_bytes for layer in tower.layers.values()):
            names.append(tower.name)
    return names


def _generate(model: PreTrainedModel, batch: dict[str, Any], new_tokens: int) -> tuple[Tensor, Tensor]:
    report(f"generating {new_tokens} tokens")
    return generate_step(model, batch, new_tokens)


def _measured_step(model: PreTrainedModel, batch: dict[str, Any], device: str) -> tuple[Step, dict[str, Any]]:
    """One training step's results, and its summary for the report."""
    for parameter in model.parameters():
        parameter.detach().sum()  # mapped weights become resident when first read, which is not the step's doing
    report("forward and backward")
    steps: list[Step] = []
    cost = measure(lambda: steps.append(run_step(model, batch)), torch.device(device))
    (step,) = steps
    summary = {
        "loss": _for_json(float(step.outputs["loss"])) if "loss" in step.outputs else None,
        "tokens": step.tokens,
        "seconds": cost.seconds[0],
        "memory_bytes": cost.memory,
    }
    return step, summary
