"""Finds arguments to probe with before there is a batch, so that `parallelize` itself can refuse a model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import PreTrainedModel

from spcore.compat import transformers as compat
from spcore.model.guard import sandbox
from spcore.model.guard.hooks import hooks_to_probe
from spcore.model.guard.inputs import Inputs
from spcore.model.guard.kinds import kind_of
from spcore.model.patching.overrides import StandIn, by_name, locate, parameter_names, shadowed, unwrapped
from spcore.model.scope import scope

if TYPE_CHECKING:
    from spcore.model.split.state import Parallel, SplitTower

_LENGTH = 7  # unlikely to be the size of anything else
# visit(layer, inputs) probes the layer, and returns a function that gives its output.
Visit = Callable[[nn.Module, Inputs], Callable[[], Any]]


class _Done(Exception):
    pass


def rehearse(parallel: Parallel, tower: SplitTower, visit: Visit) -> None:
    """Visit the first layer of each kind. Where that fails, the error is raised, and the first call has to do it."""
    kinds: dict[Hashable, nn.Module] = {}
    for layer in tower.layers:
        kinds.setdefault((kind_of(layer), hooks_to_probe(layer)), layer)
    entry = _model_around(parallel, tower)
    if entry is not None and tower.spec.kind == "text" and "input_ids" in _parameters(entry):
        _run_prologue(parallel, tower, entry, list(kinds.values()), visit)
        return
    for layer in kinds.values():
        cls = type(unwrapped(layer))
        first, *others = list(inspect.signature(cls.forward).parameters.values())[1:]
        # Other people's layers may do something else when an argument is missing, such as number their tokens.
        if not others or cls.__module__.startswith("transformers."):
            needed = (p.name for p in others if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD)
            visit(layer, Inputs({first.name: guess_hidden(layer), **dict.fromkeys(needed)}))


def guess_hidden(module: nn.Module) -> torch.Tensor:
    """Hidden states that fit the module's first weight."""
    weight = next(module.parameters())
    return weight.new_zeros(1, _LENGTH, weight.shape[-1])


def _parameters(module: nn.Module) -> tuple[str, ...]:
    cls: Any = type(unwrapped(module))
    return parameter_names(cls)


def _model_around(parallel: Parallel, tower: SplitTower) -> nn.Module | None:
    steps = tower.spec.name.split(".")
    around = (parallel.root.get_submodule(".".join(steps[:depth])) for depth in range(len(steps), -1, -1))
    return next((module for module in around if isinstance(module, PreTrainedModel)), None)


def _run_prologue(parallel: Parallel, tower: SplitTower, entry: Any, waiting: list[nn.Module], visit: Visit) -> None:
    """Let the model prepare its layers' arguments for a few tokens. No other layer runs, and nothing after them."""
    output = None

    def run(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal output
        if layer in waiting:
            waiting.remove(layer)
            arguments = by_name(_parameters(layer), args, kwargs)
            get_output = visit(layer, Inputs(arguments, len(args)))
            if not waiting:
                raise _Done
            output = get_output()
        return output

    device = next(entry.parameters()).device
    arguments: dict[str, Any] = {"input_ids": torch.arange(_LENGTH, device=device)[None]}
    if "use_cache" in _parameters(entry):
        arguments["use_cache"] = False
    layers = [StandIn(layer, run) for layer in tower.layers]
    with ExitStack() as stack:
        stack.enter_context(sandbox.quiet(device))
        stack.enter_context(scope.bound(keeps_placeholders=True))
        stack.enter_context(sandbox.isolated(entry, hooks_to_probe(entry), idle=set(tower.layers.modules())))
        changes = {**compat.routed_configs([entry, *tower.routed]), (parallel, "alone"): True}
        stack.enter_context(shadowed({**changes, locate(tower.spec.module, tower.spec.layers): layers}))
        try:
            entry.forward(**arguments)
        except _Done:
            return
