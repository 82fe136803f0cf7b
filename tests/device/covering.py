"""A model type of every bundled plugin, chosen so that each kind of attention and of token mixer occurs."""

import torch
import transformers

from spcore.host import catalog
from spcore.testing import enlarge_weights, example_model, shrink_config

DECODERS = (
    "mistral",  # a window
    "gemma2",  # capped scores
    "gpt_oss",  # sinks and experts
    "deepseek_v3",  # latent attention
    "mpt",  # ALiBi
    "qwen3_next",  # the delta rule
    "glm_moe_dsa",  # sparse attention
    "olmo2",  # the generic plugin
)
VISION = ("qwen2_5_vl", "llava", "gemma3", "internvl")


def tiny_model(model_type):
    if model_type in catalog.PLUGINS:
        return example_model(model_type)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(shrink_config(transformers.AutoConfig.for_model(model_type)))
    enlarge_weights(model)
    return model
