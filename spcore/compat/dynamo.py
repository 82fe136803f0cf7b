"""`torch.compile`'s private names: how to find the compiler that a call came through, and to switch it on again."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import nn

from spcore.compat.torch import COMPILED_CALL, TORCH

Function = TypeVar("Function", bound=Callable[..., Any])
# compiler(function, *args, **kwargs) calls the function compiled, with the user's backend and options.
Compiler = Callable[..., Any]

_ANY = "splitting a model"
_COMPILING = "torch.compile around a split model"
_EVAL_FRAME = "torch._dynamo.eval_frame"
_skip = TORCH.module_name("torch._dynamo.decorators", "skip", _ANY)
_skip_code = TORCH.module_name(_EVAL_FRAME, "skip_code", _ANY)
_callback = TORCH.module_name("torch", "_C._dynamo.eval_frame.get_eval_frame_callback", _ANY)
_context_class = TORCH.module_name(_EVAL_FRAME, "_TorchDynamoContext", _COMPILING)
_config = TORCH.module_name("torch._dynamo", "config", _COMPILING)
_recompile_limit = TORCH.module_name("torch._dynamo", "config.recompile_limit", _COMPILING)
_skips_hook_guards = TORCH.module_name("torch._dynamo", "config.skip_nnmodule_hook_guards", _COMPILING)
_set_lru = TORCH.module_name("torch", "_C._dynamo.eval_frame._set_lru_cache", _COMPILING)
CALL_WITH_HOOKS = "_call_impl"  # the method of a module that runs its hooks around `forward`
_call_with_hooks = TORCH.member("Module", CALL_WITH_HOOKS, _COMPILING)
_WRAPPER = "compile_wrapper"  # the function that `torch.compile` returns. Its `self` has the backend and the options.
# torch limits the compilations of each function. Where a whole model needs one, a layer's functions need several:
# transformers' decorators serve both the layer and its attention, and the first layer's input may take no gradient.
_VARIANTS = 4


def never_traced(function: Function) -> Function:
    """As `torch.compiler.disable`, but the compiler stays on for what the function calls, and so can be seen."""
    return _skip()(function)


def only_inlined(function: Function) -> Function:
    """The compiler traces the function as a part of its caller, but starts no graph at it."""
    _skip_code()(function.__code__)
    return function


def callback_reader() -> Callable[[], object]:
    """A built-in function, which no compiler traces. It returns None unless this thread is under `torch.compile`."""
    return _callback()


def enclosing_compiler() -> Compiler:
    """That of the innermost `torch.compile` on this thread's stack. It can be kept for the backward pass."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == _WRAPPER:
            context = frame.f_locals.get("self")
            if isinstance(context, _context_class()):
                return partial(_call_compiled, context(only_inlined(_call)))
        frame = frame.f_back
    raise TORCH.missing(f"{_EVAL_FRAME}.{_WRAPPER}", _COMPILING)


def _call_compiled(compiled_call: Compiler, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    config, set_lru = _config(), _set_lru()
    _skips_hook_guards()  # raises if it is gone
    # A checkpoint's recomputation must take the graph that its forward pass took, not a more general one that has been
    # compiled since. So the oldest that fits is used. Older versions of torch do not tell the earlier setting.
    was_lru = set_lru(False) is not False
    try:
        # Layers share graphs. Without guards on hooks, one that has a hook would run the graph of one that has none.
        with config.patch(recompile_limit=_VARIANTS * _recompile_limit(), skip_nnmodule_hook_guards=False):
            return compiled_call(function, *args, **kwargs)
    finally:
        set_lru(was_lru)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def module_compile_changes(module: nn.Module, compiler: Compiler) -> dict[tuple[object, str], Any]:
    """For `shadowed`: what `module.compile()` would change."""
    return {(module, COMPILED_CALL): partial(compiler, _call_with_hooks(module))}
