"""Tiny configs and batches. An image is 17 tokens, a prime like the 197 and 577 of real towers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from spcore import Example

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_VOCABULARY = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1}
_VISION = {**_LAYERS, "image_size": 16, "patch_size": 4}
_TEXT = {**_LAYERS, **_VOCABULARY, "eos_token_id": 127, "max_position_embeddings": 77}
_DECODER = {**_LAYERS, **_VOCABULARY, "model_type": "llama", "eos_token_id": 2, "num_key_value_heads": 2}
_REGISTERS = {"num_register_tokens": 2, "pos_embed_rescale": None}  # a rescaling is drawn anew at each step
_IMAGES = 3


def _images(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    import torch

    return {"pixel_values": torch.randn(_IMAGES, config.num_channels, config.image_size, config.image_size)}


def _labelled_images(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    import torch

    return {**_images(config, length), "labels": torch.randint(config.num_labels, (_IMAGES,))}


def _captions(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    """A caption for each image, each shorter than the last, and padded with end-of-text tokens."""
    import torch

    length = min(max(length, _IMAGES + 1), config.max_position_embeddings)
    tokens = torch.randint(3, config.vocab_size // 2, (_IMAGES, length))
    ends = length - 1 - torch.arange(_IMAGES)[:, None] * (length // 4)
    positions = torch.arange(length)
    tokens = tokens.masked_fill(positions >= ends, config.eos_token_id)
    return {"input_ids": tokens, "attention_mask": (positions <= ends).long()}


def _pairs(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    return {**_images(config.vision_config, length), **_captions(config.text_config, length), "return_loss": True}


def _conversations(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    """Two images in the first row, and one in the second."""
    import torch

    vision = config.vision_config
    size = (vision.image_size // vision.patch_size) ** 2
    if config.vision_feature_select_strategy == "full" and vision.model_type == "clip_vision_model":
        size += 1  # the class token
    tokens = torch.randint(3, config.text_config.vocab_size // 2, (2, max(length, 2 * size + 7)))
    for row, start in ((0, 1), (0, size + 2), (1, 5)):
        tokens[row, start : start + size] = config.image_token_id
    labels = tokens.masked_fill(tokens == config.image_token_id, -100)
    return {**_images(vision, length), "input_ids": tokens, "labels": labels}


examples = {
    "clip": Example(
        config={"text_config": _TEXT, "vision_config": _VISION, "projection_dim": 16},
        model_class="CLIPModel",
        batch=_pairs,
    ),
    "clip_vision_model": Example(config=_VISION, model_class="CLIPVisionModel", batch=_images),
    "clip_text_model": Example(config=_TEXT, model_class="CLIPTextModel", batch=_captions),
    "vit": Example(
        config={**_VISION, "num_labels": 5}, model_class="AutoModelForImageClassification", batch=_labelled_images
    ),
    "dinov3_vit": Example(config={**_VISION, **_REGISTERS}, model_class="AutoModel", batch=_images),
    "llava": Example(
        config={
            "text_config": _DECODER,
            "vision_config": {**_VISION, "model_type": "clip_vision_model", "num_hidden_layers": 3},
            "image_token_index": 127,
            "image_seq_length": 16,
        },
        model_class="AutoModelForImageTextToText",
        batch=_conversations,
    ),
}
