"""The experiments that show whether each token's result depends on that token alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from spcore.model.guard.inputs import SHARDS, WHOLE
from spcore.model.guard.trace import Place, Trace

Fault = Literal["mixes", "counts", "draws", "capacity", "longest"]
# run(seed, tokens, poisoned token)
Run = Callable[[int, Sequence[int], int | None], Trace]

_POISONED = 6
# Copies of one token. They all choose the same experts, so they overflow a router's capacity if anything does.
_CROWD, _ROUTED_CROWD = 67, 521
# Rounding depends on the number of tokens, and now and then tips a router's choice. It does not do so for the same
# token in each of several sequences.
_SEEDS = 5


@dataclass(frozen=True)
class Finding:
    module: nn.Module
    fault: Fault


def find_fault(run: Run, *, quantised: bool) -> Finding | None:
    """Raises whatever the module raises, or `ArithmeticError` if its results show nothing either way."""
    whole = run(0, WHOLE, None)
    shards = [run(0, tokens, None) for tokens in SHARDS]
    dims = _token_dims(whole, shards[0])
    if not all(whole.seen[place].isfinite().all() for place in dims if place.decisive):
        raise ArithmeticError("its results are not finite")
    if not any(place.decisive and place.module is whole.stack[0] for place in dims):
        return Finding(whole.stack[0], "mixes")
    for module, shape in whole.draws:
        if all((module, shape) in shard.draws for shard in shards):
            return Finding(module, "draws")
    if (mixer := _spreads_poison(run, dims)) is not None:
        return Finding(mixer, "mixes")
    for module in whole.counters:
        if all(module in shard.counters for shard in shards):
            return Finding(module, "counts")

    tolerance = _tolerance(whole, quantised)
    crowd = [0] * (_CROWD if whole.router is None else _ROUTED_CROWD)
    for tokens, part in (*zip(SHARDS, shards, strict=True), (crowd, run(0, crowd, None))):
        wrong = _lasting(_errors(whole, part, tokens, dims, tolerance), None)
        for seed in range(1, _SEEDS):
            if wrong:
                wrong = _lasting(
                    _errors(run(seed, WHOLE, None), run(seed, tokens, None), tokens, dims, tolerance), wrong
                )
        if wrong and tokens is crowd and whole.router is not None:
            return Finding(whole.router, "capacity")
        if wrong:
            return Finding(next(iter(wrong)).module, "mixes")
    return None


def find_fault_in_settings(module: nn.Module) -> Finding | None:
    """What shows only in sequences far longer than a probe's."""
    settings = vars(module)
    limits = (value for name, value in settings.items() if "capacity" in name and type(value) in (int, float))
    if any(0 < limit < float("inf") for limit in limits) and settings.get("drop_tokens", True):
        return Finding(module, "capacity")
    if any(name in str(settings.get("rope_type")) for name in ("dynamic", "longrope")):
        return Finding(module, "longest")
    return None


def _token_dims(whole: Trace, shard: Trace) -> dict[Place, int]:
    """The tensors in which one dimension is in proportion to the tokens, in the order in which they were seen."""
    dims = {}
    for place, tensor in whole.seen.items():
        other = shard.seen.get(place)
        if other is not None and other.ndim == tensor.ndim:
            grown = [dim for dim in range(tensor.ndim) if tensor.shape[dim] != other.shape[dim]]
            if len(grown) == 1 and tensor.shape[grown[0]] * len(SHARDS[0]) == other.shape[grown[0]] * len(WHOLE):
                dims[place] = grown[0]
    return dims


def _by_token(trace: Trace, dims: dict[Place, int], tokens: int) -> Iterator[tuple[Place, Tensor]]:
    for place, dim in dims.items():
        tensor = trace.seen.get(place)
        if tensor is not None and tensor.numel() and tensor.shape[dim] % tokens == 0 and not tensor.is_complex():
            yield place, tensor.movedim(dim, 0).reshape(tokens, -1).float()


def _spreads_poison(run: Run, dims: dict[Place, int]) -> nn.Module | None:
    """NaN passes through a weight of zero and through any rounding, so this sees a mixer however weak it is."""
    try:
        trace = run(0, WHOLE, _POISONED)
    except Exception:  # the module checks for NaN itself; the comparisons still judge it
        return None

    def reached(chosen: dict[Place, int]) -> Iterator[Place]:
        for place, rows in _by_token(trace, chosen, len(WHOLE)):
            if rows[:_POISONED].isnan().any() or rows[_POISONED + 1 :].isnan().any():
                yield place

    if not any(reached({place: dim for place, dim in dims.items() if place.decisive})):
        return None
    return next(reached(dims)).module


def _errors(
    whole: Trace, part: Trace, tokens: Sequence[int], dims: dict[Place, int], tolerance: float
) -> dict[Place, Tensor]:
    """For each tensor that differs, which of the part's tokens do. Empty unless a decisive one is among them."""

    def compare(chosen: dict[Place, int]) -> dict[Place, Tensor]:
        expected, wrong = dict(_by_token(whole, chosen, len(WHOLE))), {}
        for place, rows in _by_token(part, chosen, len(tokens)):
            if place in expected and expected[place].shape[1] == rows.shape[1]:
                reference = expected[place][list(tokens)]
                differs = ~((rows - reference).norm(dim=1) <= tolerance * reference.norm(dim=1))
                if differs.any():
                    wrong[place] = differs
        return wrong

    return compare({place: dim for place, dim in dims.items() if place.decisive}) and compare(dims)


def _lasting(wrong: dict[Place, Tensor], before: dict[Place, Tensor] | None) -> dict[Place, Tensor]:
    if before is not None:
        wrong = {place: both for place in wrong if place in before and (both := wrong[place] & before[place]).any()}
    return wrong if any(place.decisive for place in wrong) else {}


def _tolerance(trace: Trace, quantised: bool) -> float:
    """A few roundings of the coarsest type in use. An accelerator may multiply float32 with ten bits of it."""
    on_host = all(tensor.device.type == "cpu" for tensor in trace.seen.values())
    floor = 5e-5 if on_host and torch.get_float32_matmul_precision() == "highest" else 4e-3
    halves = [4 * torch.finfo(dtype).eps for dtype in (torch.float16, torch.bfloat16) if dtype in trace.dtypes]
    return max(floor, *halves, 0.05 * quantised)
