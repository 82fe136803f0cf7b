"""A training step and a short generation of any kind of model, with or without spcore."""

import inspect
import random
from collections.abc import Mapping

import numpy as np
import torch

from spcore.testing import Step

_NEW_TOKENS = 4


def called_part(model):
    """The module that training calls. An Omni model has no `forward`, and its thinker is trained."""
    return getattr(model, "thinker", model)


def parameters(model):
    """The names that `forward` takes."""
    return tuple(inspect.signature(type(called_part(model)).forward).parameters)[1:]


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def outputs_of(model, batch, seed=0):
    """The floating-point outputs by name, zeroed at padding, where they are unspecified."""
    seed_all(seed)  # some models add noise, or mask patches
    no_cache = {"use_cache": False} if "use_cache" in parameters(model) else {}
    output = called_part(model)(**batch, **no_cache)
    masks = [batch[name] for name in ("attention_mask", "decoder_attention_mask") if name in batch]
    return {name: _zero_padding(_without_bans(tensor), masks) for name, tensor in _named_tensors("output", output)}


def training_step(model, batch, seed=0):
    """Like `spcore.testing.run_step`, which needs a plugin's claim even on the stock model."""
    outputs = outputs_of(model.train(), batch, seed)
    if "output.loss" in outputs:
        loss = outputs["output.loss"].mean()
    else:
        loss = sum(_weighted_sum(tensor) for tensor in outputs.values())
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad(set_to_none=True)
    outputs |= {name: buffer for name, buffer in model.named_buffers() if name.endswith("running_var")}
    return Step({name: tensor.detach().clone() for name, tensor in outputs.items()}, gradients)


def generation(model, prompt):
    """The logits of greedy decoding."""
    seed_all(0)
    settings = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        settings["decoder_start_token_id"] = 1
    output = called_part(model.eval()).generate(
        **prompt, **settings, do_sample=False, num_beams=1, return_dict_in_generate=True, output_logits=True
    )
    return Step({"logits": _without_bans(torch.stack(output.logits))}, {})


def _named_tensors(name, value):
    if isinstance(value, torch.Tensor):
        if value.is_floating_point():
            yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_tensors(f"{name}.{key}", child)


def _without_bans(tensor):
    """A huge logit, which only bans a token, would drown every difference in the others."""
    return tensor.masked_fill(tensor.abs() > 1e30, -1)


def _zero_padding(tensor, masks):
    for mask in masks:
        if mask.ndim == 2 and tensor.ndim == 3 and tensor.shape[:2] == mask.shape:
            return tensor.masked_fill(mask[..., None] == 0, 0)
    return tensor


def _weighted_sum(tensor):
    """Each element gets another weight, so that a token in the wrong place changes the gradients."""
    weights = torch.arange(tensor.numel()).mul(0.7).sin()
    return (tensor.flatten().nan_to_num(0, 0, 0) * weights).sum()
