"""One training step's results, and how far two such steps are apart."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spcore.errors import SpcoreError
from spcore.model.discovery.detect import detect
from spcore.model.patching.arguments import hidden_states_name, parameter_names

TOLERANCE = 1e-4
# A gradient that is zero in theory (a key's bias) is rounding noise in both models. Errors are therefore relative to
# the gradient's own norm, or to this fraction of the largest gradient's, whichever is more.
_NOISE_FLOOR = 1e-3
_MISMATCHES_SHOWN = 6
_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass
class Step:
    """The results of one forward and backward pass, as `run_step` returns them.

    Attributes:
        outputs: The model's floating-point outputs by name, such as `"loss"`, `"logits"` and `"hidden_states.0"`.
        gradients: Each parameter's gradient by the parameter's name, or None where it got none.
        tokens: For each tower, how many tokens its layers were given on this rank, summed over the layers.
            For one that is only ever split by sample, the rows that its linear layers and convolutions were given.
    """

    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor | None]
    tokens: dict[str, int] = field(default_factory=dict)


def run_step(model: nn.Module, batch: Mapping[str, Any], *, backward: bool = True) -> Step:
    """Run one training step of a stock or parallel model, with no cache, and collect its results.

    A model without a loss gets one that weighs all its outputs. Outputs at padding are zeroed: they are unspecified.
    The model's gradients are cleared before and after.

    Args:
        model: A model that an installed plugin covers.
        batch: The model's keyword arguments.
        backward: Whether to run the backward pass. Without it, the step has no gradients.

    Returns:
        The outputs, the gradients and each tower's count of tokens.
    """
    with _counting_tokens(model) as tokens, torch.set_grad_enabled(backward):
        model.zero_grad(set_to_none=True)
        output = call_without_cache(model, batch)
    mask = batch.get("attention_mask")
    outputs = {name: _zero_padding(tensor, mask) for name, tensor in _named_tensors("", output)}
    gradients = {}
    if backward:
        _loss_of(outputs).backward()
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad(set_to_none=True)
    return Step({name: tensor.detach() for name, tensor in outputs.items()}, gradients, tokens)


def call_without_cache(model: nn.Module, batch: Mapping[str, Any]) -> Any:
    """Call the model as training does: with `use_cache=False`, if it takes that and the batch does not say."""
    arguments = dict(batch)
    if "use_cache" in parameter_names(model.__class__):
        arguments.setdefault("use_cache", False)
    return model(**arguments)


def batch_on(device: str | torch.device, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch with its tensors moved to `device`."""
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()}


def step_errors(actual: Step, expected: Step) -> dict[str, float]:
    """The relative error of each output of `expected`, and of each gradient (as "grad NAME"). Missing is infinite."""
    errors = {name: relative_error(actual.outputs.get(name), tensor) for name, tensor in expected.outputs.items()}
    norms = [float(grad.float().norm()) for grad in expected.gradients.values() if grad is not None]
    floor = _NOISE_FLOOR * max(norms, default=0.0)
    for name, grad in expected.gradients.items():
        errors[f"grad {name}"] = relative_error(actual.gradients.get(name), grad, floor)
    return errors


def assert_same_step(actual: Step, expected: Step, *, tolerance: float = TOLERANCE) -> None:
    """Assert that every output and gradient of two steps agrees.

    An error is the norm of the difference over the norm of the expected tensor. For a gradient, that norm counts as
    at least a thousandth of the largest gradient's, since one that is zero in theory is only rounding noise.

    Args:
        actual: The step under test. If it has a loss it may lack the logits, as a parallel model's step does outside
            `spcore.keep_logits`.
        expected: The stock model's step on the same batch.
        tolerance: Every relative error must be below this.

    Raises:
        AssertionError: Some results differ. The message names the worst.
        SpcoreError: `expected` holds nothing to compare.
    """
    errors = step_errors(actual, expected)
    if "loss" in actual.outputs and "logits" not in actual.outputs:
        errors.pop("logits", None)
    if not errors:
        raise SpcoreError(
            "The expected step has no output or gradient to compare, so nothing would be checked. "
            "Make both steps with `run_step`, from the same batch."
        )
    wrong = [(error, name) for name, error in errors.items() if not error < tolerance]
    if wrong:
        wrong.sort(reverse=True)
        worst = ", ".join(f"{name} ({error:.2g})" for error, name in wrong[:_MISMATCHES_SHOWN])
        raise AssertionError(f"{len(wrong)} of {len(errors)} results differ from the stock model's: {worst}")


def relative_error(actual: Tensor | None, expected: Tensor | None, floor: float = 0.0) -> float:
    """`|actual - expected| / max(|expected|, floor)`. A NaN, another shape or a missing tensor gives infinity."""
    if actual is None and expected is None:
        return 0.0
    if actual is None or expected is None or actual.shape != expected.shape:
        return math.inf
    actual = actual.to(expected.device)

    # The usual case needs no float64 copies.
    if actual.dtype == expected.dtype == torch.float32:
        difference = float(torch.linalg.vector_norm(actual - expected, dtype=torch.float64))
        norm = float(torch.linalg.vector_norm(expected, dtype=torch.float64))
        scale = max(norm, floor)
        if math.isfinite(difference) and math.isfinite(norm) and scale > 0:
            return difference / scale

    # Infinities, such as masked logits, must match exactly. Those that do are left out of both norms.
    actual, expected = actual.double(), expected.double()
    same = actual == expected
    difference = float(torch.where(same, 0.0, actual - expected).norm())
    norm = float(torch.where(same & expected.isinf(), 0.0, expected).norm())
    scale = max(norm, floor)
    if scale == 0:
        return 0.0 if difference == 0 else math.inf
    error = difference / scale
    return math.inf if math.isnan(error) else error


@contextmanager
def _counting_tokens(model: nn.Module) -> Iterator[dict[str, int]]:
    """Yields the number of tokens that each split tower's layers have been given inside."""
    found = detect(model)
    tokens: dict[str, int] = {}

    def count(tower_name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hidden_states = args[0] if args else kwargs[hidden_states_name(kwargs)]
        tokens[tower_name] += math.prod(hidden_states.shape[:-1])

    with ExitStack() as hooks:
        for tower in found.towers:
            if tower.split == "whole":
                continue
            name = tower.name or type(tower.module).__name__
            tokens[name] = 0
            layers = [layer for _, layer in found.layers(tower)]
            if tower.split == "sample":  # its layers may never be called, or it has none
                layers = [module for module in tower.module.modules() if isinstance(module, _WEIGHTED)]
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(partial(count, name), with_kwargs=True))
        yield tokens


def _named_tensors(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    """The floating-point tensors in a nested output, each with its dotted path."""
    if isinstance(value, Tensor):
        if value.is_floating_point():
            yield name or "output", value
    elif isinstance(value, Mapping | list | tuple):
        children = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, child in children:
            path = f"{name}.{key}" if name else str(key)
            yield from _named_tensors(path, child)


def _zero_padding(tensor: Tensor, mask: object) -> Tensor:
    """Zero the rows of a `[B, T, C]` or `[B * T, C]` output at which the `[B, T]` mask has padding."""
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return tensor
    if tensor.ndim == 3 and tensor.shape[:2] == mask.shape:
        return tensor * mask.bool()[..., None]
    if tensor.ndim == 2 and len(tensor) == mask.numel():
        return tensor * mask.bool().view(-1, 1)
    return tensor


def _loss_of(outputs: dict[str, Tensor]) -> Tensor:
    if "loss" in outputs:
        return outputs["loss"]
    return sum(_weighted_sum(tensor) for tensor in outputs.values())  # type: ignore[return-value]


def _weighted_sum(tensor: Tensor) -> Tensor:
    """Each element gets another weight, so that a token in the wrong place changes the gradients."""
    weights = torch.arange(tensor.numel(), device=tensor.device).mul(0.7).sin()
    return (tensor.flatten() * weights).sum()
