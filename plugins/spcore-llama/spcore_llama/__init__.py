"""Dense decoders whose layers mix tokens only through transformers' attention interface."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import spcore
from spcore import Example, Tower
from spcore_llama.internlm2 import load_internlm2, refuse_internlm2

if TYPE_CHECKING:
    from torch import nn

__all__ = ["examples", "load_internlm2"]

_DECODER = Tower(tokenwise=("norm",))
_FAMILY = spcore.Family(
    {
        "LlamaModel": _DECODER,
        "MistralModel": _DECODER,
        "Qwen2Model": _DECODER,
        "Qwen3Model": _DECODER,
        "GemmaModel": _DECODER,
        "Gemma2Model": _DECODER,
        "Gemma3TextModel": _DECODER,
        "Phi3Model": _DECODER,
        "GPTNeoXModel": Tower(tokenwise=("final_layer_norm",)),
    }
)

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
}


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | spcore.Projector]:
    refuse_internlm2(model)
    return _FAMILY.detect(model)
