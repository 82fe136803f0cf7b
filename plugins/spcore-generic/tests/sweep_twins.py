"""What some types need before their default config gives a model that runs, and that has their usual layers."""

import transformers

from spcore.testing import shrink_config

_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_HEAD = {"head_dim": 128}
_INDEXER = {
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
# Scales are stored divided by this. At its default, large weights put stock eager and stock sdpa 1% apart.
_MILD = {"initializer_range": 1.0}
_WINDOWED = {**_TINY, "num_key_value_heads": 2, "sliding_window": 6}

NO_LOSS_ON_TEXT = ("git",)
# Arguments of the full-size config.
_DEFAULTS = {
    "bamba": {"attn_layer_indices": [9]},
    "big_bird": {"attention_type": "original_full"},  # as a decoder must be: the sparse kind is not causal
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {**_EXPERTS, "first_k_dense_replace": 1},
    "dots1": {**_EXPERTS, "first_k_dense_replace": 1},
    "gemma4_text": {"num_kv_shared_layers": 12},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": {**_HEAD, "num_experts": 8, "moe_topk": 2},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "conv", "full_attention", "conv"]},
    "ministral": _HEAD,
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "xmod": {"default_language": "en_XX"},
}
# Whole twins, where the layers depend on each other in a way of the type's own.
_TWINS = {
    "dory": {**_WINDOWED, "num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1, **_MILD},
    "kolibri1_1": {
        **_WINDOWED,
        "num_hidden_layers": 5,
        "num_experts": 8,
        "moe_intermediate_size": 32,
        "index_num_heads": 2,
    },
    "reformer": {"vocab_size": 256, "hidden_size": 64, "axial_pos_embds": False, "is_decoder": True},
    "zamba": {**_TINY, "head_dim": 32, "num_hidden_layers": 8, "num_key_value_heads": 4},
}


def twin_config(model_type):
    if model_type in _TWINS:
        return transformers.AutoConfig.for_model(model_type, **_TWINS[model_type])
    config = transformers.AutoConfig.for_model(model_type, **_DEFAULTS.get(model_type, {}))
    if hasattr(config, "is_decoder"):
        config.is_decoder = True
    return shrink_config(config)
