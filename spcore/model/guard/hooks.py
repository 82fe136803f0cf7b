"""Tells the forward hooks that change a module's tensors from those that only look at them.

Only the first sort takes part in a probe. Which sort a hook is shows in a real call, so it is watched there.
"""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from spcore.compat import peft
from spcore.compat.torch import (
    TorchDispatchMode,
    compiled_module,
    is_alias_of,
    mutates,
    tensor_leaves,
)
from spcore.errors import SpcoreError, UnsupportedModelError
from spcore.model.patching.hooks import Hook, intercepted, user_hooks

# The instructions, and the names, by which a function may leave a record of what it has seen.
_STORES = frozenset(("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "IMPORT_NAME"))
_OUTLETS = frozenset(("print", "open", "save", "setattr", "breakpoint", "distributed"))
_ABOUT_SHAPES = re.compile(r"\b(shape|sizes?|dimension|out of (bounds|range))\b", re.IGNORECASE)
ON_A_SHARD = (
    "A hook inside a layer sees only this rank's tokens, so a tensor with an entry for each token of the batch must "
    "go through spcore.current_shard().split(tensor), as [batch, length, ...]."
)


def refuse_row_arguments(module: nn.Module, hooks: list[Hook]) -> None:
    """PEFT's hooks may hand a layer's adapters an argument with an entry for each batch row."""
    name = peft.row_argument(table[key] for table, key in hooks)
    if name is not None:
        raise UnsupportedModelError(
            f"The adapters in {type(module).__name__} are given `{name}`, which refers to whole batch rows, but "
            "a shard holds parts of rows. Use one plain adapter for the batch, or make the call in spcore.unsplit."
        )


def hooks_to_probe(module: nn.Module) -> frozenset[int]:
    """The keys of the hooks that join a probe without being watched first.

    A hook that keeps no record is safe to call on made-up tokens. One in compiled code cannot be watched.
    """
    safe = frozenset(key for table, key in user_hooks(module) if _keeps_no_record(table[key]))
    return safe | compiled_hooks(module)


def compiled_hooks(module: nn.Module) -> set[int]:
    keys: set[int] = set()
    for inner in module.modules():
        compiled = compiled_module(inner)
        if compiled is not None:
            keys.update(key for _, key in user_hooks(compiled))
    return keys


@contextmanager
def watched(hooks: list[Hook]) -> Iterator[set[int]]:
    """Yields the keys of the hooks that change something inside the block."""
    active: set[int] = set()
    with ExitStack() as stack:
        for table, key in hooks:
            stack.enter_context(intercepted([(table, key)], partial(_watch, partial(active.add, key))))
        try:
            yield active
        except (RuntimeError, IndexError) as error:
            if active and _ABOUT_SHAPES.search(str(error)):
                raise _HookShapeError(f"{str(error).rstrip('.')}. If a hook is the cause: {ON_A_SHARD}") from error
            raise


class _HookShapeError(SpcoreError, RuntimeError):
    """Still the `RuntimeError` that code written for the stock model catches."""


@torch.compiler.disable
def _watch(report: Callable[[], None], hook: Callable[..., Any], module: nn.Module, /, *args: Any) -> Any:
    """Call the hook, and `report` if it writes to a tensor, swaps an argument, returns another tensor, or fails."""
    given = tensor_leaves(args)
    try:
        with _Writes(given, report):
            result = hook(module, *args)
    except Exception:
        report()
        raise
    returned = tensor_leaves(result)
    swapped_arguments = not _same(given, tensor_leaves(args))
    # A hook's result takes the place of its last arguments: the module's inputs, or its output.
    returned_others = bool(returned) and not _same(given[-len(returned) :], returned)
    if swapped_arguments or returned_others:
        report()
    return result


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second, strict=True))


class _Writes(TorchDispatchMode):
    """Version counters would miss writes through `.data`, and inference tensors have none."""

    def __init__(self, tensors: list[Tensor], report: Callable[[], None]) -> None:
        super().__init__()
        self.tensors, self.report = tensors, report

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if mutates(function):
            written = tensor_leaves(kwargs.get("out", args[:1]))
            if any(is_alias_of(target, tensor) for target in written for tensor in self.tensors):
                self.report()
        return function(*args, **kwargs)


def _keeps_no_record(value: object, depth: int = 3) -> bool:
    """Whether a function reaches nothing but its arguments, constants, torch and other such functions."""
    if isinstance(value, ModuleType):
        return value.__name__.split(".")[0] in ("torch", "math")
    if not isinstance(value, FunctionType):
        return value is None or isinstance(value, int | float | str)
    if not depth or _may_store(value.__code__):
        return False
    try:
        variables = inspect.getclosurevars(value)
    except ValueError:  # a variable that is not assigned yet
        return False
    defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    reached = (*variables.nonlocals.values(), *variables.globals.values(), *defaults)
    return all(_keeps_no_record(item, depth - 1) for item in reached)


@lru_cache(maxsize=256)
def _may_store(code: CodeType) -> bool:
    has_outlet = not _OUTLETS.isdisjoint(code.co_names)
    has_inner_function = any(isinstance(constant, CodeType) for constant in code.co_consts)
    assigns = any(instruction.opname in _STORES for instruction in dis.get_instructions(code))
    return has_outlet or has_inner_function or assigns
