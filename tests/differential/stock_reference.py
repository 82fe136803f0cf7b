"""The stock model's results, and whether they are accurate enough to judge by."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from drawn_batches import Batch, unpacked
from drawn_cases import Case
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from ways_of_use import Setup

from spcore.testing import Step

TOLERANCE = 1e-4
_NOISE_FLOOR = 1e-3  # as in `assert_same_step`: a share of the largest gradient's norm
_TIE = 1e-6  # a relative gap of a few float32 roundings


def stock_step(
    case: Case, model: nn.Module, batch: Batch, dtype: torch.dtype = torch.float32, unfrozen: bool = False
) -> Step:
    setup = Setup(case, copy.deepcopy(model), batch)
    setup.adapt()
    if unfrozen:
        setup.model.requires_grad_()
    if dtype != torch.float32:  # after `adapt`, so that its random values are the same
        setup.model.to(dtype)
        setup.base.set_experts_implementation("eager")  # the grouped product has no float64
        for tensor in setup.outside.values():
            tensor.data = tensor.data.to(dtype)
        batch = {name: value.to(dtype) if name.startswith("pixel_values") else value for name, value in batch.items()}
    if case.shape.packed:
        batch = unpacked(batch)
        setup.perturbed_tokens = batch["attention_mask"].bool()
    with _without_casts_to_float32() if dtype == torch.float64 else nullcontext():
        return setup.step(batch)


@contextmanager
def _without_casts_to_float32() -> Iterator[None]:
    """transformers computes norms and the delta rule in float32 even in a float64 model, which spoils a reference.

    A `TorchFunctionMode` would not reach a checkpoint's second run.
    """
    to = Tensor.to

    def widened(value: Any) -> Any:
        return torch.float64 if value is torch.float32 else value

    def wide_to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return to(tensor, *map(widened, args), **{name: widened(value) for name, value in kwargs.items()})

    with patch.object(Tensor, "float", Tensor.double), patch.object(Tensor, "to", wide_to):
        yield


def why_ill_conditioned(case: Case, model: nn.Module, batch: Batch, steps: list[Step]) -> str | None:
    """For steps that differ from stock's: why float32 stock cannot judge them, or None if they are wrong.

    Each result that differs must be within the tolerance of float64 stock. Only where float32 stock itself misses that
    may it be further, and then by no more than a few times as much. A gradient that is zero in theory, as the keys' is
    if only the first token is scored, may be a few roundings of the largest one.
    """
    with _TopKGaps() as gaps:
        single = stock_step(case, model, batch)
    if gaps.smallest < _TIE:
        return f"stock chooses a top k between scores that are {gaps.smallest:.1g} apart"
    double = stock_step(case, model, batch, torch.float64)
    stock_errors, reason = _errors(single, double), None
    # If only such weights train, the largest gradient is among those that are frozen.
    unfrozen = stock_step(case, model, batch, torch.float64, unfrozen=True)
    scale = max(_size(gradient, 1.0) for gradient in unfrozen.gradients.values() if gradient is not None)
    zero = {f"grad {name}" for name, gradient in double.gradients.items() if _size(gradient, scale) < 1e-12}
    for step in steps:
        errors = _errors(step, double)
        for name in (name for name, error in _errors(step, single).items() if not error < TOLERANCE):
            limit = 4 * stock_errors[name] if TOLERANCE < stock_errors[name] < math.inf else TOLERANCE
            if errors[name] < limit:
                reason = f"float32 stock is itself {stock_errors[name]:.1g} from float64 stock"
            elif name in zero and (size := _size(step.gradients[name.removeprefix("grad ")], scale)) < _TIE:
                reason = f"{name} is zero in theory, and {size:.1g} of the largest gradient"
            else:
                return None
    return reason


def _size(gradient: Tensor | None, scale: float) -> float:
    return math.inf if gradient is None else float(gradient.norm()) / scale


def _errors(actual: Step, expected: Step) -> dict[str, float]:
    norms = [float(gradient.norm()) for gradient in expected.gradients.values() if gradient is not None]
    floor = _NOISE_FLOOR * max(norms, default=0.0)
    errors = {name: _error(actual.outputs.get(name), tensor, 0.0) for name, tensor in expected.outputs.items()}
    for name, gradient in expected.gradients.items():
        errors[f"grad {name}"] = _error(actual.gradients.get(name), gradient, floor)
    return errors


def _error(actual: Tensor | None, expected: Tensor | None, floor: float) -> float:
    if actual is None or expected is None or actual.shape != expected.shape:
        return 0.0 if actual is expected else math.inf
    return float((actual.double() - expected).norm()) / max(float(expected.norm()), floor, 1e-300)


class _TopKGaps(TorchFunctionMode):
    """Finds the smallest relative gap between the last score that a top k takes and the first that it leaves."""

    smallest = math.inf

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, Tensor.topk) and (k := result[0].shape[-1]) < args[0].shape[-1]:
            scores = args[0].detach().sort(descending=True).values
            gaps = (scores[..., k - 1] - scores[..., k]) / scores[..., [0, k]].abs().amax(-1)
            # Equal scores, and those of hidden keys, are masks' doing: which of them is taken changes nothing.
            gaps = gaps[(gaps > 0) & (scores[..., k] > -1e30)]
            self.smallest = min([self.smallest, *gaps.tolist()])
        return result
