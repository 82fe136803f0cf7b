"""Puts made-up images and video into a batch of text, in the form that a vision-language model's processor gives.

transformers has two such forms. With *grids*, an image of any size is a list of patches, and `image_grid_thw` has its
shape. Otherwise all images have the size that the model fixes. The example of the model's plugin shows the details.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from spcore.cli.models import takes
from spcore.cli.output import explained
from spcore.errors import SpcoreError
from spcore.testing.examples import IGNORED_LABEL, example_batch

DEFAULT_RESOLUTION = (448, 448)
_TEXT_BETWEEN = 2  # tokens before each image or frame, for its markers
_TOKEN_TYPES = {"image": 1, "video": 2}
PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}


@dataclass(frozen=True)
class Media:
    """What each sequence holds besides its text.

    Attributes:
        images: Their number.
        frames: Those of its one video.
        resolution: The width and height of each in pixels, if given.
    """

    images: int = 0
    frames: int = 0
    resolution: tuple[int, int] | None = None


@dataclass(frozen=True)
class _Placeholders:
    """`count` stretches of `tokens` tokens, which stand for images or for video."""

    kind: str
    count: int
    tokens: int


def media_tokens(model: PreTrainedModel, media: Media) -> int:
    """How many of a sequence's tokens the media take."""
    placeholders, _ = _make(model, _example(model), media, rows=1, dtype=torch.float32)
    return sum(part.count * (_TEXT_BETWEEN + part.tokens) for part in placeholders)


def add_media(model: PreTrainedModel, text: dict[str, Any], media: Media, dtype: torch.dtype) -> dict[str, Any]:
    """The media take the place of the first tokens. Their pixels are all one value, and take no memory."""
    tokens = text["input_ids"].clone()
    needed = media_tokens(model, media)
    if needed >= tokens.shape[1]:
        raise SpcoreError(
            f"The images and video take {needed:,} tokens, which leaves no text in --length {tokens.shape[1]}. "
            "Use a greater --length, or fewer or smaller images and frames."
        )

    example = _example(model)
    placeholders, batch = _make(model, example, media, len(tokens), dtype)
    token_types = torch.zeros_like(tokens)
    start = 0
    for part in placeholders:
        stride = _TEXT_BETWEEN + part.tokens
        stretch = slice(start, start + part.count * stride)
        shape = (part.count, stride)
        tokens[:, stretch].unflatten(1, shape)[..., _TEXT_BETWEEN:] = getattr(model.config, f"{part.kind}_token_id")
        token_types[:, stretch].unflatten(1, shape)[..., _TEXT_BETWEEN:] = _TOKEN_TYPES[part.kind]
        start = stretch.stop
    batch.update(input_ids=tokens, labels=tokens.masked_fill(token_types > 0, IGNORED_LABEL))
    batch.update({key: token_types for key in ("mm_token_type_ids", "token_type_ids") if key in example})
    if any(hasattr(module, "get_rope_index") for module in model.modules()):
        # The model would work out each frame's coordinates in Python, which takes long and changes no size.
        batch["position_ids"] = torch.arange(tokens.shape[1]).expand(3, len(tokens), -1)
    return batch


def _example(model: PreTrainedModel) -> dict[str, Any]:
    name = type(model).__name__
    remedy = "Leave out --images and --video."
    if not takes(model, "pixel_values"):
        raise SpcoreError(f"{name} takes no images or video. {remedy}")
    with explained(f"Cannot make up images for {name}", remedy):
        example = example_batch(model)
    if "pixel_values" not in example:
        raise SpcoreError(f"No installed plugin has an example of images for {name}. {remedy}")
    return example


def _make(
    model: PreTrainedModel, example: dict[str, Any], media: Media, rows: int, dtype: torch.dtype
) -> tuple[list[_Placeholders], dict[str, Any]]:
    """One sequence's placeholders, and the arguments that hold the media of all `rows`."""
    make = _with_grids if "image_grid_thw" in example else _of_fixed_size
    return make(model, example, media, rows, dtype)


def _with_grids(
    model: PreTrainedModel, example: dict[str, Any], media: Media, rows: int, dtype: torch.dtype
) -> tuple[list[_Placeholders], dict[str, Any]]:
    vision = model.config.vision_config
    merge = vision.spatial_merge_size
    # As in the processors, each side is rounded to whole tokens.
    width, height = (
        max(round(side / (vision.patch_size * merge)), 1) for side in media.resolution or DEFAULT_RESOLUTION
    )
    steps = -(-media.frames // vision.temporal_patch_size)

    placeholders = []
    batch = {}
    for kind, items, depth in ("image", media.images, 1), ("video", min(steps, 1), steps):
        if items == 0:
            continue
        placeholders.append(_Placeholders(kind, items * depth, height * width))
        grid = torch.tensor([depth, height * merge, width * merge])
        batch[f"{kind}_grid_thw"] = grid.expand(rows * items, -1)
        patches = rows * items * depth * height * width * merge**2
        batch[PIXELS[kind]] = _pixels((patches, example["pixel_values"].shape[1]), dtype)
    return placeholders, batch


def _of_fixed_size(
    model: PreTrainedModel, example: dict[str, Any], media: Media, rows: int, dtype: torch.dtype
) -> tuple[list[_Placeholders], dict[str, Any]]:
    """Each frame is an image here."""
    pixels = example["pixel_values"]
    image_shape = pixels.shape[-3:]
    if media.resolution is not None:
        raise SpcoreError(
            f"{type(model).__name__} takes images of {image_shape[2]}x{image_shape[1]} pixels. Leave out --resolution, "
            "and count each crop as one of the --images."
        )
    shown = int(pixels.flatten(-3).any(-1).sum())  # an image of zeros is padding
    tokens = int((example["input_ids"] == model.config.image_token_id).sum()) // shown
    count = media.images + media.frames
    leading = (rows, count) if pixels.ndim == 5 else (rows * count,)
    return [_Placeholders("image", count, tokens)], {"pixel_values": _pixels((*leading, *image_shape), dtype)}


def _pixels(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.ones((), dtype=dtype).expand(shape)
