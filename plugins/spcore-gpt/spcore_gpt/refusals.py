"""The settings, arguments and labels with which these models would not be exact."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from spcore_falcon.refusals import refuse_targets_of_padding
from torch import Tensor

from spcore import Forward, SpcoreError, Tower, UnsupportedModelError

# These are encoders unless their config says `is_decoder`.
_BERT_TYPES = ("megatron-bert", "rembert", "roformer", "big_bird")
# The decoders of encoder-decoder models number their tokens themselves, and take labels that are shifted already.
_SEQ2SEQ_TYPES = ("trocr", "mvp")


def check_settings(tower: Tower) -> None:
    """Refuse a model that no batch could be split in."""
    model, model_type = tower.module, tower.model_type
    name = type(model).__name__
    if model_type == "gpt_neo" and any("Flash" in type(module).__name__ for module in model.modules()):
        raise UnsupportedModelError(
            f"Under flash attention, {name} calls that library directly and ignores its windows. "
            'Load it with attn_implementation="eager": spcore chooses the kernel itself.'
        )
    if model_type == "big_bird" and model.attention_type != "original_full":
        raise UnsupportedModelError(
            f'The block-sparse attention of {name} is not split. Load it with attention_type="original_full".'
        )
    if model_type == "mvp" and model.use_prompt:
        raise UnsupportedModelError(
            f"{name} puts learned keys before each layer's own, and those are not split. "
            "Use a checkpoint without `use_prompt`."
        )
    if model_type in _BERT_TYPES and model.config.is_decoder and not _has_causal_mask(model_type):
        raise UnsupportedModelError(
            f"In transformers {transformers.__version__}, {name} sees later tokens even with `is_decoder`. "
            "Upgrade transformers."
        )


def _has_causal_mask(model_type: str) -> bool:
    """True in transformers 5.27, and false in 5.17."""
    folder = model_type.replace("-", "_")
    return hasattr(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"), "create_causal_mask")


def check_arguments(forward: Forward, arguments: Mapping[str, Any]) -> None:
    """Refuse a call, by the arguments of its tower and those of a layer."""
    name = type(forward.tower.module).__name__
    if arguments.get("encoder_hidden_states") is not None and not forward.tower.memory:
        raise UnsupportedModelError(
            f"The layers of {name} attend to `encoder_hidden_states`, and their cross-attention is not split. "
            "Leave that input out."
        )
    masks = (forward.arguments.get(key) for key in ("attention_mask", "encoder_attention_mask"))
    if any(isinstance(mask, Tensor) and mask.ndim == 4 and mask.dtype == torch.bool for mask in masks):
        raise SpcoreError(
            f"{name} adds a 4-D mask to its scores, so a bool one would hide nothing. "
            "Pass a float mask: 0 for a visible key, and the dtype's lowest value for a hidden one."
        )
    if forward.tower.model_type in _SEQ2SEQ_TYPES and is_packed(forward):
        raise UnsupportedModelError(
            f"{name} takes no `position_ids`, so its positions would run on from one packed document into the next. "
            "Pass one document a row."
        )


def is_packed(forward: Forward) -> bool:
    batch_size, _ = forward.shape
    return len(forward.documents) > batch_size


def check_targets(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Around a causal LM's `forward`: refuses a label that is predicted from padding which sees no real token."""
    config = model.config
    is_encoder = config.model_type in _BERT_TYPES and not config.is_decoder
    if not is_encoder:
        window = config.window_size if "local" in getattr(config, "attention_layers", ()) else None
        shifts_labels = config.model_type not in _SEQ2SEQ_TYPES
        refuse_targets_of_padding(model, args, kwargs, shifts_labels=shifts_labels, window=window)
    return original(model, *args, **kwargs)
