"""Checks a model of any kind but a causal LM, on a batch with every modality that it takes."""

import copy
from dataclasses import dataclass, replace

import torch

import spcore
from spcore.testing import Step, assert_same_step
from sweep.batches import inputs_for, is_word
from sweep.dropout import train_with_dropout
from sweep.kinds import MULTIMODAL
from sweep.result import Result, describe, exact_or_refused, plugins_of, result_of_ranks
from sweep.steps import generation, outputs_of, training_step
from sweep.tiny import tiny_model, weightless_model, with_default_dropout
from sweep.towers import BY_TOKEN, Work, how_towers_ran, measuring

_LEAST_CHANGE = 1e-3  # ten times the tolerance, so that a lost modality could not pass for rounding


@dataclass
class Reference:
    """The stock model's results: a step for each batch, its towers' work in those, and its generation if it has one."""

    steps: list[Step]
    work: Work
    generated: Step | None


def check(kind, model_type, stock_only=False):
    try:
        stock = tiny_model(model_type, kind)
        # Some models keep state from a call, so the one that the ranks get is never called.
        scratch = copy.deepcopy(stock)
        inputs = inputs_for(scratch)
        _require_every_modality(scratch, inputs)
        reference = _reference(copy.deepcopy(stock), inputs)
        dropping = with_default_dropout(stock)
    except Exception as error:
        unchecked = Result("not checked", describe(error, where=stock_only))
        return unchecked if stock_only else _refusal_without_a_batch(kind, model_type) or unchecked
    if stock_only:
        result = Result("runs", generation="exact" if reference.generated else "")
    else:
        result = result_of_ranks(_check_on_rank, kind, stock, inputs, reference, dropping)
    if result.outcome == "wrong":
        result.reason += _conditioning(stock, inputs, reference)
    return replace(result, inputs=list(inputs.signals))


def _refusal_without_a_batch(kind, model_type):
    """A model that `parallelize` refuses needs neither weights nor inputs."""
    try:
        spcore.parallelize(weightless_model(model_type, kind))
    except spcore.UnsupportedModelError as error:
        return Result("refused", str(error))
    except Exception:
        return None
    return None


def _reference(model, inputs):
    # Generation comes first, since every training step moves the statistics of batch norms.
    try:
        generated = generation(model, inputs.prompt)
    except Exception:
        generated = None
    with measuring(model) as work:
        steps = [training_step(model, batch) for batch in inputs.batches]
    for step in steps:
        gradients = [gradient for gradient in step.gradients.values() if gradient is not None]
        if not all(gradient.isfinite().all() for gradient in gradients):
            raise ValueError("the stock model's gradients are not finite")
    return Reference(steps, work, generated)


@torch.no_grad()
def _require_every_modality(model, inputs):
    unchanged = [outputs_of(model, batch) for batch in inputs.batches]
    for modality, name in inputs.signals.items():
        index = next(index for index, batch in enumerate(inputs.batches) if name in batch)
        before, after = unchanged[index], outputs_of(model, _perturbed(inputs.batches[index], name))
        # A model may hand a tower's features back without having used them.
        names = [name for name in ("output.logits",) if name in before] or list(before)
        if not any(_differ(before[name], after[name]) for name in names):
            raise ValueError(f"the {modality} does not change the stock model's output")


def _perturbed(batch, name):
    signal = batch[name]
    if signal.is_floating_point():
        # Whole numbers are padding or coordinates.
        return {**batch, name: torch.where(signal == signal.round(), signal, -signal)}
    return {**batch, name: torch.where(is_word(signal), signal + 1, signal)}


def _differ(before, after):
    if before.shape != after.shape:
        return True
    before, after = before.nan_to_num(0, 0, 0), after.nan_to_num(0, 0, 0)
    return (before - after).norm() > _LEAST_CHANGE * before.norm()


def _check_on_rank(kind, stock, inputs, reference, dropping):
    model = spcore.parallelize(stock, keep_logits=True)
    generated = ""
    if reference.generated is not None:
        generated = exact_or_refused("generate", lambda: generation(model, inputs.prompt), reference.generated)
        if generated == "exact" and any("Cache" in part.what for part in spcore.explain(model).whole):
            generated = "whole"
    for batch, expected in zip(inputs.batches, reference.steps, strict=True):
        assert_same_step(training_step(model, batch), expected)

    # The first call may also have tried the towers out.
    with measuring(model) as work:
        for batch in inputs.batches:
            outputs_of(model, batch)
    towers = how_towers_ran(work, reference.work)
    must_split = list(towers.values())[-1:] if kind == MULTIMODAL else towers.values()
    is_split = BY_TOKEN in must_split
    result = Result("exact" if is_split else "whole", plugin=plugins_of(model), towers=towers, generation=generated)

    if dropping is not None:
        result.dropout = train_with_dropout(dropping, inputs.batches[0])
    return result


def _conditioning(stock, inputs, reference):
    """Whether the tiny model is to blame for a mismatch: then the stock model differs from itself in float64."""
    model = copy.deepcopy(stock).double()
    batch = {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in inputs.batches[0].items()
    }
    try:
        assert_same_step(reference.steps[0], training_step(model, batch, seed=1), tolerance=3e-5)
    except AssertionError as error:
        return f". The tiny model is ill-conditioned or random. Against float64 and another seed, {error}"
    except Exception:
        return ""
    return ". The tiny model is well-conditioned"
