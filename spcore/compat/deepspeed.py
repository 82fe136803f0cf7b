"""DeepSpeed's private names, and how its engine is found. DeepSpeed is never imported from here."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, TypeAlias

from torch import Tensor, nn

from spcore.compat.library import Library
from spcore.compat.torch import forward_pre_hooks, module_call

DeepSpeedEngine: TypeAlias = Any

DEEPSPEED = Library("deepspeed", ">=0.20,<0.21")
_ENGINE_MODULE = "deepspeed.runtime.engine"
GATHERING_MODULES = ("deepspeed.runtime.zero.", "deepspeed.utils.nvtx")  # where ZeRO-3's hooks are defined

is_in_backward = DEEPSPEED.member("DeepSpeedEngine", "_running_engine_backward", "a call that bypasses the engine")
_OWNED = DEEPSPEED.key("ZeRO-2 parameter", "param_idx_in_group"), DEEPSPEED.key("ZeRO-3 parameter", "_z3_optimizer")
_WHOLE_SHAPE = DEEPSPEED.key("ZeRO-3 parameter", "ds_shape")


def is_owned(parameter: Tensor) -> bool:
    """Whether a ZeRO optimiser takes its gradient."""
    return any(key in vars(parameter) for key in _OWNED)


def is_partitioned(weight: Tensor) -> bool:
    return hasattr(weight, _WHOLE_SHAPE)


def whole_shape(weight: Tensor) -> tuple[int, ...]:
    return tuple(getattr(weight, _WHOLE_SHAPE, weight.shape))


def is_engine(value: object) -> bool:
    home = sys.modules.get(_ENGINE_MODULE)
    return home is not None and isinstance(value, home.DeepSpeedEngine)


def find_engine(modules: Iterable[nn.Module]) -> DeepSpeedEngine | None:
    """The engine that trains these modules, or None. A model holds no reference to it but inside a hook."""
    if _ENGINE_MODULE not in sys.modules:
        return None
    modules = list(modules)
    for module in modules:
        engine = _hooked_engine(module)
        if engine is not None:
            return engine
    root = modules[0]
    return next((engine for engine in _calling_engines() if root in engine.module.modules()), None)


def _hooked_engine(module: nn.Module) -> DeepSpeedEngine | None:
    for hook in forward_pre_hooks(module).values():
        if getattr(hook, "__module__", None) == _ENGINE_MODULE:
            for cell in getattr(hook, "__closure__", None) or ():
                # A deep copy of the module has the hook too.
                if is_engine(cell.cell_contents) and cell.cell_contents.module is module:
                    return cell.cell_contents
    return None


def _calling_engines() -> Iterator[DeepSpeedEngine]:
    """Those of the modules further up the call stack: the engine may wrap a module that wraps the model."""
    call = module_call().__code__
    for frame in _callers():
        if frame.f_code is call and (engine := _hooked_engine(frame.f_locals["self"])):
            yield engine


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_calling(engine: DeepSpeedEngine) -> bool:
    """Whether this call came through the engine, which then also takes over a plain `loss.backward()`."""
    ours = (frame for frame in _callers() if frame.f_globals.get("__name__") == _ENGINE_MODULE)
    return any(frame.f_code.co_name == "forward" and frame.f_locals.get("self") is engine for frame in ours)
