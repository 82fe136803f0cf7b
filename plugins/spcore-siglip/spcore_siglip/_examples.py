"""Tiny configs and batches. Each batch has three images, with padded patches wherever the model allows them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from spcore import Example

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_VOCABULARY = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_VISION = {**_LAYERS, "image_size": 16, "patch_size": 4}
_FLEXIBLE = {**_LAYERS, "num_patches": 16, "patch_size": 4}
_HEADLESS = {**_VISION, "model_type": "siglip_vision_model", "vision_use_head": False}
_TEXT = {**_LAYERS, **_VOCABULARY}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "head_dim": 8}
# The window is shorter than an image, whose tokens see each other in both directions.
_WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 8}
_PERCEIVER = {
    "hidden_size": 32,
    "resampler_n_latents": 5,
    "resampler_depth": 1,
    "resampler_n_heads": 4,
    "resampler_head_dim": 8,
    "num_key_value_heads": 2,
}
_IMAGES = 3


def _images(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    import torch

    return {"pixel_values": torch.randn(_IMAGES, config.num_channels, config.image_size, config.image_size)}


def _padded_patches(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    import torch

    side = int(config.num_patches**0.5)
    shapes = torch.tensor([[side, side], [side // 2, side + 1], [side - 1, side]])
    return {
        "pixel_values": torch.randn(_IMAGES, config.num_patches, config.num_channels * config.patch_size**2),
        "pixel_attention_mask": (torch.arange(config.num_patches) < shapes.prod(-1, keepdim=True)).int(),
        "spatial_shapes": shapes,
    }


def _captions(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    import torch

    return {"input_ids": torch.randint(3, config.vocab_size, (_IMAGES, min(length, config.max_position_embeddings)))}


def _pairs(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    images = _padded_patches if config.model_type == "siglip2" else _images
    return {**images(config.vision_config, length), **_captions(config.text_config, length), "return_loss": True}


def _conversations(config: PreTrainedConfig, length: int, size: int, starts: list[tuple[int, int]]) -> dict[str, Any]:
    """Two rows of text, with the `size` tokens of an image at each `(row, start)`."""
    import torch

    tokens = torch.randint(3, config.text_config.vocab_size // 2, (2, max(length, 2 * size + 9)))
    for row, start in starts:
        tokens[row, start : start + size] = config.image_token_id
    labels = tokens.masked_fill(tokens == config.image_token_id, -100)
    return {**_images(config.vision_config, length), "input_ids": tokens, "labels": labels}


def _paligemma(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    import torch

    size = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
    batch = _conversations(config, length, size, [(0, 0), (0, size), (1, 0)])
    suffix = torch.arange(batch["input_ids"].shape[1]) >= torch.tensor([[2 * size + 3], [size + 5]])
    return {**batch, "token_type_ids": suffix.long(), "labels": batch["labels"].masked_fill(~suffix, -100)}


def _gemma3(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    size = config.mm_tokens_per_image
    batch = _conversations(config, length, size, [(0, 1), (0, size + 4), (1, 5)])
    return {**batch, "token_type_ids": (batch["input_ids"] == config.image_token_id).long()}


def _idefics(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    """Rows are padded with an all-zero image, and smaller images with masked pixels."""
    import torch

    side = config.vision_config.image_size
    patch = config.vision_config.patch_size
    if config.model_type == "idefics2":
        size = config.perceiver_config.resampler_n_latents
    else:
        size = (side // patch // config.scale_factor) ** 2
    batch = _conversations(config, length, size, [(0, 1), (0, size + 4), (1, 5)])
    images = batch["pixel_values"]
    batch["pixel_values"] = torch.cat([images, torch.zeros_like(images[:1])]).unflatten(0, (2, 2))
    real = torch.ones(2, 2, side, side, dtype=torch.bool)
    real[0, 1, :, side - patch :] = False  # a narrower image
    real[1, 0, side // 2 :] = False  # a shorter one
    real[1, 1] = False  # none
    batch["pixel_attention_mask"] = real
    return batch


def _language_model(
    batch: Callable[..., dict[str, Any]], text: dict[str, Any], vision: dict[str, Any], **config: Any
) -> Example:
    config = {**config, "text_config": {**_DECODER, **text}, "vision_config": vision}
    return Example(config=config, model_class="AutoModelForImageTextToText", batch=batch)


_PALIGEMMA = _language_model(
    _paligemma, {"model_type": "gemma"}, _HEADLESS, image_token_index=127, projection_dim=32, hidden_size=32
)
_IDEFICS3 = _language_model(_idefics, {"model_type": "llama"}, _VISION, image_token_id=127, pad_token_id=0)

examples = {
    "siglip": Example(config={"text_config": _TEXT, "vision_config": _VISION}, model_class="SiglipModel", batch=_pairs),
    "siglip_vision_model": Example(config=_VISION, model_class="SiglipVisionModel", batch=_images),
    "siglip_text_model": Example(config=_TEXT, model_class="SiglipTextModel", batch=_captions),
    "siglip2": Example(
        config={"text_config": _TEXT, "vision_config": _FLEXIBLE}, model_class="Siglip2Model", batch=_pairs
    ),
    "siglip2_vision_model": Example(config=_FLEXIBLE, model_class="Siglip2VisionModel", batch=_padded_patches),
    "siglip2_text_model": Example(config=_TEXT, model_class="Siglip2TextModel", batch=_captions),
    # Given no token types, sdpa lets this decoder see the future, but only in a batch with no padding or packing.
    "paligemma": replace(_PALIGEMMA, reference="eager"),
    "gemma3": _language_model(_gemma3, _WINDOWS, _HEADLESS, image_token_index=127, mm_tokens_per_image=4),
    "idefics2": _language_model(
        _idefics, {"model_type": "mistral"}, _VISION, image_token_id=127, perceiver_config=_PERCEIVER
    ),
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
}
