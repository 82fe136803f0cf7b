"""Makes the batch for `spcore check`: with a checkpoint's own processor, or from a plugin's example."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from spcore.cli.check.preprocessors import load_feature_extractor, load_image_processor, load_processor, load_tokenizer
from spcore.cli.check.sound import Sound, made_up_sound
from spcore.cli.models import MAX_CAPTION_LENGTH, Source, example_length, takes
from spcore.cli.options import MIN_CHECK_LENGTH
from spcore.cli.output import explained
from spcore.errors import SpcoreError
from spcore.model.patching.arguments import parameter_names
from spcore.testing.examples import IGNORED_LABEL, example_batch, word_ids
from spcore.testing.speech import SOUND_ARGUMENTS, is_speech_model, with_targets, writes_text

# The default lengths are odd, so that no group of two or four divides them.
_TINY_LENGTH = 65
_TEXT_LENGTH = 511
_CAPTION_LENGTH = 63
_TARGET_LENGTH = 31  # of a decoder beside an encoder
_CTC_TARGETS_A_SECOND = 3  # CTC has no loss for more targets than frames
_DEFAULT_POSITIONS = 2**20  # for a config that gives no limit
_LONGEST_EDGE = 512
_TEXT = (
    "The ferry left the harbour at six, with forty passengers and a load of timber. Fog lay on the water until noon. "
    "When it lifted, the pilot saw that the current had carried them three miles east, so she turned towards the "
    "lighthouse and asked the engineer for more speed. They reached the island an hour late, and nobody complained. "
)


@dataclass(frozen=True)
class Inputs:
    """What the user asked for.

    Attributes:
        text: The content of `--text`, or None for the built-in text.
        images: Those of `--image`. Without any, a model that needs images gets made-up ones.
        length: `--length`, or None for the text's own.
        full_images: Images keep their size, and the processor may split them into crops.
        new_tokens: `--generate`. The model's positions must leave room for these.
        sound: That of `--audio`. Without it, a model that takes sound and no images gets a made-up one.
    """

    text: str | None
    images: Sequence[Image.Image]
    length: int | None
    full_images: bool
    new_tokens: int
    sound: Sound | None = None


def make_batch(source: Source, model: PreTrainedModel, inputs: Inputs) -> dict[str, Any]:
    """The keyword arguments of one training step. `model` may be on the meta device."""
    _require_accepted(model, inputs)
    if source.checkpoint is None:
        remedy = "Name a checkpoint, without --tiny."
        with explained(f"Cannot make up a batch for a tiny {type(model).__name__}", remedy):
            batch = _tiny_batch(model, inputs)
    else:
        remedy = "Supply what its tokenizer or processor lacks, or pass --tiny."
        with explained(f"Cannot prepare the inputs of {source.name}", remedy):
            batch = _checkpoint_batch(source.checkpoint, model, inputs)
    if not takes(model, "labels"):
        batch.pop("labels", None)
    return batch


def text_length(source: Source, model: PreTrainedModel, length: int) -> int:
    """How many tokens `--length` gives a sequence: 0 where there is no text, or it is cut to the model's positions."""
    if source.is_tiny:
        return example_length(model, length)
    return length if _takes_text(model) and not _is_contrastive(model) else 0


def _require_accepted(model: PreTrainedModel, inputs: Inputs) -> None:
    name = type(model).__name__
    takes_text = _takes_text(model)
    takes_images = takes(model, "pixel_values")
    if inputs.images and not takes_images:
        raise SpcoreError(f"{name} takes no images. Leave out --image.")
    if inputs.sound is not None and not _takes_sound(model):
        raise SpcoreError(f"{name} takes no sound. Leave out --audio.")
    if inputs.text is not None and not takes_text:
        raise SpcoreError(f"{name} takes no text. Leave out --text.")
    if inputs.new_tokens and not model.can_generate():
        raise SpcoreError(f"{name} does not generate text. Leave out --generate.")
    if inputs.new_tokens and is_speech_model(model) and not model.config.is_encoder_decoder:
        raise SpcoreError(f"{name} has no decoder that generates token by token. Leave out --generate.")
    if not takes_text and not takes_images and not _takes_sound(model):
        raise SpcoreError(
            f"{name} takes no text, images or sound. Pass it, with a batch, to spcore.testing.check_family."
        )


def _takes_text(model: PreTrainedModel) -> bool:
    """As its input, or as the transcript that it learns to write."""
    return takes(model, "input_ids") or (is_speech_model(model) and writes_text(model))


def _takes_sound(model: PreTrainedModel) -> bool:
    return any(_is_sound(name) for name in parameter_names(model.__class__))


def _is_sound(argument: str) -> bool:
    return argument.endswith(SOUND_ARGUMENTS) or argument == "audio_mel"


def _is_contrastive(model: PreTrainedModel) -> bool:
    """Whether it matches images with captions. Such a model takes `return_loss` in place of labels."""
    return takes(model, "return_loss")


def _tiny_batch(model: PreTrainedModel, inputs: Inputs) -> dict[str, Any]:
    """A tiny model has no tokenizer or processor, so the user's files fill the example's tensors as they are."""
    text_bytes = b"" if inputs.text is None else inputs.text.encode()
    batch = dict(example_batch(model, _choose_length(model, inputs, len(text_bytes) or _TINY_LENGTH)))
    if batch.keys() == {"input_ids", "labels"}:  # the default batch, which knows nothing of the model
        batch = _with_labels(model, _single_sample(model, batch["input_ids"]))
    if text_bytes:
        _fill_tokens(batch, text_bytes, model.config)
    if inputs.images:
        if "pixel_values" not in batch:
            raise SpcoreError(f"No plugin has an example of {model.config.model_type} with images. Leave out --image.")
        batch["pixel_values"] = _pixels_like(batch["pixel_values"], inputs.images)
    if inputs.sound is not None:
        name = next((name for name in batch if _is_sound(name)), None)
        if name is None:
            raise SpcoreError(f"No plugin has an example of {model.config.model_type} with sound. Leave out --audio.")
        batch[name] = torch.from_numpy(np.resize(inputs.sound.samples, batch[name].shape))
    return batch


def _single_sample(model: PreTrainedModel, tokens: Tensor) -> dict[str, Any]:
    """One sequence or one image: given two, two ranks would take one each, and exchange nothing."""
    if takes(model, "input_ids"):
        return {"input_ids": tokens[:1]}
    size = model.config.image_size
    height, width = (size, size) if isinstance(size, int) else size
    generator = torch.Generator().manual_seed(0)
    return {"pixel_values": torch.randn(1, model.config.num_channels, height, width, generator=generator)}


def _fill_tokens(batch: dict[str, Any], text_bytes: bytes, config: PreTrainedConfig) -> None:
    """Put one token for each byte in place of the batch's text. Special tokens and ignored labels stay."""
    name = next(name for name in ("input_ids", "decoder_input_ids", "labels") if name in batch)
    tokens = batch[name]
    words = word_ids(config)
    repeated = torch.tensor(_repeated(text_bytes, tokens.numel())).view_as(tokens)
    as_words = words.start + repeated % len(words)
    is_special = torch.isin(tokens, _special_tokens(config)) | (tokens == IGNORED_LABEL)
    batch[name] = torch.where(is_special, tokens, as_words)
    labels = batch.get("labels")
    if labels is not None and labels.shape == tokens.shape:
        batch["labels"] = torch.where(labels < 0, labels, batch[name])


def _pixels_like(like: Tensor, images: Sequence[Image.Image]) -> Tensor:
    """The images' pixels, scaled to [-1, 1], in a tensor of `like`'s shape, whatever that shape means to the model."""
    pixels_per_image = like.numel() // (3 * len(images))
    side = math.isqrt(pixels_per_image) + 1
    channels_first = [np.asarray(image.resize((side, side))).transpose(2, 0, 1) for image in images]
    values = torch.from_numpy(np.stack(channels_first)).flatten()[: like.numel()]
    return values.view(like.shape).to(like.dtype) / 127.5 - 1


def _checkpoint_batch(checkpoint: str, model: PreTrainedModel, inputs: Inputs) -> dict[str, Any]:
    if is_speech_model(model):
        return _speech_batch(checkpoint, model, inputs)
    if inputs.sound is not None or (_takes_sound(model) and not takes(model, "pixel_values")):
        return _prompt_with_sound(checkpoint, model, inputs)
    if not takes(model, "pixel_values"):
        tokens = _tokenize(load_tokenizer(checkpoint), model, inputs, _TEXT_LENGTH, special_tokens=True)
        return _with_labels(model, {"input_ids": torch.tensor([tokens])})

    images = _choose_images(model, inputs)
    if takes(model, "input_ids") and not _is_contrastive(model):
        processor = load_processor(checkpoint, model.config, crops=inputs.full_images)
        tokens = _tokenize(processor.tokenizer, model, inputs, _CAPTION_LENGTH, special_tokens=False)
        prompt = _prompt(processor, processor.tokenizer.decode(tokens), len(images))
        return _with_labels(model, dict(processor(text=[prompt], images=[images], return_tensors="pt")))

    image_processor = load_image_processor(checkpoint, crops=inputs.full_images)
    pixels = dict(image_processor(images=images, return_tensors="pt"))
    if _is_contrastive(model):
        captions = _captions(load_tokenizer(checkpoint), model, inputs, len(images))
        return {**pixels, **captions, "return_loss": True}
    return _with_labels(model, pixels)


def _speech_batch(checkpoint: str, model: PreTrainedModel, inputs: Inputs) -> dict[str, Any]:
    """The sound, and the text as its transcript."""
    sound = inputs.sound or made_up_sound()
    extractor = load_feature_extractor(checkpoint)
    rate = extractor.sampling_rate
    batch = dict(extractor(sound.at_rate(rate), sampling_rate=rate, return_tensors="pt"))
    if not writes_text(model):
        return batch
    has_decoder = model.config.is_encoder_decoder
    tokens = _tokenize(load_tokenizer(checkpoint), model, inputs, _TARGET_LENGTH, special_tokens=has_decoder)
    if not has_decoder:
        tokens = tokens[: math.ceil(sound.seconds * _CTC_TARGETS_A_SECOND)]
    return with_targets(model, batch, torch.tensor([tokens]))


def _prompt_with_sound(checkpoint: str, model: PreTrainedModel, inputs: Inputs) -> dict[str, Any]:
    """For a language model that listens. It gets images only if the user gave some."""
    processor = load_processor(checkpoint, model.config, crops=inputs.full_images)
    extractor = getattr(processor, "feature_extractor", None) or processor.audio_processor
    samples = (inputs.sound or made_up_sound()).at_rate(extractor.sampling_rate)
    images = {"images": [_choose_images(model, inputs)]} if inputs.images else {}
    tokens = _tokenize(processor.tokenizer, model, inputs, _CAPTION_LENGTH, special_tokens=False)
    # Chat templates differ in how they take a sound. All pass its placeholder on as text.
    text = str(getattr(processor, "audio_token", "")) + processor.tokenizer.decode(tokens)
    prompt = _prompt(processor, text, len(inputs.images)) if images else text
    return _with_labels(model, dict(processor(text=[prompt], audio=[samples], return_tensors="pt", **images)))


def _choose_images(model: PreTrainedModel, inputs: Inputs) -> list[Image.Image]:
    images = list(inputs.images)
    if not images:
        count = 2 if _is_contrastive(model) else 1  # a contrastive loss needs a wrong pair too
        images = [_random_image(seed) for seed in range(count)]
    if inputs.full_images:
        return images
    return [_downscaled(image) for image in images]


def _random_image(seed: int) -> Image.Image:
    colours = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((448, 336), Image.Resampling.BICUBIC)


def _downscaled(image: Image.Image) -> Image.Image:
    image = image.copy()
    image.thumbnail((_LONGEST_EDGE, _LONGEST_EDGE))
    if min(image.size) <= 3:
        # Processors guess which axis holds the channels, and take a side of 1 or 3 pixels for it.
        return ImageOps.expand(image, border=2, fill="white")
    return image


def _prompt(processor: ProcessorMixin, text: str, image_count: int) -> str:
    """The images' placeholders and then the text, as a user's turn if the checkpoint has a chat template."""
    if not getattr(processor, "chat_template", None):
        return str(getattr(processor, "image_token", "")) * image_count + text
    content = [{"type": "image"} for _ in range(image_count)]
    content.append({"type": "text", "text": text})
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


def _captions(tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel, inputs: Inputs, count: int) -> dict[str, Any]:
    """`count` tokenized captions, each starting at another place in the text."""
    if inputs.length is not None:
        inputs = replace(inputs, length=min(inputs.length, MAX_CAPTION_LENGTH))  # the rest would be cut off
    tokens = _tokenize(tokenizer, model, inputs, _CAPTION_LENGTH, special_tokens=False)
    captions = []
    for index in range(count):
        start = index * len(tokens) // count
        captions.append(tokenizer.decode(tokens[start:] + tokens[:start]))
    length = _longest_prompt(model, inputs)
    return dict(tokenizer(captions, padding="max_length", truncation=True, max_length=length, return_tensors="pt"))


def _tokenize(
    tokenizer: PreTrainedTokenizerBase,
    model: PreTrainedModel,
    inputs: Inputs,
    default_length: int,
    *,
    special_tokens: bool,
) -> list[int]:
    """The text, cut or repeated to `--length`. Without that, the user's whole text, or `default_length` of ours."""
    text = inputs.text or _TEXT
    words = tokenizer(text, add_special_tokens=False)["input_ids"]
    if not words:
        raise SpcoreError("The checkpoint's tokenizer gives no tokens. Add its tokenizer files, or pass --tiny.")
    tokens = tokenizer(text)["input_ids"] if special_tokens else words
    length = _choose_length(model, inputs, len(tokens) if inputs.text else default_length)
    if length <= len(tokens):
        return tokens[:length]
    return tokens + _repeated(words, length - len(tokens))


def _repeated(values: Sequence[int], length: int) -> list[int]:
    return list(islice(cycle(values), length))


def _choose_length(model: PreTrainedModel, inputs: Inputs, natural_length: int) -> int:
    """`--length` as it is. Without it, `natural_length`, as far as the model has positions."""
    if inputs.length:
        return inputs.length
    return max(min(natural_length, _longest_prompt(model, inputs)), MIN_CHECK_LENGTH)


def _longest_prompt(model: PreTrainedModel, inputs: Inputs) -> int:
    config = model.config.get_text_config()
    positions = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    if not isinstance(positions, int) or positions <= 0:
        positions = _DEFAULT_POSITIONS
    return positions - inputs.new_tokens


def _with_labels(model: PreTrainedModel, batch: dict[str, Any]) -> dict[str, Any]:
    """Add labels for a language model or an image classifier. For any other, `run_step` makes a loss of all outputs."""
    if "input_ids" in batch and model.config.is_encoder_decoder and takes(model, "decoder_input_ids"):
        # Half as long, so that a mask or a bias that confuses the two sequences shows.
        tokens = batch["input_ids"]
        return with_targets(model, batch, tokens[:, -max(tokens.shape[1] // 2, MIN_CHECK_LENGTH) :].clone())
    if "input_ids" in batch and model.get_output_embeddings() is not None:
        tokens = batch["input_ids"]
        is_placeholder = torch.isin(tokens, _special_tokens(model.config, prefix=("image", "audio")))
        return {**batch, "labels": tokens.masked_fill(is_placeholder, IGNORED_LABEL)}
    if _picks_one_class(model):
        return {**batch, "labels": torch.arange(len(batch["pixel_values"])) % model.config.num_labels}
    return batch


def _picks_one_class(model: PreTrainedModel) -> bool:
    return (
        type(model).__name__.endswith("ForImageClassification")
        and model.config.num_labels > 1
        and model.config.problem_type in (None, "single_label_classification")
    )


def _special_tokens(config: PreTrainedConfig, prefix: str | tuple[str, ...] = "") -> Tensor:
    """The ids in the config's fields that start with `prefix` and name one token, such as `image_token_id`."""
    settings = {**config.get_text_config().to_dict(), **config.to_dict()}
    ids = []
    for name, value in settings.items():
        if name.startswith(prefix) and name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            ids.append(value)
    return torch.tensor(ids, dtype=torch.long)
