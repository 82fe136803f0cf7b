"""Tiny models of the types that are recognised by their functions. Each has every kind of layer that its type has."""

from __future__ import annotations

from typing import Any

from spcore import Example

_TINY: dict[str, Any] = {
    "vocab_size": 128,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ATTENTION = {**_TINY, "intermediate_size": 64, "num_attention_heads": 6, "num_key_value_heads": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ONE_OF_EACH = ["linear_attention", "full_attention"]

_MAMBA = {**_TINY, "state_size": 4, "time_step_rank": 4}
_MAMBA2 = {
    **_ATTENTION,
    "mamba_n_heads": 4,
    "mamba_d_head": 24,
    "mamba_n_groups": 2,
    "mamba_d_state": 8,
    "mamba_chunk_size": 8,
}
_DELTA_NET = {
    **_ATTENTION,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
_KIMI = {
    **_ATTENTION,
    "num_key_value_heads": 6,
    "layer_types": _ONE_OF_EACH,
    "mlp_layer_types": ["dense", "sparse"],
    "num_experts": 4,
    "num_experts_per_token": 2,
    "num_expert_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 10,
    "linear_num_heads": 2,
    "linear_head_dim": 8,
}

_CONFIGS: dict[str, dict[str, Any]] = {
    # Mamba-1
    "mamba": _MAMBA,
    "falcon_mamba": _MAMBA,
    "jamba": {
        **_ATTENTION,
        "num_experts": 4,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "mamba_d_state": 4,
        "mamba_dt_rank": 4,
    },
    "zamba": {
        **_ATTENTION,
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],  # the two share their attention
        "mamba_d_state": 4,
        "mamba_dt_rank": 4,
    },
    # Mamba-2
    "mamba2": {**_TINY, "num_heads": 4, "head_dim": 24, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "bamba": {**_MAMBA2, "attn_layer_indices": [1]},
    "falcon_h1": {**_MAMBA2, "mamba_d_ssm": 96},
    "granitemoehybrid": {
        **_MAMBA2,
        "layer_types": _ONE_OF_EACH,
        "num_local_experts": 4,
        "shared_intermediate_size": 16,
    },
    "nemotron_h": {
        **_ATTENTION,
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "head_dim": 8,
        "mamba_num_heads": 6,
        "mamba_head_dim": 8,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 8,
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
    },
    "zamba2": {
        **_ATTENTION,
        "num_hidden_layers": 3,
        "num_key_value_heads": 6,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
        "use_shared_attention_adapter": True,
        "use_mem_rope": True,
        "adapter_rank": 4,
        "n_mamba_heads": 4,
        "mamba_d_state": 8,
        "chunk_size": 8,
    },
    # Delta rules
    "olmo_hybrid": {**_DELTA_NET, "layer_types": _ONE_OF_EACH},
    "lara_mini": {
        **_DELTA_NET,
        **_EXPERTS,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "sliding_attention", "full_attention"],
        "sliding_window": 6,
        "head_dim": 16,
        "shared_expert_intermediate_size": 16,
    },
    "kimi_linear": _KIMI,
    "bailing_hybrid": {**_KIMI, "head_dim": 8},
    # Short convolutions
    "lfm2": {**_ATTENTION, "layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "lfm2_moe": {**_ATTENTION, **_EXPERTS, "layer_types": ["full_attention", "conv"], "num_dense_layers": 1},
    "lfm3": {
        **_ATTENTION,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "sliding_attention", "full_attention"],
        "sliding_window": 6,
        "head_dim": 8,
    },
}
examples = {model_type: Example(config=config) for model_type, config in _CONFIGS.items()}
