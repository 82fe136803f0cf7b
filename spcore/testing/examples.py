"""Tiny models and batches, from the examples that plugins declare."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn

from spcore.compat import transformers as compat
from spcore.errors import UnsupportedModelError
from spcore.host import catalog
from spcore.host.registry import get_registry
from spcore.kit.family import Example

# With default initialisation, a leak between documents or a dropped window barely moves the results.
WEIGHT_SCALE = 0.15


def find_example(model_type: str | Example) -> Example:
    if isinstance(model_type, Example):
        return model_type
    for plugin in get_registry().plugins:
        if model_type in plugin.examples:
            return plugin.examples[model_type]
    remedy = f"Install {catalog.PLUGINS[model_type]}." if model_type in catalog.PLUGINS else "See `spcore plugins`."
    broken = "".join(f" The plugin {plugin.name} did not load: {plugin.error}." for plugin in get_registry().broken)
    raise UnsupportedModelError(f"No installed plugin has an example of model type {model_type!r}. {remedy}{broken}")


def example_model(model_type: str, *, example: Example | None = None, seed: int = 0, **config: Any) -> nn.Module:
    """A tiny model with large random weights, in training mode. `config` overrides the example's own."""
    example = find_example(example or model_type)
    settings = transformers.AutoConfig.for_model(model_type, **_merged(copy.deepcopy(dict(example.config)), config))
    cls = getattr(transformers, example.model_class)
    build = compat.builder(cls)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = build(settings, **({"attn_implementation": example.reference} if example.reference else {}))
        enlarge_weights(model)
    return model.train()


@torch.no_grad()
def enlarge_weights(model: nn.Module) -> None:
    """Draw matrices afresh, and move vectors (norms, biases, sinks) off their neutral values."""
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(
                0, min(WEIGHT_SCALE, 1.2 * (parameter.numel() / len(parameter)) ** -0.5 if parameter.ndim > 3 else 1)
            )
        else:
            parameter.add_(torch.randn_like(parameter), alpha=WEIGHT_SCALE)


def example_batch(model: Any, length: int = 33, *, example: Example | None = None, seed: int = 0) -> dict[str, Any]:
    """The example's batch for `model`; without one, two rows of random tokens that are their own labels."""
    examples = (plugin.examples.get(model.config.model_type) for plugin in get_registry().plugins)
    example = example or next(filter(None, examples), None)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if example is not None and example.batch is not None:
            return example.batch(model.config, length)
        tokens = torch.randint(3, model.config.get_text_config().vocab_size, (2, length))
        return {"input_ids": tokens, "labels": tokens.clone()}


def _merged(base: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in overrides.items():
        nested = name.endswith("_config") and isinstance(value, Mapping) and isinstance(base.get(name), dict)
        base[name] = _merged(base[name], value) if nested else value
    return base
