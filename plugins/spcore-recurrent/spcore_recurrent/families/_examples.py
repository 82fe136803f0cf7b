"""Tiny models of the types that are known by name. Each has every kind of layer that its type has."""

from __future__ import annotations

from spcore import Example
from spcore_recurrent._examples import _TINY

_HEADS = {**_TINY, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}

_CONFIGS = {
    "minimax": {
        **_HEADS,
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "linear_attention", "linear_attention"],
        "block_size": 4,
        "intermediate_size": 16,
        "num_local_experts": 4,
    },
    "recurrent_gemma": {
        **_HEADS,
        "num_key_value_heads": 1,
        "block_types": ["recurrent", "attention"],
        "attention_window_size": 8,
        "intermediate_size": 64,
    },
    "rwkv": {**_TINY, "intermediate_size": 64, "rescale_every": 1},
    # The stock cache rounds the widths up to multiples of 64, and the layers do not.
    "xlstm": {**_TINY, "hidden_size": 128, "num_heads": 4, "chunk_size": 4, "ffn_proj_factor": 0.5},
    "zaya": {
        **_HEADS,
        "num_attention_heads": 6,
        "layer_types": ["hybrid", "hybrid_sliding"],
        "sliding_window": 8,
        "num_experts": 4,
        "moe_intermediate_size": 16,
        "router_hidden_size": 16,
    },
}
examples = {model_type: Example(config=config) for model_type, config in _CONFIGS.items()}
