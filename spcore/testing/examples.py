"""Tiny models and batches, from the examples that plugins declare."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from spcore.compat import transformers as compat
from spcore.errors import UnsupportedModelError
from spcore.host import catalog
from spcore.host.registry import get_registry
from spcore.kit.family import Example
from spcore.testing.speech import is_speech_model, random_sound, with_targets, writes_text

# With default initialisation, a leak between documents or a dropped window barely moves the results.
WEIGHT_SCALE = 0.15
FIRST_WORD_ID = 3  # the ids below it are usually padding, and the start and end of a text
IGNORED_LABEL = -100


def installed_example(model_type: str) -> Example | None:
    """The example of the first plugin that has one for this model type."""
    for plugin in get_registry().plugins:
        if model_type in plugin.examples:
            return plugin.examples[model_type]
    return None


def find_example(model_type: str) -> Example:
    """Like `installed_example`, but a missing one raises, with the remedy."""
    example = installed_example(model_type)
    if example is not None:
        return example
    remedy = f"Install {catalog.PLUGINS[model_type]}." if model_type in catalog.PLUGINS else "See `spcore plugins`."
    broken = "".join(f" The plugin {plugin.name} did not load: {plugin.error}." for plugin in get_registry().broken)
    raise UnsupportedModelError(f"No installed plugin has an example of model type {model_type!r}. {remedy}{broken}")


def example_model(model_type: str, *, example: Example | None = None, seed: int = 0, **config: Any) -> nn.Module:
    """Build a tiny model with large random weights, in training mode. The caller's random state is untouched.

    Args:
        model_type: A model type of transformers, such as `"llama"`.
        example: The config and class to build. By default, the example of an installed plugin.
        seed: The same seed gives the same weights, in any process.
        **config: Settings that override the example's. The dict of a sub-config, such as `text_config`, is merged
            with the example's.

    Returns:
        A stock model of transformers, on the CPU.

    Raises:
        UnsupportedModelError: No example is given, and no installed plugin has one of this type.
    """
    example = example or find_example(model_type)
    tiny_config = example_config(model_type, example, **config)
    with seeded(seed):
        model = build_model(example.model_class, tiny_config, attention=example.reference)
        enlarge_weights(model)
    return model.train()


def example_config(model_type: str, example: Example, /, **overrides: Any) -> PreTrainedConfig:
    """The type's default config with the example's settings, and then `overrides`."""
    settings = copy.deepcopy(dict(example.config))
    _merge_settings(settings, overrides)
    return transformers.AutoConfig.for_model(model_type, **settings)


def build_model(
    model_class: str, config: PreTrainedConfig, *, attention: str | None = None, dtype: torch.dtype | None = None
) -> PreTrainedModel:
    """A model with transformers' own random weights, on the default device. `config` is not changed.

    Args:
        model_class: A name exported by transformers: an auto class or a model class.
        config: The model's config.
        attention: The attention implementation, if not the model's default.
        dtype: The weights' dtype, if not transformers' choice.
    """
    options: dict[str, Any] = {}
    if attention:
        options["attn_implementation"] = attention
    if dtype is not None:
        options["dtype"] = dtype
    build = compat.builder(getattr(transformers, model_class))
    return build(copy.deepcopy(config), **options)


@torch.no_grad()
def enlarge_weights(model: nn.Module) -> None:
    """Give a model large random weights, in place, so that a wrong attention pattern shows in its results.

    Matrices are drawn afresh, and vectors (norms, biases, sinks) move off their neutral values.

    Args:
        model: Any module. The draws come from torch's global generator.
    """
    for parameter in model.parameters():
        if parameter.ndim <= 1:
            parameter.add_(torch.randn_like(parameter), alpha=WEIGHT_SCALE)
        elif parameter.ndim <= 3:
            parameter.normal_(0, WEIGHT_SCALE)
        else:
            # A convolution over image patches sums so many inputs that the usual scale would blow its output up.
            fan_in = parameter.numel() / len(parameter)
            parameter.normal_(0, min(WEIGHT_SCALE, 1.2 * fan_in**-0.5))


def example_batch(
    model: PreTrainedModel, length: int = 33, *, example: Example | None = None, seed: int = 0
) -> dict[str, Any]:
    """Make a random batch for a model. The caller's random state is untouched.

    Args:
        model: Only its config is read, so it may be on the meta device.
        length: The number of tokens in each sequence. An example's own `batch` function may use it otherwise.
        example: Its `batch` function makes the batch. By default, an installed plugin's example of the model's type.
        seed: The same seed gives the same batch, in any process.

    Returns:
        The model's keyword arguments, labels included. Without a `batch` function, they are `input_ids` and equal
        `labels`, both `[2, length]`. A speech model gets one clip of about `length` tokens, and a transcript.
    """
    example = example or installed_example(model.config.model_type)
    with seeded(seed):
        if example is not None and example.batch is not None:
            return example.batch(model.config, length)
        if is_speech_model(model):
            sound = random_sound(model, length)
            if not writes_text(model):
                return sound
            return with_targets(model, sound, random_text(model.config, 1, max(length // 4, 2)))
        tokens = torch.randint(FIRST_WORD_ID, model.config.get_text_config().vocab_size, (2, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def word_ids(config: PreTrainedConfig) -> range:
    """Token ids that stand for plain text. Placeholders for images are usually at the end of the vocabulary."""
    half = config.get_text_config().vocab_size // 2
    return range(FIRST_WORD_ID, max(half, FIRST_WORD_ID + 1))


def random_text(config: PreTrainedConfig, batch_size: int, length: int) -> Tensor:
    """`[batch_size, length]` ids of plain text, the same in every process."""
    ids = word_ids(config)
    return torch.randint(ids.start, ids.stop, (batch_size, length), generator=torch.Generator().manual_seed(1))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch inside, and give the CPU's generator its state back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def _merge_settings(settings: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    for name, value in overrides.items():
        is_sub_config = name.endswith("_config") and isinstance(value, Mapping) and isinstance(settings.get(name), dict)
        if is_sub_config:
            _merge_settings(settings[name], value)
        else:
            settings[name] = value
