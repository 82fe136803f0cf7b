"""Made-up batches for speech models that have no example. The shapes follow from the config's fields."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from spcore.errors import SpcoreError
from spcore.model.patching.arguments import parameter_names

SOUND_ARGUMENTS = ("input_values", "input_features")  # the waveform, and a spectrogram
_FEATURE_COUNTS = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_feat_size")
_SAMPLES_A_TOKEN = 400  # of a front end that does not give its strides
_FRAMES_A_TOKEN = 8  # the most that a front end joins


def is_speech_model(model: PreTrainedModel) -> bool:
    """Whether sound is the input that it cannot do without. A language model that also listens is not one."""
    return model.main_input_name in SOUND_ARGUMENTS


def writes_text(model: PreTrainedModel) -> bool:
    """Whether a speech model's targets are tokens."""
    return model.config.is_encoder_decoder or type(model).__name__.endswith("ForCTC")


def with_targets(model: PreTrainedModel, batch: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
    """Add the text to be written: as labels, or as the input of a decoder that has no loss."""
    name = "labels" if "labels" in parameter_names(model.__class__) else "decoder_input_ids"
    return {**batch, name: tokens}


def random_sound(model: PreTrainedModel, length: int) -> dict[str, Any]:
    """One clip, of about `length` tokens unless the encoder fixes their number."""
    config = getattr(model.config, "encoder_config", None) or getattr(model.config, "encoder", model.config)
    if model.main_input_name == "input_values":
        stride = math.prod(getattr(config, "conv_stride", [_SAMPLES_A_TOKEN]))
        return {"input_values": torch.randn(1, (length + 1) * stride)}
    features = _feature_count(config)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return {"input_features": torch.randn(1, features, 2 * config.max_source_positions)}  # two frames a token
    frames = length * _FRAMES_A_TOKEN
    return {"input_features": torch.randn(1, frames, features), "attention_mask": torch.ones(1, frames).long()}


def _feature_count(config: PreTrainedConfig) -> int:
    for name in _FEATURE_COUNTS:
        if hasattr(config, name):
            return getattr(config, name)
    raise SpcoreError(
        f"{type(config).__name__} does not say how many features a frame of sound has. Name a checkpoint, whose "
        "feature extractor does, or pass a batch to spcore.testing.check_family."
    )
