"""InternVL's vision tower and projector. The decoder belongs to its own family's plugin."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import spcore
from spcore import Example, Projector, Tower

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedConfig

__all__ = ["examples"]

_FAMILY = spcore.Family(
    {
        "InternVLVisionModel": Tower(layers="encoder.layer", kind="vision", class_token=True, tokenwise=("layernorm",)),
        # The pixel shuffle, which needs whole crops, comes before the projector and has no weights.
        "InternVLModel": Projector(path="multi_modal_projector", tokenwise=True),
    }
)

_LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_VISION = {**_LAYERS, "image_size": 16, "patch_size": 4, "use_qk_norm": True, "layer_scale_init_value": 1.0}
_VOCABULARY = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_LAYERS, **_VOCABULARY, "model_type": "qwen2", "num_key_value_heads": 2}


def _crops(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    import torch

    return {"pixel_values": torch.randn(3, config.num_channels, *config.image_size)}


def _conversations(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    """An image of two crops in the first row, and one of a single crop in the second."""
    import torch

    size = config.image_seq_length
    tokens = torch.randint(3, config.text_config.vocab_size // 2, (2, max(length, 2 * size + 7)))
    tokens[0, 2 : 2 + 2 * size] = config.image_token_id
    tokens[1, 5 : 5 + size] = config.image_token_id
    labels = tokens.masked_fill(tokens == config.image_token_id, -100)
    return {**_crops(config.vision_config, length), "input_ids": tokens, "labels": labels}


examples = {
    "internvl": Example(
        config={"text_config": _DECODER, "vision_config": _VISION, "image_token_id": 127, "image_seq_length": 4},
        model_class="AutoModelForImageTextToText",
        batch=_conversations,
    ),
    "internvl_vision": Example(
        config={**_VISION, "use_mean_pooling": False}, model_class="InternVLVisionModel", batch=_crops
    ),
}


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | Projector]:
    return _FAMILY.detect(model)
