"""Tiny configs, with the features of the published checkpoints turned on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from spcore import Example

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_TINY: dict[str, Any] = {
    "vocab_size": 128,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {**_TINY, "num_key_value_heads": 2, "head_dim": 8}
_ALTERNATING = {**_GROUPED, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}
_GEMMA = {**_ALTERNATING, "query_pre_attn_scalar": 12}
# The queries' scale grows every 5 tokens, not every 8,192.
_LLAMA4 = {
    **_GROUPED,
    "intermediate_size": 32,
    "intermediate_size_mlp": 64,
    "num_local_experts": 4,
    "interleave_moe_layer_step": 2,
    "no_rope_layer_interval": 2,
    "attention_chunk_size": 6,
    "floor_scale": 5,
}
_LLAMA4_VISION = {
    "hidden_size": 32,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "image_size": 16,
    "patch_size": 4,
    "projector_input_dim": 24,
    "projector_output_dim": 24,
    "vision_output_dim": 24,
}
_GEMMA3N = {
    **_GROUPED,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 8,
    "laurel_rank": 4,
    "final_logit_softcapping": 3.0,
}


def _text_with_images(config: PreTrainedConfig, length: int) -> dict[str, Any]:
    """For Llama 4: two images in the first row, and one in the second."""
    import torch

    vision = config.vision_config
    size = int(vision.image_size // vision.patch_size * vision.pixel_shuffle_ratio) ** 2
    tokens = torch.randint(3, config.text_config.vocab_size // 2, (2, max(length, 2 * size + 9)))
    tokens[0, 1 : 1 + 2 * size] = tokens[1, 5 : 5 + size] = config.image_token_id
    return {
        "input_ids": tokens,
        "pixel_values": torch.randn(3, vision.num_channels, vision.image_size, vision.image_size),
        "labels": tokens.masked_fill(tokens == config.image_token_id, -100),
    }


examples = {
    "llama": Example(config=_GROUPED),
    "mistral": Example(config={**_GROUPED, "sliding_window": 6}),
    "qwen2": Example(config={**_ALTERNATING, "use_sliding_window": True}),
    "qwen3": Example(config=_GROUPED),
    "gemma": Example(config={**_GROUPED, "num_key_value_heads": 1}),
    # sdpa drops the soft cap
    "gemma2": Example(
        config={**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, reference="eager"
    ),
    "gemma3_text": Example(config=_GEMMA),
    "phi3": Example(config={**_GROUPED, "original_max_position_embeddings": 24, "rope_parameters": _LONGROPE}),
    "gpt_neox": Example(config=_TINY),
    "llama4_text": Example(config=_LLAMA4),
    "llama4": Example(
        config={"text_config": _LLAMA4, "vision_config": _LLAMA4_VISION, "image_token_index": 127},
        model_class="AutoModelForImageTextToText",
        batch=_text_with_images,
    ),
    "gemma3n_text": Example(config=_GEMMA3N),  # `gemma3n` has none, since its image tower needs timm
}
