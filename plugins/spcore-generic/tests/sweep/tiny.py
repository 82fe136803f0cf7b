"""A tiny model of any type, from its default config."""

import copy
import re

import torch
import transformers
from torch import nn

from spcore.testing import enlarge_weights, example_model, shrink_config
from sweep import settings
from sweep.kinds import CAUSAL, KINDS, classes

_MOST_PARAMETERS = 2 * 10**7
_VOCABULARY = 256
_FIRST_MARKER = 100
_RANDOM = r".*(drop(out)?|drop_path)(_(prob|p|rate|ratio))?|dropout_.*|apply_spec_augment|vae_std|pos_embed_rescale"


def kind_of(model_type):
    """The type's first kind, and "causal" only if it has no other."""
    return next(kind for kind in (*KINDS[1:], CAUSAL) if model_type in classes(kind))


def tiny_model(model_type, kind=None):
    """The stock model in training mode, with large weights and no dropout. It is the same in every process."""
    kind = kind or kind_of(model_type)
    config = tiny_config(model_type, kind)
    model_class = getattr(transformers, classes(kind)[model_type])
    with torch.device("meta"):
        size = _build(model_class, config, kind).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"{size:,} parameters remain")
    torch.manual_seed(0)
    model = _build(model_class, config, kind)
    enlarge_weights(model)
    _enliven_codecs(model)
    if kind != CAUSAL and model_type in settings.ILL_CONDITIONED:
        for parameter in model.parameters():
            parameter.data *= 0.5
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0  # not every rate is in the config
        if isinstance(getattr(module, "norm", None), nn.BatchNorm1d) and hasattr(module, "depthwise_conv"):
            _freeze(module.depthwise_conv.bias)  # the norm takes it out again, so its gradient is only rounding
    return model.train()


def _freeze(parameter):
    if parameter is not None:
        parameter.requires_grad_(False)


def weightless_model(model_type, kind):
    """The full-size model, on the meta device."""
    with torch.device("meta"):
        return _build(getattr(transformers, classes(kind)[model_type]), _default_config(model_type), kind)


@torch.no_grad()
def _enliven_codecs(model):
    """With a codebook of zeros, or small gains in its weight norms, a codec would give every signal the same code."""
    for name, tensor in (*model.named_buffers(), *model.named_parameters()):
        if name.endswith(("codebook.embed", "codebook.embed_sum")):
            tensor.copy_(nn.functional.normalize(torch.randn_like(tensor), dim=-1))
        elif name.endswith("weight.original0"):
            tensor.fill_(1.5)


def with_default_dropout(model):
    """A copy of a tiny model with the dropout and noise of its type's default config, or None if that has none."""
    tiny = model.config.to_dict()
    default = _default_config(model.config.model_type).to_dict()
    fields = _with_rates(tiny, default)
    if fields == tiny:
        return None
    config = type(model.config)(**fields)
    dropping = type(model)._from_config(config, **_attention(config))
    dropping.load_state_dict(model.state_dict())
    return dropping.train()


def _with_rates(tiny, default):
    fields = dict(tiny)
    for name, value in default.items():
        if isinstance(value, dict) and isinstance(tiny.get(name), dict):
            fields[name] = _with_rates(tiny[name], value)
        elif type(value) in (float, bool) and value > 0 and re.fullmatch(_RANDOM, str(name)):
            fields[name] = value
    return fields


def _build(model_class, config, kind):
    build = transformers.AutoModelForCausalLM.from_config if kind == CAUSAL else model_class._from_config
    return build(copy.deepcopy(config), **_attention(config))


def _attention(config):
    """sdpa drops a soft cap on the scores."""
    is_capped = any(value for name, value in _fields(config.to_dict()) if name == "attn_logit_softcapping")
    return {"attn_implementation": "eager"} if is_capped else {}


def _fields(config):
    for name, value in config.items():
        yield from _fields(value) if isinstance(value, dict) else [(name, value)]


def tiny_config(model_type, kind):
    if kind == CAUSAL:
        return _causal_config(model_type)
    if model_type in (*settings.FROM_EXAMPLE, *settings.MULTIMODAL_FROM_EXAMPLE):
        config = example_model(model_type).config
    else:
        config = shrink_config(_with_changes(_default_config(model_type), model_type))
    vocabulary = getattr(getattr(config, "text_config", config), "vocab_size", None) or _VOCABULARY
    fields = _shrink_further(config.to_dict(), vocabulary, ids={})
    return type(config)(**_merged(fields, settings.TINY.get(model_type, {})))


def _causal_config(model_type):
    if model_type in settings.FROM_EXAMPLE:
        return example_model(model_type).config
    if model_type in settings.WHOLE_CONFIGS:
        return transformers.AutoConfig.for_model(model_type, **settings.WHOLE_CONFIGS[model_type])
    config = _default_config(model_type)
    if hasattr(config, "is_decoder"):
        config.is_decoder = True
    return shrink_config(config)


def _default_config(model_type):
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings.DEFAULTS.get(model_type, {})))


def _with_changes(config, model_type):
    """The full-size config, with what `settings` changes in it and in its sub-configs."""
    fields = config.to_dict()
    changed = _merged(_with_defaults_of_parts(fields), settings.CHANGES.get(model_type, {}))
    return config if changed == fields else type(config)(**changed)


def _with_defaults_of_parts(fields):
    fields = dict(fields)
    for name, part in fields.items():
        if isinstance(part, dict) and "model_type" in part:
            part_type = part["model_type"]
            changes = {**settings.DEFAULTS.get(part_type, {}), **settings.CHANGES.get(part_type, {})}
            fields[name] = _merged(_with_defaults_of_parts(part), changes)
    return fields


def _merged(fields, changes):
    merged = dict(fields)
    for name, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(fields.get(name), dict)
        merged[name] = _merged(fields[name], value) if is_nested else copy.deepcopy(value)
    return merged


def _shrink_further(fields, vocabulary, ids):
    """Apply `settings.CEILINGS`, and move the markers that `shrink_config` does not know into the vocabulary."""
    tiny = {}
    first_marker = min(_FIRST_MARKER, vocabulary - 8)
    for name, value in fields.items():
        ceiling = next((most for pattern, most in settings.CEILINGS.items() if re.fullmatch(pattern, str(name))), None)
        if isinstance(value, dict):
            value = _shrink_further(value, vocabulary, ids)
        elif ceiling is not None:
            value = _capped(value, ceiling)
        elif type(value) is int and value >= vocabulary and str(name).endswith(("_id", "_token_index")):
            value = ids.setdefault(value, first_marker + len(ids))
        elif value is None and re.fullmatch(r"(image|video|audio)_token_(id|index)", str(name)):
            value = ids.setdefault(name.partition("_")[0], first_marker + len(ids))
        tiny[name] = value
    return tiny


def _capped(value, ceiling):
    if isinstance(value, list | tuple):
        return [_capped(item, ceiling) for item in value]
    if isinstance(value, bool):
        return value and bool(ceiling)
    return min(value, type(value)(ceiling)) if isinstance(value, int | float) else value
