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
# For each tensor that a run has seen, its dimension that counts the tokens.
TokenDims = dict[Place, int]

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
    root = whole.stack[0]
    if not all(whole.seen[place].isfinite().all() for place in _decisive(dims)):
        raise ArithmeticError("its results are not finite")

    # 1. Its result must have an entry for each token.
    if not any(place.module is root for place in _decisive(dims)):
        return Finding(root, "mixes")
    # 2. A random draw whose shape is the same for any number of tokens is one for a whole sample.
    for module, shape in whole.draws:
        if all((module, shape) in shard.draws for shard in shards):
            return Finding(module, "draws")
    # 3. A NaN in one token must stay there.
    mixer = _spreads_poison(run, dims)
    if mixer is not None:
        return Finding(mixer, "mixes")
    # 4. It must not compute with the numbers 0 .. n of its tokens.
    for module in whole.counters:
        if all(module in shard.counters for shard in shards):
            return Finding(module, "counts")
    # 5. A token must get the same result in each shard, and in a crowd of its copies, as in the whole sequence.
    tolerance = _tolerance(whole, quantised)
    for tokens, shard in zip(SHARDS, shards, strict=True):
        differing = _module_that_differs(run, whole, shard, tokens, dims, tolerance)
        if differing is not None:
            return Finding(differing, "mixes")
    crowd = [0] * (_CROWD if whole.router is None else _ROUTED_CROWD)
    differing = _module_that_differs(run, whole, run(0, crowd, None), crowd, dims, tolerance)
    if differing is None:
        return None
    return Finding(differing, "mixes") if whole.router is None else Finding(whole.router, "capacity")


def find_fault_in_settings(module: nn.Module) -> Finding | None:
    """What shows only in sequences far longer than a probe's."""
    settings = vars(module)
    limits = (value for name, value in settings.items() if "capacity" in name and type(value) in (int, float))
    if any(0 < limit < float("inf") for limit in limits) and settings.get("drop_tokens", True):
        return Finding(module, "capacity")
    if any(name in str(settings.get("rope_type")) for name in ("dynamic", "longrope")):
        return Finding(module, "longest")
    return None


def _token_dims(whole: Trace, shard: Trace) -> TokenDims:
    """The tensors in which one dimension is in proportion to the tokens, in the order in which they were seen."""
    dims = {}
    for place, tensor in whole.seen.items():
        other = shard.seen.get(place)
        if other is None or other.ndim != tensor.ndim:
            continue
        grown = [dim for dim in range(tensor.ndim) if tensor.shape[dim] != other.shape[dim]]
        if len(grown) == 1:
            (dim,) = grown
            if tensor.shape[dim] * len(SHARDS[0]) == other.shape[dim] * len(WHOLE):
                dims[place] = dim
    return dims


def _decisive(dims: TokenDims) -> TokenDims:
    return {place: dim for place, dim in dims.items() if place.decisive}


def _by_token(trace: Trace, dims: TokenDims, tokens: int) -> Iterator[tuple[Place, Tensor]]:
    """The trace's tensors, each as `[tokens, everything else]`."""
    for place, dim in dims.items():
        tensor = trace.seen.get(place)
        if tensor is not None and tensor.numel() and tensor.shape[dim] % tokens == 0 and not tensor.is_complex():
            yield place, tensor.movedim(dim, 0).reshape(tokens, -1).float()


def _spreads_poison(run: Run, dims: TokenDims) -> nn.Module | None:
    """NaN passes through a weight of zero and through any rounding, so this sees a mixer however weak it is."""
    try:
        trace = run(0, WHOLE, _POISONED)
    except Exception:  # the module checks for NaN itself; the comparisons still judge it
        return None

    def reached(chosen: TokenDims) -> Iterator[Place]:
        for place, rows in _by_token(trace, chosen, len(WHOLE)):
            if rows[:_POISONED].isnan().any() or rows[_POISONED + 1 :].isnan().any():
                yield place

    if not any(reached(_decisive(dims))):
        return None
    return next(reached(dims)).module


def _module_that_differs(
    run: Run, whole: Trace, part: Trace, tokens: Sequence[int], dims: TokenDims, tolerance: float
) -> nn.Module | None:
    """The first module in which the same token differs from the whole sequence's under every seed.

    `whole` and `part` are the runs of the first seed. The others are run only as long as some token differs.
    """
    wrong = _differences(whole, part, tokens, dims, tolerance)
    for seed in range(1, _SEEDS):
        if not wrong:
            break
        again = _differences(run(seed, WHOLE, None), run(seed, tokens, None), tokens, dims, tolerance)
        in_both = {place: again[place] & wrong[place] for place in again if place in wrong}
        wrong = {place: differs for place, differs in in_both.items() if differs.any()}
        if not any(place.decisive for place in wrong):
            return None
    return next(iter(wrong)).module if wrong else None


def _differences(
    whole: Trace, part: Trace, tokens: Sequence[int], dims: TokenDims, tolerance: float
) -> dict[Place, Tensor]:
    """For each tensor that differs, which of the part's tokens do. Empty unless a decisive one is among them."""

    def compare(chosen: TokenDims) -> dict[Place, Tensor]:
        expected = dict(_by_token(whole, chosen, len(WHOLE)))
        wrong = {}
        for place, actual in _by_token(part, chosen, len(tokens)):
            if place in expected and expected[place].shape[1] == actual.shape[1]:
                reference = expected[place][list(tokens)]
                is_close = (actual - reference).norm(dim=1) <= tolerance * reference.norm(dim=1)  # false for NaN
                if not is_close.all():
                    wrong[place] = ~is_close
        return wrong

    if not compare(_decisive(dims)):
        return {}
    return compare(dims)


def _tolerance(trace: Trace, quantised: bool) -> float:
    """A few roundings of the coarsest type in use. An accelerator may multiply float32 with ten bits of it."""
    on_cpu = all(tensor.device.type == "cpu" for tensor in trace.seen.values())
    tolerances = [5e-5 if on_cpu and torch.get_float32_matmul_precision() == "highest" else 4e-3]
    for dtype in (torch.float16, torch.bfloat16):
        if dtype in trace.dtypes:
            tolerances.append(4 * torch.finfo(dtype).eps)
    if quantised:
        tolerances.append(0.05)
    return max(tolerances)
