"""The patches for the shared functions that a tower's layers call."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn

from spcore import Patch, Tower
from spcore_recurrent import calls, convolution, delta_rule, mamba, mamba2, recognition

# Each takes the call and the stock function, and then all of that function's parameters, by their names.
_SPLIT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    recognition.CONVOLUTION: convolution.convolve,
    recognition.MAMBA: mamba.selective_scan,
    recognition.MAMBA2: mamba2.chunk_scan,
    recognition.DELTA_RULE: delta_rule.gated_delta_rule,
    recognition.KIMI_DELTA_RULE: delta_rule.kimi_delta_rule,
}
# With mamba_ssm, these run a whole mixer in one kernel, which would see one shard. Without it they return None.
_SHORTCUTS = ("mamba_inner_fn", "mamba2_split_conv1d_scan_combined")
_PACKING = ("seq_idx", "cu_seqlens")  # spcore keeps the documents apart itself


def shared_patches(tower: Tower) -> list[Patch]:
    patches = {}
    for cls in recognition.recurrent_classes(tower.module.get_submodule(tower.layers)):
        home = sys.modules[cls.__module__]
        replacements = {name: _no_shortcut for name in _SHORTCUTS if hasattr(home, name)}
        for name in sorted(recognition.called_functions(cls)):
            replacements[name] = _REPLACEMENTS[name]
        for name, replacement in replacements.items():
            patches[home, name] = Patch(f"{home.__name__}.{name}", replacement)
        patches[home, cls.__name__] = Patch((cls, "forward"), calls.split_mixer, stand_in=calls.try_mixer)
    return list(patches.values())


def _no_shortcut(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return None if _is_in_a_mixer() else original(*args, **kwargs)


@torch.compiler.disable
def _is_in_a_mixer() -> bool:
    return calls.running_call() is not None


def _replacement(name: str) -> Callable[..., Any]:
    @torch.compiler.disable
    def in_a_mixer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = calls.running_call()
        if call is None:
            return original(*args, **kwargs)
        call.reached.add(name)
        unknown = _unknown_parameters(name, getattr(call.modeling, name))
        call.refuse_unless_none(**{keyword: kwargs[keyword] for keyword in unknown if keyword in kwargs})
        return _SPLIT_FUNCTIONS[name](call, original, *args, **kwargs)

    return in_a_mixer


@cache
def _unknown_parameters(name: str, stock: Callable[..., Any]) -> frozenset[str]:
    """Those that the stock function has gained. They must not be ignored, as the layer's other keywords are."""
    stock = inspect.unwrap(stock)
    if isinstance(stock, nn.Module):  # as it is when the `kernels` package is installed
        stock = stock.forward
    known = {*inspect.signature(_SPLIT_FUNCTIONS[name]).parameters, *_PACKING}
    return frozenset(inspect.signature(stock).parameters) - known


_REPLACEMENTS = {name: _replacement(name) for name in _SPLIT_FUNCTIONS}
