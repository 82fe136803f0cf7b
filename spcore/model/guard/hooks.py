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
    FORWARD_HOOK_TABLES,
    TorchDispatchMode,
    compiled_module,
    is_alias_of,
    mutates,
    tree_leaves,
)
from spcore.errors import SpcoreError
from spcore.model.patching.overrides import submodules

# Weight sharding, checkpointing and output capture: they mix no tokens, and a probe must not set them off.
_MACHINERY = ("torch.distributed.", "deepspeed.", "transformers.utils.output_capturing", "spcore.")
_STORES = frozenset(("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "IMPORT_NAME"))
_OUTLETS = frozenset(("print", "open", "save", "setattr", "breakpoint", "distributed"))
_ABOUT_SHAPES = re.compile(r"\b(shape|sizes?|dimension|out of (bounds|range))\b", re.IGNORECASE)
ON_A_SHARD = (
    "A hook inside a layer sees only this rank's tokens, so a tensor with an entry for each token of the batch must "
    "go through spcore.current_shard().split(tensor), as [batch, length, ...]."
)

Hook = tuple[dict[int, Any], int]  # a module's table of hooks, and a key that is unique in the process


def user_hooks(module: nn.Module) -> Iterator[Hook]:
    for attributes in map(vars, submodules(module)):
        for name in FORWARD_HOOK_TABLES:
            if table := attributes.get(name):
                yield from ((table, key) for key, hook in table.items() if not _is_machinery(hook))


def row_argument(hooks: list[Hook]) -> str | None:
    """The name of an argument with an entry for each batch row, if one of these hooks hands it to its module."""
    return peft.row_argument(table[key] for table, key in hooks) if hooks else None


def hooks_to_probe(module: nn.Module) -> frozenset[int]:
    """Those that need no watching, as they keep no record, and those in compiled code, which cannot be watched."""
    return frozenset(key for table, key in user_hooks(module) if _keeps_no_record(table[key])) | compiled_hooks(module)


def compiled_hooks(module: nn.Module) -> set[int]:
    compiled = (compiled_module(inner) for inner in module.modules())
    return {key for inner in compiled if inner is not None for _, key in user_hooks(inner)}


@contextmanager
def wrapped(hooks: list[Hook], run: Callable[..., Any]) -> Iterator[None]:
    """Inside, each hook's call goes to `run(hook, *arguments)`."""
    present = [(table, key, partial(run, table[key])) for table, key in hooks if key in table]
    for table, key, wrapper in present:
        table[key] = wrapper
    try:
        yield
    finally:
        for table, key, wrapper in reversed(present):
            if table.get(key) is wrapper:  # a hook may remove itself
                table[key] = wrapper.args[-1]


@contextmanager
def watched(hooks: list[Hook]) -> Iterator[set[int]]:
    """Yields the keys of the hooks that change something inside the block."""
    active: set[int] = set()
    with ExitStack() as stack:
        for table, key in hooks:
            stack.enter_context(wrapped([(table, key)], partial(_watch, partial(active.add, key))))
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
    given = _tensors(args)
    try:
        with _Writes(given, report):
            result = hook(module, *args)
    except Exception:
        report()
        raise
    returned = _tensors(result)
    if not _same(given, _tensors(args)) or (returned and not _same(given[-len(returned) :], returned)):
        report()
    return result


class _Writes(TorchDispatchMode):
    """Version counters would miss writes through `.data`, and inference tensors have none."""

    def __init__(self, tensors: list[Tensor], report: Callable[[], None]) -> None:
        super().__init__()
        self.tensors, self.report = tensors, report

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if mutates(function):
            written = _tensors(kwargs.get("out", args[:1]))
            if any(is_alias_of(target, tensor) for target in written for tensor in self.tensors):
                self.report()
        return function(*args, **kwargs)


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _is_machinery(hook: Any) -> bool:
    while isinstance(hook, partial):
        hook = hook.func
    return (getattr(hook, "__module__", None) or "").startswith(_MACHINERY)


def _keeps_no_record(value: Any, depth: int = 3) -> bool:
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
    return (
        not _OUTLETS.isdisjoint(code.co_names)
        or any(isinstance(constant, CodeType) for constant in code.co_consts)
        or any(instruction.opname in _STORES for instruction in dis.get_instructions(code))
    )
