"""Batches of three rows, each with text and media of every modality that the model takes.

Nothing says which form of a modality a model wants, so the forms that its arguments suggest are tried on the stock
model until one runs. With three rows of unequal length, two ranks meet in the middle of one.
"""

import itertools
from dataclasses import dataclass, field

import torch
from torch.nn.utils.rnn import pad_sequence

from sweep.audio import audio_forms, series_forms
from sweep.extras import add_extras
from sweep.images import image_forms, video_forms
from sweep.placeholders import marker, placeholder_id, token_count
from sweep.steps import called_part, outputs_of, parameters

ROWS = (0, 1, 2)
_WORD_IDS = range(4, 24)  # some vocabularies are an alphabet
_WORDS = (9, 23, 14)
_TARGET_WORDS = (11, 6, 8)
_TOKEN_TYPES = {"image": 1, "video": 2, "audio": 3}
_FORMS = {"image": image_forms, "video": video_forms, "audio": audio_forms, "series": series_forms}


@dataclass
class Inputs:
    """What one model is checked on.

    Attributes:
        batches: Padded on the right, with labels if the model has a loss. There are two if it cannot take images and
            video together.
        prompt: The first batch as `generate` takes it.
        signals: For each modality, the argument that holds it.
    """

    batches: list[dict]
    prompt: dict
    signals: dict[str, str]


@dataclass
class _Media:
    """One modality's arguments, and for each row the lengths of its runs of placeholders."""

    modality: str
    inputs: dict
    placeholder: int | None = None
    runs: list[list[int]] = field(default_factory=list)


def inputs_for(model):
    """The inputs for a stock model. They are the same in every process."""
    torch.manual_seed(1)
    has_placeholders = "input_ids" in parameters(model)
    options = {}
    for modality, forms_of in _FORMS.items():
        if forms := forms_of(model):
            options[modality] = _media_options(model, modality, forms, has_placeholders)
    try:
        found = [_first_that_runs(model, options.values())]
    except Exception:
        if not {"image", "video"} <= set(options):
            raise
        videos = options.pop("video")
        found = [_first_that_runs(model, options.values()), _first_that_runs(model, [videos])]

    batches = [batch for batch, _ in found]
    signals = {"text": "input_ids"} if "input_ids" in batches[0] else {}
    signals.update({part.modality: next(iter(part.inputs)) for _, media in found for part in media})
    if not signals:
        raise ValueError("it takes no text, image, audio or time series")
    return Inputs(batches, _prompt(model, found[0][1]), signals)


def _media_options(model, modality, forms, has_placeholders):
    placeholder = placeholder_id(model, modality) if has_placeholders else None
    if placeholder is None:
        return [_Media(modality, form(ROWS)) for form in _that_build(forms)]
    errors = []
    for form in forms:
        try:
            counts = [token_count(model, modality, form([row])) for row in ROWS]
        except Exception as error:
            errors.append(error)
            continue
        inputs = form(ROWS)
        options = [_Media(modality, inputs, placeholder, [[count] for count in counts])]
        if modality == "video":
            # Text may part a video's two frames, and the frames may pass for images.
            frames = [[count // 2, count - count // 2] for count in counts]
            options += [_Media(modality, inputs, id_, frames) for id_ in (placeholder, placeholder_id(model, "image"))]
        return options
    raise errors[0]


def _that_build(forms):
    for form in forms:
        try:
            form(ROWS)
        except AttributeError:  # the config lacks a field that this form needs
            continue
        yield form


@torch.no_grad()
def _first_that_runs(model, options):
    for has_labels in (True, False):
        errors = []
        for media in itertools.product(*options):
            batch = _batch(model, media, "right")
            try:
                if has_labels:
                    batch |= _targets(model, batch, media)
                elif "decoder_input_ids" in parameters(model):
                    batch |= _decoder_inputs(model)
                outputs_of(model, batch)
            except Exception as error:
                errors.append(error)
            else:
                return batch, media
    raise errors[0]


def _prompt(model, media):
    return _batch(model, media, "right" if model.config.is_encoder_decoder else "left")


def is_word(ids):
    """Not padding, a placeholder or a marker."""
    return (ids >= _WORD_IDS.start) & (ids < _WORD_IDS.stop)


def _words(count, seed):
    return torch.randint(_WORD_IDS.start, _WORD_IDS.stop, (count,), generator=torch.Generator().manual_seed(seed))


def _batch(model, media, side):
    names = parameters(model)
    batch = {name: value for part in media for name, value in part.inputs.items()}
    # A speech model's encoder takes audio or text, and not both.
    is_speech = model.config.is_encoder_decoder and [part.modality for part in media] == ["audio"]
    ignores_text = is_speech or model.config.model_type == "pp_formulanet"
    if "input_ids" in names and not ignores_text:
        rows = [_row(model, media, row) for row in ROWS]
        padding = marker(called_part(model).config, "pad_token_id") or 0
        tokens = pad_sequence(rows, batch_first=True, padding_value=padding, padding_side=side)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side)
        batch |= {"input_ids": tokens, "attention_mask": mask}
        token_types = torch.zeros_like(tokens)
        for part in media:
            if part.placeholder is not None:
                token_types[tokens == part.placeholder] = _TOKEN_TYPES[part.modality]
        if token_types.any():
            batch |= {name: token_types for name in ("mm_token_type_ids", "token_type_ids") if name in names}
    return add_extras(model, batch, media)


def _row(model, media, row):
    config = called_part(model).config
    words = _words(_WORDS[row], row).tolist()
    tokens = words[: row + 1]
    for part in media:
        signal = "audio" if part.modality == "audio" else "vision"
        start, end = (
            marker(config, f"{part.modality}_{edge}_token_id", f"{signal}_{edge}_token_id") or words[0]
            for edge in ("start", "end")
        )
        for length in part.runs[row] if part.runs else []:
            tokens += [start, *[part.placeholder] * length, end]
    return torch.tensor(tokens + words[row + 1 :])


def _decoder_inputs(model):
    rows = [_words(count, 10 + row) for row, count in enumerate(_TARGET_WORDS)]
    tokens = pad_sequence(rows, batch_first=True)
    mask = (tokens > 0).long()
    # A decoder of audio has several codes at each step.
    if model.config.model_type == "dia":
        tokens = torch.stack([tokens, tokens + 1], dim=-1)
    elif model.config.model_type.startswith("musicgen"):
        tokens = tokens.repeat_interleave(model.config.decoder.num_codebooks, dim=0)
    return {"decoder_input_ids": tokens, "decoder_attention_mask": mask}


def _targets(model, batch, media):
    """Labels, and with them whatever else the model needs for a loss."""
    if "labels" not in parameters(model):
        raise ValueError("the model takes no labels")
    class_name = type(model).__name__
    if class_name.endswith("Classification"):
        return {"labels": torch.tensor([0, 1, 0])}
    if class_name.endswith("CTC"):
        return {"labels": _words(6, 10).view(3, 2)}
    if model.config.is_encoder_decoder:
        inputs = _decoder_inputs(model)
        labels = inputs["decoder_input_ids"].roll(-1, 1).masked_fill(inputs["decoder_attention_mask"] == 0, -100)
        return {**inputs, "labels": labels}
    return {"labels": batch["input_ids"].masked_fill(~is_word(batch["input_ids"]), -100)}
