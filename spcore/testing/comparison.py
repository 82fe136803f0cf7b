"""One training step's results, and how far two such steps are apart."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from spcore.errors import SpcoreError
from spcore.model.discovery.detect import detect
from spcore.model.patching.overrides import parameter_names

TOLERANCE = 1e-4
# A gradient that is zero in theory (a key's bias) is rounding noise in both models. Errors are therefore relative to
# the gradient's own norm, or to this fraction of the largest gradient's, whichever is more.
_NOISE_FLOOR = 1e-3


@dataclass
class Step:
    """`tokens` counts, for each tower, the tokens that its layers were given on this rank."""

    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor | None]
    tokens: dict[str, int] = field(default_factory=dict)


def run_step(model: nn.Module, batch: Mapping[str, Any], *, backward: bool = True) -> Step:
    """Run `model`, stock or parallel, with no cache, and differentiate its loss.

    A model without a loss gets one that weighs all its outputs. Outputs at padding are zeroed: they are unspecified.
    """
    found, tokens, handles = detect(model), {}, []
    for tower in (tower for tower in found.towers if not tower.replicated):
        name = tower.name or type(tower.module).__name__
        tokens[name] = 0

        def count(layer: nn.Module, args: Any, kwargs: Any, name: str = name) -> None:
            tokens[name] += math.prod((args[0] if args else kwargs["hidden_states"]).shape[:-1])

        handles += [layer.register_forward_pre_hook(count, with_kwargs=True) for _, layer in found.layers(tower)]
    model.zero_grad(set_to_none=True)
    try:
        with torch.set_grad_enabled(backward):
            output = model(**{**({"use_cache": False} if "use_cache" in parameter_names(type(model)) else {}), **batch})
    finally:
        for handle in handles:
            handle.remove()
    outputs = {name: _without_padding(tensor, batch.get("attention_mask")) for name, tensor in _flatten("", output)}
    if backward:
        loss = outputs["loss"] if "loss" in outputs else sum(_weigh(tensor) for tensor in outputs.values())
        loss.backward()  # type: ignore[union-attr]
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()} if backward else {}
    model.zero_grad(set_to_none=True)
    return Step({name: tensor.detach() for name, tensor in outputs.items()}, gradients, tokens)


def batch_on(device: str | torch.device, batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()}


def step_errors(actual: Step, expected: Step) -> dict[str, float]:
    """The relative error of each output of `expected`, and of each gradient (as "grad NAME"). Missing is infinite."""
    norms = [float(grad.float().norm()) for grad in expected.gradients.values() if grad is not None]
    floor = _NOISE_FLOOR * max(norms, default=0.0)
    errors = {name: relative_error(actual.outputs.get(name), tensor) for name, tensor in expected.outputs.items()}
    for name, grad in expected.gradients.items():
        errors[f"grad {name}"] = relative_error(actual.gradients.get(name), grad, floor)
    return errors


def assert_same_step(actual: Step, expected: Step, *, tolerance: float = TOLERANCE) -> None:
    """Every output and gradient must agree. A parallel model without `keep_logits` may lack the logits."""
    errors = step_errors(actual, expected)
    if "loss" in actual.outputs and "logits" not in actual.outputs:
        errors.pop("logits", None)
    if not errors:
        raise SpcoreError(
            "The expected step has no output or gradient to compare, so nothing would be checked. "
            "Make both steps with `run_step`, from the same batch."
        )
    wrong = sorted(((error, name) for name, error in errors.items() if not error < tolerance), reverse=True)
    if wrong:
        worst = ", ".join(f"{name} ({error:.2g})" for error, name in wrong[:6])
        raise AssertionError(f"{len(wrong)} of {len(errors)} results differ from the stock model's: {worst}")


def relative_error(actual: Tensor | None, expected: Tensor | None, floor: float = 0.0) -> float:
    if actual is None or expected is None:
        return 0.0 if actual is expected else math.inf
    if actual.shape != expected.shape:
        return math.inf
    actual = actual.to(expected.device)
    if actual.dtype == expected.dtype == torch.float32:  # the usual case, without float64 copies
        difference, norm = (
            float(torch.linalg.vector_norm(t, dtype=torch.float64)) for t in (actual - expected, expected)
        )
        if math.isfinite(difference + norm) and max(norm, floor):
            return difference / max(norm, floor)
    actual, expected = actual.double(), expected.double()
    same = actual == expected  # infinities, such as masked logits, must match exactly
    difference = float(torch.where(same, 0.0, actual - expected).norm())
    scale = max(float(torch.where(same & expected.isinf(), 0.0, expected).norm()), floor)
    error = difference / scale if scale else difference and math.inf
    return math.inf if math.isnan(error) else error


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if value.is_floating_point():
            yield name or "output", value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(f"{name}.{key}" if name else str(key), item)


def _without_padding(tensor: Tensor, mask: Any) -> Tensor:
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return tensor
    if tensor.ndim == 3 and tensor.shape[:2] == mask.shape:
        return tensor * mask.bool()[..., None]
    return tensor * mask.bool().view(-1, 1) if tensor.ndim == 2 and len(tensor) == mask.numel() else tensor


def _weigh(tensor: Tensor) -> Tensor:
    return (tensor.flatten() * torch.arange(tensor.numel(), device=tensor.device).mul(0.7).sin()).sum()
