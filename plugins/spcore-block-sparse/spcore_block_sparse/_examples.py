"""Tiny configs whose indexers leave most keys out, and a batch that has two images and a video."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from spcore import Example

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_TINY: dict[str, Any] = {
    "vocab_size": 128,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MINIMAX = {
    **_TINY,
    "num_hidden_layers": 3,
    "sparse_attention_config": {"sparse_attention_freq": [0, 1, 1]},
    "mlp_layer_types": ["dense", "dense", "sparse"],
    "dense_intermediate_size": 48,
    "intermediate_size": 16,
    "shared_intermediate_size": 16,
    "num_local_experts": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_block_size": 3,
    "index_topk_blocks": 2,
}
_KOLIBRI = {
    **_TINY,
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "indexed_attention", "sliding_attention"] + ["indexed_attention"] * 2,
    # Layer 3 has keys of its own and the pool of layer 1. Layer 4 has those of layer 1 and a pool of its own.
    "kv_source_layers": [0, 1, 2, 3, 1],
    "index_layers": [1, 4],
    "sliding_window": 5,
    "mlp_only_layers": [0, 1, 2, 3],
    "mlp_only_intermediate_size": 48,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_experts": 4,
    "index_num_heads": 2,
    "index_topk": 2,
    "index_pool_size": 6,
    "index_compression": 2,
    "index_num_local_tokens": 2,
    "index_num_sink_tokens": 1,
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_MEDIA = {"image_token_index": 126, "video_token_index": 127, "projector_hidden_size": 24}


def _conversations(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    """An image in the first row; another, and a video of two frames, in the second."""
    import torch

    vision = config.vision_config
    merge = vision.spatial_merge_size
    image_grids = torch.tensor([[1, 2 * merge, 3 * merge], [1, 3 * merge, 3 * merge]])
    video_grids = torch.tensor([[2, 2 * merge, merge]])
    tokens = torch.randint(3, config.text_config.vocab_size // 2, (2, max(length, 20)))
    tokens[0, 2:8] = tokens[1, 1:10] = config.image_token_id
    tokens[1, 12:16] = config.video_token_id
    is_placeholder = (tokens == config.image_token_id) | (tokens == config.video_token_id)

    values_per_patch = vision.num_channels * vision.temporal_patch_size * vision.patch_size**2
    return {
        "input_ids": tokens,
        "labels": tokens.masked_fill(is_placeholder, -100),
        "pixel_values": torch.randn(int(image_grids.prod(-1).sum()), values_per_patch),
        "image_grid_thw": image_grids,
        "pixel_values_videos": torch.randn(int(video_grids.prod(-1).sum()), values_per_patch),
        "video_grid_thw": video_grids,
    }


examples = {
    "minimax_m3_vl_text": Example(config=_MINIMAX),
    "minimax_m3_vl": Example(
        config={**_MEDIA, "text_config": _MINIMAX, "vision_config": _VISION},
        model_class="AutoModelForImageTextToText",
        batch=_conversations,
    ),
    "kolibri1_1": Example(config=_KOLIBRI),
}
