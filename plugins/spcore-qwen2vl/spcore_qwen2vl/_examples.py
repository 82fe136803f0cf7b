"""Tiny configs, and a batch that has images of three sizes and a video."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from spcore import Example

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_TEXT = {
    "vocab_size": 128,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_TOKENS = {"vision_start_token_id": 124, "vision_end_token_id": 125, "image_token_id": 126, "video_token_id": 127}
_BLOCKS = {"depth": 2, "num_heads": 4, "patch_size": 4}
_VISION = {**_BLOCKS, "hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 48}
_DEEPSTACK = {**_VISION, "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}

# Frames, height and width, in merged patches, of what each row holds.
_ROWS = ((("image", (1, 2, 3)), ("image", (1, 4, 3))), (("video", (2, 2, 2)), ("image", (1, 1, 2))))


def _batch(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    import torch

    placeholders = [_placeholders(config, media) for media in _ROWS]
    length = max(length, max(len(row) for row in placeholders) + 4)
    tokens = torch.randint(3, config.text_config.vocab_size // 2, (len(_ROWS), length))
    for number, row in enumerate(placeholders):
        start = number + 1
        tokens[number, start : start + len(row)] = torch.tensor(row)
    token_types = (tokens == config.image_token_id) + 2 * (tokens == config.video_token_id)
    labels = tokens.masked_fill(token_types > 0, -100)
    batch = {"input_ids": tokens, "mm_token_type_ids": token_types, "labels": labels}

    vision = config.vision_config
    values_per_patch = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    for kind, name in (("image", "pixel_values"), ("video", "pixel_values_videos")):
        grids = torch.tensor(_grids(kind, vision.spatial_merge_size))
        batch[f"{kind}_grid_thw"] = grids
        batch[name] = torch.randn(int(grids.prod(-1).sum()), values_per_patch)
    return batch


def _placeholders(config: PreTrainedConfig, media: Iterable[tuple[str, tuple[int, int, int]]]) -> list[int]:
    """The tokens that stand for one row's images and videos, with their markers."""
    row: list[int] = []
    for kind, (frames, height, width) in media:
        # From Qwen3-VL on, each frame has its own pair of markers.
        spans = 1 if config.model_type in ("qwen2_vl", "qwen2_5_vl") else frames
        span = [getattr(config, f"{kind}_token_id")] * (frames * height * width // spans)
        row += [config.vision_start_token_id, *span, config.vision_end_token_id] * spans
    return row


def _grids(wanted: str, merge: int) -> list[list[int]]:
    """Frames, height and width, in patches, of all images or of all videos."""
    grids = []
    for media in _ROWS:
        for kind, (frames, height, width) in media:
            if kind == wanted:
                grids.append([frames, height * merge, width * merge])
    return grids


def _example(text: dict[str, Any], vision: dict[str, Any]) -> Example:
    config = {**_TOKENS, "text_config": text, "vision_config": vision}
    return Example(config=config, model_class="AutoModelForImageTextToText", batch=_batch)


examples = {
    "qwen2_vl": _example(_TEXT, {**_BLOCKS, "embed_dim": 32, "hidden_size": 48, "mlp_ratio": 2}),
    "qwen2_5_vl": _example(_TEXT, {**_VISION, "window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": _example({**_TEXT, "head_dim": 8}, _DEEPSTACK),
    "qwen3_vl_moe": _example({**_TEXT, **_EXPERTS, "head_dim": 8}, _DEEPSTACK),
}
