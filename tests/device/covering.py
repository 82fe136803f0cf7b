"""A model type of every bundled plugin, chosen so that each kind of attention and of token mixer occurs."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from spcore.host import catalog
from spcore.testing import enlarge_weights, example_model, shrink_config

DECODERS = (
    "mistral",  # a window
    "gemma2",  # capped scores
    "gpt_oss",  # sinks and experts
    "deepseek_v3",  # latent attention
    "mpt",  # ALiBi
    "qwen3_next",  # the delta rule
    "nemotron_h",  # a state space
    "glm_moe_dsa",  # sparse attention
    "deepseek_v4",  # compressed attention, and several residual streams
    "qwen4_text",  # sparse attention over pooled keys
    "minimax_m3_vl_text",  # sparse attention by blocks
    "gpt_neo",  # inline attention
    "olmo2",  # the generic plugin
)
VISION = ("qwen2_5_vl", "llava", "gemma3", "internvl")
AUDIO = (
    "gemma4_audio",  # attention in blocks
    "parakeet_ctc",  # relative positions, and a batch norm
)
LEARNED_BIAS = (
    "t5",  # by distance, and cross-attention
    "beit",  # by an index
)
COVERING = (*DECODERS, *VISION, *AUDIO, *LEARNED_BIAS)
OTHER_DECODERS = [
    model_type
    for model_type in catalog.PLUGINS
    if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and model_type not in (*DECODERS, *VISION)
]


def tiny_model(model_type):
    if model_type in catalog.PLUGINS:
        return example_model(model_type)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(shrink_config(transformers.AutoConfig.for_model(model_type)))
    enlarge_weights(model)
    return model
