"""Finds arguments to probe with before there is a batch, so that `parallelize` itself can refuse a model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from spcore.compat import transformers as compat
from spcore.kit.family import Tower
from spcore.model.discovery.towers import layers_of, modules_with_config
from spcore.model.guard import sandbox
from spcore.model.guard.hooks import hooks_to_probe
from spcore.model.guard.inputs import Inputs
from spcore.model.guard.kinds import kind_of
from spcore.model.hf.placeholder import placeholders_expected
from spcore.model.patching.arguments import by_name, parameter_names
from spcore.model.patching.modules import locate, modules_along, unwrapped
from spcore.model.patching.overrides import ModuleProxy, shadowed

_LENGTH = 7  # unlikely to be the size of anything else
# check(layer, inputs) probes the layer, and returns a function that gives its output.
CheckLayer = Callable[[nn.Module, Inputs], Callable[[], Any]]


class _Done(Exception):
    """Ends the model's `forward` after the last layer that is wanted."""


def dry_run(root: nn.Module, tower: Tower, check: CheckLayer) -> None:
    """Check the first layer of each kind. Where that fails, the error is raised, and the first call has to do it."""
    first_of_kind: dict[Hashable, nn.Module] = {}
    for layer in layers_of(tower):
        first_of_kind.setdefault((kind_of(layer), hooks_to_probe(layer)), layer)
    layers = list(first_of_kind.values())

    models = [module for module in modules_along(root, tower.name) if isinstance(module, PreTrainedModel)]
    if models and tower.kind == "text" and "input_ids" in _forward_parameters(models[-1]):
        _check_with_models_arguments(models[-1], tower, layers, check)
    elif tower.stream_dim is None:  # the number of streams cannot be guessed
        for layer in layers:
            _check_with_guessed_arguments(layer, check)


def guess_hidden(module: nn.Module) -> torch.Tensor:
    """Hidden states that fit the module's first weight."""
    weight = next(module.parameters())
    return weight.new_zeros(1, _LENGTH, weight.shape[-1])


def _forward_parameters(module: nn.Module) -> tuple[str, ...]:
    return parameter_names(type(unwrapped(module)))


def _check_with_guessed_arguments(layer: nn.Module, check: CheckLayer) -> None:
    """Hidden states, and None for any other argument that the layer requires."""
    cls = type(unwrapped(layer))
    _, first, *others = inspect.signature(cls.forward).parameters.values()
    # Other people's layers may do something else when an argument is missing, such as number their tokens.
    if others and not cls.__module__.startswith("transformers."):
        return
    required = [
        other.name for other in others if other.default is other.empty and other.kind is other.POSITIONAL_OR_KEYWORD
    ]
    check(layer, Inputs({first.name: guess_hidden(layer), **dict.fromkeys(required)}))


def _check_with_models_arguments(
    model: PreTrainedModel, tower: Tower, waiting: list[nn.Module], check: CheckLayer
) -> None:
    """Let the model prepare its layers' arguments for a few tokens. No other layer runs, and nothing after them."""
    last_output = None

    def run_layer(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal last_output
        if layer in waiting:
            waiting.remove(layer)
            arguments = by_name(_forward_parameters(layer), args, kwargs)
            get_output = check(layer, Inputs.of_layer(tower, arguments, len(args)))
            if not waiting:
                raise _Done
            last_output = get_output()
        return last_output

    device = next(model.parameters()).device
    batch: dict[str, Any] = {"input_ids": torch.arange(_LENGTH, device=device)[None]}
    if "use_cache" in _forward_parameters(model):
        batch["use_cache"] = False
    layers = layers_of(tower)
    changes = compat.routed_configs([model, *modules_with_config(tower)])
    changes[locate(tower.module, tower.layers)] = [ModuleProxy(layer, run_layer) for layer in layers]
    with (
        sandbox.quiet(device),
        placeholders_expected.set_to(True),
        sandbox.isolated(model, hooks_to_probe(model), idle=set(layers.modules())),
        shadowed(changes),
        sandbox.WeightsKept(model),
        suppress(_Done),
    ):
        model.forward(**batch)
