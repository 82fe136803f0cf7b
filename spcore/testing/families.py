"""Checks a family on real ranks: exact, really split, with checkpointing, padding and packing, and restored."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from spcore.api.parallelize import keep_logits, parallelize, restore
from spcore.errors import SpcoreError
from spcore.model.loss.head import head_name
from spcore.testing.comparison import Step, assert_same_step, batch_on, run_step
from spcore.testing.examples import example_batch, example_model
from spcore.testing.launch import run_ranks

CASES = ("plain", "padded", "packed", "checkpointed", "reentrant")
_NEEDS = {
    "padded": "a causal LM",
    "packed": "a causal LM without a balancing loss",
    "checkpointed": "a model that supports checkpointing",
    "reentrant": "a model that supports checkpointing",
}
_SHARE_MARGIN = 1.35  # tiny batches divide unevenly, and whole images are kept together


def check_family(
    model: str | nn.Module,
    batch: Mapping[str, Any] | None = None,
    *,
    ranks: int | Iterable[int] = (2, 3),
    strategies: Iterable[str] = ("ulysses", "ring"),
    cases: Iterable[str] = CASES,
    device: str = "cpu",
    **options: Any,
) -> None:
    """Raise `AssertionError` unless the parallel model gives the stock outputs and gradients from a share of the work.

    model: a model type with an example, or a model. It is not changed.
    batch: its keyword arguments; by default the example's.
    cases: "padded" and "packed" apply to causal LMs, on text of their own; packed input must equal separate runs of
        its documents. "checkpointed" and "reentrant" apply where the model supports checkpointing.
    device: the type of device that the ranks compute on. The model and the batch come on the host, where the stock
        results are computed, so the device's float32 must not be a reduced one, such as TF32.
    options: for `parallelize`.

    A call that would check nothing, as when none of `cases` applies, raises `SpcoreError`.
    """
    sizes, strategies, cases = group_sizes(ranks), tuple(strategies), tuple(cases)
    for name, given in (("strategies", strategies), ("cases", cases)):
        if not given:
            raise SpcoreError(f"`{name}` is empty, so nothing would be checked. Pass some, or leave `{name}` out.")
    stock: Any = example_model(model) if isinstance(model, str) else copy.deepcopy(model)
    if batch is None:
        batch = example_batch(stock)
        if set(batch) == {"input_ids", "labels"}:  # with a row for each rank, a ring would have nothing to send
            batch = {name: tensor[:1] for name, tensor in batch.items()}
    if unknown := set(cases) - set(CASES):
        raise ValueError(f"Unknown cases {sorted(unknown)}. Choose from {CASES}.")
    plain = (batch, run_step(stock, batch))
    expected = {case: made for case in cases if (made := _expectation(stock, case, plain)) is not None}
    if not expected:
        reasons = "; ".join(f"{case!r} needs {_NEEDS[case]}" for case in dict.fromkeys(cases))
        raise SpcoreError(
            f"No case applies to {type(stock).__name__}, so nothing would be checked: {reasons}. "
            "Add 'plain' to `cases`, or leave `cases` out."
        )
    for size in sizes:
        run_ranks(_check_on_rank, size, stock, plain, expected, strategies, options, device, device=device)


def group_sizes(ranks: int | Iterable[int]) -> tuple[int, ...]:
    sizes = (ranks,) if isinstance(ranks, int) else tuple(ranks)
    if not sizes:
        raise SpcoreError("`ranks` is empty, so nothing would be checked. Pass a group size, or leave `ranks` out.")
    return sizes


Case = tuple[Mapping[str, Any], Step]


def _expectation(stock: Any, case: str, plain: Case) -> Case | None:
    if case in ("checkpointed", "reentrant"):
        return plain if getattr(stock, "supports_gradient_checkpointing", False) else None
    if case == "plain":
        return plain
    if not head_name(stock):
        return None
    # Low ids, since a composite model's placeholders are usually at the end of the vocabulary.
    high = max(stock.config.get_text_config().vocab_size // 2, 4)
    tokens = torch.randint(3, high, (3, 21), generator=torch.Generator().manual_seed(1))
    return _padded(stock, tokens) if case == "padded" else _packed(stock, tokens[:1])


def _padded(stock: nn.Module, tokens: torch.Tensor) -> Case:
    mask = torch.ones_like(tokens)
    mask[0, :12] = mask[2, 15:] = 0
    scored = mask.bool() & mask.roll(1, 1).bool()  # no target is predicted from padding
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(~scored, -100)}
    return batch, run_step(stock, batch)


def _packed(stock: nn.Module, tokens: torch.Tensor) -> Case | None:
    lengths = (5, 7, 2, 7)
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    batch = {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}
    steps = [run_step(stock, {"input_ids": part, "labels": part}) for part in tokens.split(lengths, dim=1)]
    weights = [(length - 1) / (sum(lengths) - len(lengths)) for length in lengths]

    def mean(values: list[Any]) -> Any:
        present = [weight * value for weight, value in zip(weights, values, strict=True) if value is not None]
        return sum(present) if present else None

    if "aux_loss" in steps[0].outputs:
        return None  # a balancing loss over the batch is not a mean over documents
    outputs = {"logits": torch.cat([step.outputs["logits"] for step in steps], dim=1)}
    outputs["loss"] = mean([step.outputs["loss"] for step in steps])
    gradients = {name: mean([step.gradients[name] for step in steps]) for name in steps[0].gradients}
    return batch, Step(outputs, gradients, {name: sum(step.tokens[name] for step in steps) for name in steps[0].tokens})


def _check_on_rank(
    stock: nn.Module,
    plain: Case,
    expected: Mapping[str, Case],
    strategies: tuple[str, ...],
    options: dict[str, Any],
    device: str,
) -> None:
    for strategy in strategies:
        model = parallelize(copy.deepcopy(stock).to(device), strategy=strategy, **options)
        for case in sorted(expected, key=CASES.index):  # checkpointing comes last, and stays on
            batch, reference = expected[case]
            if case in ("checkpointed", "reentrant"):
                enable_checkpointing(model, reentrant=case == "reentrant")
            with keep_logits(model) if case in ("plain", "packed") else contextlib.nullcontext():
                step = run_step(model, batch_on(device, batch))
            try:
                assert_same_step(step, reference)
                _assert_split(step, reference)
            except AssertionError as error:
                raise AssertionError(f"{case}, {strategy}, {dist.get_world_size()} ranks: {error}") from error
        assert _outline(restore(model)) == _outline(stock), "restore left the model changed"
        assert_same_step(run_step(model, batch_on(device, plain[0])), plain[1])


def enable_checkpointing(model: Any, *, reentrant: bool = False) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    with contextlib.suppress(NotImplementedError):  # raised for input embeddings that a vision model lacks
        enable({"use_reentrant": reentrant})


def _assert_split(step: Step, reference: Step) -> None:
    for tower, whole in reference.tokens.items():
        mine, ranks = step.tokens[tower], dist.get_world_size()
        assert mine <= whole / ranks * _SHARE_MARGIN, f"{tower} ran {mine} of {whole} tokens on one of {ranks} ranks"


def _outline(model: nn.Module) -> Any:
    ours = [
        (name, key)
        for name, module in model.named_modules()
        for key in vars(module)
        if "spcore" in key or key == "forward"
    ]
    return [(name, type(module)) for name, module in model.named_modules()], list(model.state_dict()), ours
