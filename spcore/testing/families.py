"""Checks a family on real ranks: exact, really split, with checkpointing, padding and packing, and restored."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from spcore.api.explain import explain
from spcore.api.parallelize import keep_logits, parallelize, restore
from spcore.errors import SpcoreError
from spcore.model.loss.head import head_name
from spcore.model.report.splits import TowerSplit
from spcore.testing.comparison import Step, assert_same_step, batch_on, run_step
from spcore.testing.examples import IGNORED_LABEL, example_batch, example_model, random_text
from spcore.testing.launch import run_ranks

CASES = ("plain", "padded", "packed", "checkpointed", "reentrant")
_CHECKPOINTED_CASES = ("checkpointed", "reentrant")
_CASES_WITH_LOGITS = ("plain", "packed")  # the others take the loss in chunks, as training does
_NEEDS = {
    "padded": "a causal LM, or an encoder-decoder of text",
    "packed": "a causal LM without a balancing loss",
    "checkpointed": "a model that supports checkpointing",
    "reentrant": "a model that supports checkpointing",
}
_SHARE_MARGIN = 1.35  # tiny batches divide unevenly, and whole images are kept together
_TEXT_PAIR = {"input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask", "labels"}
_DOCUMENT_LENGTHS = (5, 7, 2, 7)
_TEXT_LENGTH = sum(_DOCUMENT_LENGTHS)


class _Case(NamedTuple):
    """A batch, and the stock model's results for it."""

    batch: Mapping[str, Any]
    expected: Step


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
    """Assert that the parallel model gives the stock outputs and gradients, each rank from its share of the tokens.

    It starts local ranks, and tries every combination of group size, strategy and case. It also checks that
    `spcore.restore` gives the stock model back.

    Args:
        model: A model type that has an example, or a model on the CPU. The model is not changed.
        batch: The model's keyword arguments, on the CPU. By default, the example's.
        ranks: One group size, or several.
        strategies: The values of `strategy` to try.
        cases: `"plain"` runs the batch. `"padded"` and `"packed"` apply to causal LMs, and run text of their own;
            packed input must equal separate runs of its documents. `"checkpointed"` and `"reentrant"` run the batch
            under the two kinds of activation checkpointing, where the model supports it. If the stock model loses
            gradients under `"reentrant"`, the parallel one may lose the same. `"padded"` also applies to an
            encoder-decoder of text. A case that does not apply is skipped.
        device: The type of device that the ranks compute on. The stock results are computed on the CPU, so the
            device's float32 must not be a reduced one, such as TF32.
        **options: Passed to `spcore.parallelize`.

    Raises:
        AssertionError: A result differs, or a rank ran too many tokens. The message names the combination.
        SpcoreError: The call would check nothing, as when none of `cases` applies.
        ValueError: One of `cases` is unknown.

    Example:
        ```python
        def test_my_family():
            check_family("olmo2")
        ```
    """
    sizes = group_sizes(ranks)
    strategies = _not_empty("strategies", strategies)
    cases = _not_empty("cases", cases)
    unknown = set(cases) - set(CASES)
    if unknown:
        raise ValueError(f"Unknown cases {sorted(unknown)}. Choose from {CASES}.")

    stock = stock_model(model)
    if batch is None:
        batch = _default_batch(stock)
    reference = copy.deepcopy(stock)  # a model may keep tensors of a step's graph, and then cannot be copied
    plain = _Case(batch, run_step(reference, batch))
    applicable = {}
    for name in cases:
        case = _make_case(name, reference, plain)
        if case is not None:
            applicable[name] = case
    if not applicable:
        reasons = "; ".join(f"{name!r} needs {_NEEDS[name]}" for name in dict.fromkeys(cases))
        raise SpcoreError(
            f"No case applies to {type(stock).__name__}, so nothing would be checked: {reasons}. "
            "Add 'plain' to `cases`, or leave `cases` out."
        )
    for size in sizes:
        run_ranks(_check_on_rank, size, stock, plain, applicable, strategies, options, device, device=device)


def group_sizes(ranks: int | Iterable[int]) -> tuple[int, ...]:
    """The `ranks` argument of a check, as a tuple."""
    sizes = (ranks,) if isinstance(ranks, int) else tuple(ranks)
    if not sizes:
        raise SpcoreError("`ranks` is empty, so nothing would be checked. Pass a group size, or leave `ranks` out.")
    return sizes


def stock_model(model: str | nn.Module) -> PreTrainedModel:
    """The `model` argument of a check, as a model that the check may change."""
    return example_model(model) if isinstance(model, str) else copy.deepcopy(model)


def enable_checkpointing(model: PreTrainedModel, *, reentrant: bool = False) -> None:
    """Turn activation checkpointing on, by whichever name this version of transformers has for it."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    with contextlib.suppress(NotImplementedError):  # raised for input embeddings that a vision model lacks
        enable({"use_reentrant": reentrant})


def _not_empty(argument: str, values: Iterable[str]) -> tuple[str, ...]:
    values = tuple(values)
    if not values:
        raise SpcoreError(f"`{argument}` is empty, so nothing would be checked. Pass some, or leave `{argument}` out.")
    return values


def _default_batch(stock: PreTrainedModel) -> dict[str, Any]:
    batch = example_batch(stock)
    if set(batch) == {"input_ids", "labels"}:
        # Keep one sequence: with one for each rank, a ring would have nothing to send.
        return {name: tensor[:1] for name, tensor in batch.items()}
    return batch


def _make_case(name: str, stock: PreTrainedModel, plain: _Case) -> _Case | None:
    """None if the case does not apply to this model."""
    if name == "plain":
        return plain
    if name in _CHECKPOINTED_CASES:
        return plain if _supports_checkpointing(stock) else None
    is_encoder_decoder = bool(head_name(stock)) and stock.config.is_encoder_decoder
    if not head_name(stock) or (is_encoder_decoder and set(plain.batch) - _TEXT_PAIR):
        return None
    tokens = random_text(stock.config, 3, _TEXT_LENGTH)
    if is_encoder_decoder:
        return _padded_pair_case(stock, tokens) if name == "padded" else None
    if name == "padded":
        return _padded_case(stock, tokens)
    return _packed_case(stock, tokens[:1])


def _supports_checkpointing(model: nn.Module) -> bool:
    """A tower inherits the claim from its model, even if none of its own modules can."""
    has_switch = any(hasattr(module, "gradient_checkpointing") for module in model.modules())
    return has_switch and getattr(model, "supports_gradient_checkpointing", False)


def _padded_pair_case(stock: nn.Module, tokens: Tensor) -> _Case:
    """For an encoder-decoder: three inputs and three shorter targets, padded on the right to different lengths."""
    mask = torch.ones_like(tokens)
    mask[0, 9:] = 0
    mask[2, 15:] = 0
    labels = tokens[:, :10].flip(1)
    labels[1, 4:] = IGNORED_LABEL
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
    return _Case(batch, run_step(stock, batch))


def _padded_case(stock: nn.Module, tokens: Tensor) -> _Case:
    """Of the three sequences, one is padded on the left, one is full, and one is padded on the right."""
    mask = torch.ones_like(tokens)
    mask[0, :12] = 0
    mask[2, 15:] = 0
    scored = mask.bool() & mask.roll(1, dims=1).bool()  # no target is predicted from padding
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(~scored, IGNORED_LABEL)}
    return _Case(batch, run_step(stock, batch))


def _packed_case(stock: nn.Module, tokens: Tensor) -> _Case | None:
    """Several documents in one sequence `[1, T]`. The expected results come from a separate run of each."""
    documents = tokens.split(_DOCUMENT_LENGTHS, dim=1)
    steps = [run_step(stock, {"input_ids": document, "labels": document}) for document in documents]
    first = steps[0]
    if "aux_loss" in first.outputs:
        return None  # a balancing loss over the batch is not a mean over documents

    outputs = {
        "logits": torch.cat([step.outputs["logits"] for step in steps], dim=1),
        "loss": _mean_over_targets([step.outputs["loss"] for step in steps]),
    }
    gradients = {name: _mean_over_targets([step.gradients[name] for step in steps]) for name in first.gradients}
    token_counts = {tower: sum(step.tokens[tower] for step in steps) for tower in first.tokens}

    positions = torch.cat([torch.arange(length) for length in _DOCUMENT_LENGTHS])[None]
    labels = tokens.masked_fill(positions == 0, IGNORED_LABEL)
    batch = {"input_ids": tokens, "position_ids": positions, "labels": labels}
    return _Case(batch, Step(outputs, gradients, token_counts))


def _mean_over_targets(by_document: Sequence[Tensor | None]) -> Any:
    """Weigh each document's value by its targets: all its tokens but the first. None if no document has a value."""
    all_targets = _TEXT_LENGTH - len(_DOCUMENT_LENGTHS)
    terms = []
    for length, value in zip(_DOCUMENT_LENGTHS, by_document, strict=True):
        if value is not None:
            terms.append((length - 1) / all_targets * value)
    return sum(terms) if terms else None


def _check_on_rank(
    stock: nn.Module,
    plain: _Case,
    cases: Mapping[str, _Case],
    strategies: tuple[str, ...],
    options: dict[str, Any],
    device: str,
) -> None:
    for strategy in strategies:
        model = parallelize(copy.deepcopy(stock).to(device), strategy=strategy, **options)
        for name in sorted(cases, key=CASES.index):  # checkpointing comes last, and stays on
            batch, expected = cases[name]
            if name in _CHECKPOINTED_CASES:
                enable_checkpointing(model, reentrant=name == "reentrant")
            with keep_logits(model) if name in _CASES_WITH_LOGITS else contextlib.nullcontext():
                step = run_step(model, batch_on(device, batch))
            try:
                if name == "reentrant":
                    _assert_same_reentrant_step(step, stock, cases[name])
                else:
                    assert_same_step(step, expected)
                _assert_split(step, expected, explain(model).splits)
            except AssertionError as error:
                raise AssertionError(f"{name}, {strategy}, {dist.get_world_size()} ranks: {error}") from error
        if "reentrant" in cases:  # under that kind, stock loses the gradients of keys that several layers share
            enable_checkpointing(model)
        restore(model)
        assert _structure(model) == _structure(stock), "restore left the model changed"
        assert_same_step(run_step(model, batch_on(device, plain.batch)), plain.expected)


def _assert_same_reentrant_step(step: Step, stock: nn.Module, case: _Case) -> None:
    """Under that kind of checkpointing some stock models lose gradients. The split one may lose exactly those."""
    try:
        assert_same_step(step, case.expected)
    except AssertionError:
        checkpointed = copy.deepcopy(stock)
        enable_checkpointing(checkpointed, reentrant=True)
        assert_same_step(step, run_step(checkpointed, case.batch))


def _assert_split(step: Step, stock_step: Step, splits: Sequence[TowerSplit]) -> None:
    """A tower may run whole only if `explain` says so."""
    ranks = dist.get_world_size()
    ways = {split.name: split.by for split in splits}
    for tower, total in stock_step.tokens.items():
        local = step.tokens[tower]
        # Samples may be few, and of any sizes.
        limits = {"token": total / ranks * _SHARE_MARGIN, "sample": max(total - 1, 0), "whole": total}
        limit = limits[ways.get(tower, "token")]
        assert local <= limit, f"{tower} ran {local} of {total} tokens on one of {ranks} ranks"


def _structure(model: nn.Module) -> dict[str, list[Any]]:
    """What `restore` must give back: the module tree, the state dict's keys, and no attribute that spcore set."""
    modules = []
    leftovers = []
    for name, module in model.named_modules():
        modules.append((name, type(module)))
        for attribute in vars(module):
            if "spcore" in attribute or attribute == "forward":
                leftovers.append((name, attribute))
    return {"modules": modules, "state": list(model.state_dict()), "leftovers": leftovers}
