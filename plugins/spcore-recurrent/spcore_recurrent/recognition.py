"""Finds the modules that mix tokens through functions of which many modeling files have an identical copy."""

from __future__ import annotations

import sys
from functools import cache
from types import CodeType

from spcore_generic.stacks import attention_modules
from torch import nn

CONVOLUTION = "causal_conv1d_fn"
MAMBA = "mamba_selective_scan"
MAMBA2 = "mamba2_chunk_scan"
DELTA_RULE = "torch_chunk_gated_delta_rule"
KIMI_DELTA_RULE = "chunk_kimi_delta_attention"

# From a name in a module's code to the function that mixes the tokens in the end.
_LEADS_TO = {
    **{name: name for name in (CONVOLUTION, MAMBA, MAMBA2, DELTA_RULE, KIMI_DELTA_RULE)},
    "causal_conv1d_forward": CONVOLUTION,
    "mamba_scan_forward": MAMBA,
    "mamba2_scan_forward": MAMBA2,
}


def mixer_classes(layers: nn.Module) -> tuple[type, ...]:
    """The classes of all token mixers in the layers, attention too. Empty unless one calls a shared function."""
    recurrent = recurrent_classes(layers)
    if not recurrent:
        return ()
    return (*recurrent, *dict.fromkeys(stock_class(type(module)) for module in attention_modules(layers)))


def recurrent_classes(layers: nn.Module) -> list[type]:
    """transformers' classes, of the modules in the layers, that call a shared function."""
    classes = dict.fromkeys(stock_class(type(module)) for module in layers.modules())
    return [cls for cls in classes if called_functions(cls)]


def stock_class(cls: type) -> type:
    """The class of transformers' models from which `cls` derives, or else `cls` itself."""
    return next((base for base in cls.__mro__ if _is_stock(base)), cls)


@cache
def called_functions(cls: type) -> frozenset[str]:
    """The shared functions that a stock class calls. Remote code may mean other functions by the same names."""
    if not _is_stock(cls):
        return frozenset()
    methods = _methods_as_written(cls.__module__).get(cls.__name__, [])
    return frozenset(_LEADS_TO[name] for method in methods for name in method.co_names if name in _LEADS_TO)


@cache
def _methods_as_written(module_name: str) -> dict[str, list[CodeType]]:
    """For each class of a file with shared functions. The class itself may have a library's wrapper for a method."""
    module = sys.modules.get(module_name)
    if not any(hasattr(module, name) for name in _LEADS_TO):
        return {}
    code = module.__loader__.get_code(module_name)  # type: ignore[union-attr]
    return {definition.co_name: _definitions_in(definition) for definition in _definitions_in(code)}


def _definitions_in(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _is_stock(cls: type) -> bool:
    return cls.__module__.startswith("transformers.models.")
