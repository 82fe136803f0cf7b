"""Made-up clips of unequal length, as waveforms or spectrograms. `images.py` says what a form is."""

import math
from functools import partial

import torch

from sweep.steps import parameters

_SHARES = (0.5, 1.0, 0.75)  # each row's part of the longest clip
_FRAMES = 96
_SAMPLES_A_FRAME = 320
# These only turn audio into the codes that their decoder continues.
_PROMPTED_BY_AUDIO = ("csm", "higgs_audio_v2", "musicgen", "musicgen_melody")
_MASKS = ("input_features_mask", "feature_attention_mask", "input_values_mask", "padding_mask")
_BINS = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim", "input_size")
_OTHER_BINS = ("audio_embed_dim", "feature_size")


def audio_forms(model):
    names = parameters(model)
    if model.config.model_type in _PROMPTED_BY_AUDIO:
        return []
    for name, form in _FORMS.items():
        if name in names:
            return [partial(form, model)]
    forms = []
    if "input_values" in names:
        forms += [partial(_waveforms, model, channels) for channels in [(), (1,)]]
    for name in [name for name in ("input_features", "input_values") if name in names]:
        first_linear = next((module for module in model.modules() if isinstance(module, torch.nn.Linear)), None)
        for bins in _bins(_audio_config(model)), getattr(first_linear, "in_features", 1):
            forms += [partial(_spectrograms, model, name, bins, bins_first) for bins_first in (True, False)]
    return forms


def series_forms(model):
    """Time series, with or without a dimension for channels."""
    if "past_values" not in parameters(model):
        return []
    steps = min(getattr(model.config, "context_length", None) or _FRAMES, 512)
    return [partial(_series, shape) for shape in [(steps, getattr(model.config, "num_input_channels", 1)), (steps,)]]


def _series(shape, rows):
    return {"past_values": torch.randn(len(rows), *shape)}


def _audio_config(model):
    config = getattr(model, "thinker", model).config
    for name in ("audio_config", "asr_config", "encoder_config", "encoder", "acoustic_tokenizer_encoder_config"):
        config = getattr(config, name, None) or config
    return config


def _mask(length, rows):
    return (torch.arange(length) < torch.tensor([_SHARES[row] * length for row in rows])[:, None]).long()


def _with_mask(model, inputs, mask):
    names = parameters(model)
    # `attention_mask` is the text's, if there is text.
    candidates = _MASKS if "input_ids" in names else (*_MASKS, "attention_mask")
    if hasattr(model.config, "time_stride"):
        return inputs  # it cuts the spectrogram into patches, and takes no mask of frames
    if model.config.model_type.startswith("gemma"):
        mask = mask.bool()
    return {**inputs, **{name: mask for name in candidates if name in names}}


def _bins(config):
    bins = next((getattr(config, name) for name in (*_BINS, *_OTHER_BINS) if hasattr(config, name)), 128)
    return bins * getattr(config, "num_stacked_frames", 1)


def _spectrograms(model, name, bins, bins_first, rows):
    config = _audio_config(model)
    # Whisper's encoder, and those derived from it, take one length only.
    frames = 2 * getattr(config, "max_source_positions", _FRAMES // 2)
    frames = getattr(config, "max_length", None) or frames
    if hasattr(config, "n_window"):
        frames = 6 * config.n_window  # three chunks
    mask = _mask(frames, rows)
    features = torch.randn(len(rows), frames, bins) * mask[..., None]
    return _with_mask(model, {name: features.mT.contiguous() if bins_first else features}, mask)


def _waveforms(model, channels, rows):
    config = _audio_config(model)
    strides = [getattr(config, name, None) for name in ("conv_stride", "patch_sizes", "downsampling_ratios")]
    samples = 24 * math.prod(next(filter(None, strides), [_SAMPLES_A_FRAME]))
    mask = _mask(samples, rows)
    waves = (torch.randn(len(rows), samples) * mask).view(len(rows), *channels, samples)
    return _with_mask(model, {"input_values": waves}, mask)


def _with_token_counts(model, rows):
    config = _audio_config(model)
    mask = _mask(_FRAMES, rows)
    features = torch.randn(len(rows), _FRAMES, _bins(config)) * mask[..., None]
    counts = mask.sum(-1) // config.time_reduction
    return {"audio_input_features": features, "audio_embed_sizes": counts, "audio_attention_mask": mask.bool()}


def _chunks(model, rows):
    config = _audio_config(model)
    lengths = _mask(_FRAMES, rows).sum(-1) * config.hop_length
    return {"input_features": torch.randn(len(rows), _bins(config), _FRAMES), "chunk_sample_lengths": lengths}


def _codes(model, rows):
    codes = torch.randint(4, 24, (len(rows), 8, _audio_config(model).n_mel_bins))
    return {"audio_input_ids": codes, "audio_input_ids_mask": _mask(8, rows)}


# By the argument that only this form has.
_FORMS = {"audio_embed_sizes": _with_token_counts, "chunk_sample_lengths": _chunks, "audio_input_ids": _codes}
