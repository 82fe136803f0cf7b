"""What some types need before their default config gives a model that runs, and that has their usual layers."""

import transformers

from spcore.testing import example_model, shrink_config

_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_HEAD = {"head_dim": 128}
_TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
# Scales are stored divided by this. At its default, large weights put stock eager and stock sdpa 1% apart.
_MILD = {"initializer_range": 1.0}
_WINDOWED = {**_TINY, "num_key_value_heads": 2, "sliding_window": 6}

NO_LOSS_ON_TEXT = ("git",)
# The default config of these types lacks a kind of layer that checkpoints have, or does not run. Their examples have all.
_FROM_EXAMPLE = (
    *("bamba", "granitemoehybrid", "lfm2", "lfm2_moe", "recurrent_gemma", "zamba", "zamba2"),
    *("big_bird", "kolibri1_1", "minimax_m3_vl_text", "qwen4_exp", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"),
)
# Arguments of the full-size config.
_DEFAULTS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {**_EXPERTS, "first_k_dense_replace": 1},
    "dots1": {**_EXPERTS, "first_k_dense_replace": 1},
    "gemma4_text": {"num_kv_shared_layers": 12},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": {**_HEAD, "num_experts": 8, "moe_topk": 2},
    "ministral": _HEAD,
    "nemotron": {"num_key_value_heads": 8},
    "xmod": {"default_language": "en_XX"},
}
# Whole twins, where the layers depend on each other in a way of the type's own.
_TWINS = {
    "dory": {**_WINDOWED, "num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1, **_MILD},
    "reformer": {"vocab_size": 256, "hidden_size": 64, "axial_pos_embds": False, "is_decoder": True},
}


def twin_config(model_type):
    if model_type in _FROM_EXAMPLE:
        return example_model(model_type).config
    if model_type in _TWINS:
        return transformers.AutoConfig.for_model(model_type, **_TWINS[model_type])
    config = transformers.AutoConfig.for_model(model_type, **_DEFAULTS.get(model_type, {}))
    if hasattr(config, "is_decoder"):
        config.is_decoder = True
    return shrink_config(config)
