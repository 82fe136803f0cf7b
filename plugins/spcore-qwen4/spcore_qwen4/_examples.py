"""Tiny configs, in which a query picks 2 groups of 3 tokens, and the n-gram hashes collide."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import spcore_qwen2vl

from spcore import Example

_TEXT: dict[str, Any] = {
    "vocab_size": 128,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 32,  # with few heads, the ReLU leaves ties, which stock breaks in no fixed way
    "indexer_kv_heads": 1,
    "indexer_head_dim": 12,
    "indexer_budget": 6,
    "indexer_compress_ratio": 3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DENSE = {**_TEXT, "intermediate_size": 64}
_EXPERTS_AND_NGRAMS = {
    **_TEXT,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "ple_layer_ids": [1],
    "ple_embed_dim": 16,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 2,
}


def _with_vision(text: dict[str, Any]) -> Example:
    """Qwen3-VL's example, with this decoder, and without the deepstack features that Qwen4 lacks."""
    base = spcore_qwen2vl.examples["qwen3_vl"]
    vision = {name: value for name, value in base.config["vision_config"].items() if "deepstack" not in name}
    return replace(base, config={**base.config, "text_config": text, "vision_config": vision})


examples = {
    "qwen4_text": Example(config=_DENSE),
    "qwen4_moe_text": Example(config=_EXPERTS_AND_NGRAMS),
    "qwen4_exp_text": Example(config=_EXPERTS_AND_NGRAMS),
    "qwen4": _with_vision(_DENSE),
    "qwen4_moe": _with_vision(_EXPERTS_AND_NGRAMS),
    "qwen4_exp": _with_vision(_EXPERTS_AND_NGRAMS),
}
