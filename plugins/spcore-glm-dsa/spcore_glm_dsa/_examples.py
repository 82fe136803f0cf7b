"""Tiny configs with the features of the published ones, and batches that have images of several sizes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from spcore import Example

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_SPARSE: dict[str, Any] = {
    "vocab_size": 128,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 10,
    "index_topk": 5,
    "index_head_dim": 8,
    "index_n_heads": 32,  # with few heads, the ReLU leaves ties, which stock breaks in no fixed way
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DEEPSEEK = {**_SPARSE, "first_k_dense_replace": 1}
_SHARED_INDICES = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
_DOTS = {
    **_SPARSE,
    "layer_types": ["indexed_attention", "sliding_attention"],
    "head_dim": 12,
    "shared_experts_intermediate_size": 16,
    "sliding_window": 6,
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 2,
    "swa_q_lora_rank": 20,
    "swa_kv_lora_rank": 12,
    "swa_head_dim": 12,
    "swa_qk_nope_head_dim": 6,
    "swa_v_head_dim": 8,
}
_HY = {**_SPARSE, **_SHARED_INDICES}
_HY_WITH_IMAGES = {
    **_HY,
    "qk_rope_head_dim": 6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 1]},
}
_MISTRAL = {
    **_SPARSE,
    "num_hidden_layers": 4,
    "first_k_dense_replace": 3,
    "no_rope_layers": [1, 0, 1, 0],
    "kv_source_layers": [0, 1, 0, 1],
    "indexer_types": ["full", "full", "full", "shared"],
}
_GLM_NEXT = {
    **_SPARSE,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "full_attention"],  # which each version renames as it likes
    "indexer_types": ["full", "full", "shared"],
    "mlp_layer_types": ["dense", "dense", "sparse"],
    "qk_rope_head_dim": 0,
    "index_topk": 6,
    "index_kpool": 3,
    "linear_num_heads": 3,
    "linear_head_dim": 8,
    "hc_sinkhorn_iters": 3,
}

_VISION = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
_BLOCKS = {**_VISION, "num_hidden_layers": 2, "num_attention_heads": 4}
_DOTS_VISION = {
    **_BLOCKS,
    "pyramid_num_routed": [-1, 4],
    "moe_intermediate_size": 16,
    "adapter_in_dim": 32,
    "adapter_out_dim": 48,
}
_DOTS_AUDIO = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "feature_size": 16,
    "downsample_hidden_size": 4,
    "adapter_input_size": 32,
    "adapter_out_dim": 48,
}
_HY_VISION = {**_BLOCKS, "out_hidden_size": 48, "max_image_size": 32}
_GLM_VISION = {**_VISION, "depth": 2, "num_heads": 4, "out_hidden_size": 48, "projection_intermediate_size": 32}
_PIXTRAL = {**_BLOCKS, "model_type": "pixtral", "head_dim": 8, "image_size": 32}

# Height and width, in merged patches, of the images in each row.
_ROWS = (((2, 3), (4, 3)), ((2, 2), (1, 2)))
_SIZES = [size for row in _ROWS for size in row]


def _text(config: PreTrainedConfig, length: int, line_ends: int = 0) -> dict[str, Any]:
    """Tokens with a placeholder for each merged patch, and `line_ends` more after each line of patches."""
    import torch

    counts = [[height * (width + line_ends) for height, width in row] for row in _ROWS]
    length = max(length, *(sum(row) + len(row) + 4 for row in counts))
    tokens = torch.randint(3, config.text_config.vocab_size // 2, (len(_ROWS), length))
    for number, row in enumerate(counts):
        start = number + 1
        for count in row:
            tokens[number, start : start + count] = config.image_token_id
            start += count + 1
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens == config.image_token_id, -100)}


def _patches(config: PreTrainedConfig) -> dict[str, Any]:
    import torch

    vision = config.vision_config
    merge = vision.spatial_merge_size
    grids = torch.tensor([[1, height * merge, width * merge] for height, width in _SIZES])
    values_per_patch = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
    return {"pixel_values": torch.randn(int(grids.prod(-1).sum()), values_per_patch), "image_grid_thw": grids}


def _grid_batch(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    return {**_text(config, length), **_patches(config)}


def _hy_batch(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    text = _text(config, length, line_ends=1)
    return {**text, **_patches(config), "mm_token_type_ids": (text["input_ids"] == config.image_token_id).int()}


def _pixtral_batch(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    import torch

    sizes = torch.tensor(_SIZES) * config.spatial_merge_size * config.vision_config.patch_size
    pixels = torch.randn(len(sizes), 3, *sizes.amax(0).tolist())
    return {**_text(config, length), "pixel_values": pixels, "image_sizes": sizes}


def _with_images(batch: Any, text: dict[str, Any], vision: dict[str, Any], **more: Any) -> Example:
    config = {"text_config": text, "vision_config": vision, "image_token_id": 126, **more}
    return Example(config=config, model_class="AutoModelForImageTextToText", batch=batch)


examples = {
    "glm_moe_dsa": Example(config={**_DEEPSEEK, **_SHARED_INDICES}),
    "deepseek_v32": Example(config=_DEEPSEEK),
    "axk2": Example(config=_SPARSE),
    "dots3_note_text": Example(config=_DOTS),
    "dots3_note": _with_images(_grid_batch, _DOTS, _DOTS_VISION, audio_config=_DOTS_AUDIO, audio_token_id=125),
    "hy_v4": Example(config=_HY),
    "hy_v4_vl": _with_images(_hy_batch, _HY_WITH_IMAGES, _HY_VISION),
    "mistral_large4": _with_images(_pixtral_batch, _MISTRAL, _PIXTRAL),
    "glm5_next": _with_images(_grid_batch, _GLM_NEXT, _GLM_VISION),
}
