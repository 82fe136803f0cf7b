"""Makes the batch for `spcore check`: with a checkpoint's own processor, or from a plugin's example."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor

# In transformers 5.17, the top-level name of this class demands torchvision.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from spcore.cli.models import Source
from spcore.cli.output import MIN_LENGTH, explained
from spcore.errors import SpcoreError
from spcore.model.patching.overrides import parameter_names
from spcore.testing.examples import example_batch

# Odd, so that no group of two or four divides them.
_TINY_LENGTH, _TEXT_LENGTH, _CAPTION_LENGTH = 65, 511, 63
_PROBE_LENGTH = 1 << 16  # far more than the positions of any model that takes captions
_LONGEST_EDGE = 512
_TILING_SWITCHES = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_TEXT = (
    "The ferry left the harbour at six, with forty passengers and a load of timber. Fog lay on the water until noon. "
    "When it lifted, the pilot saw that the current had carried them three miles east, so she turned towards the "
    "lighthouse and asked the engineer for more speed. They reached the island an hour late, and nobody complained. "
)


@dataclass(frozen=True)
class Inputs:
    """What the user asked for; None and empty stand for the defaults."""

    text: str | None
    pictures: Sequence[Image.Image]
    length: int | None
    full_images: bool
    new_tokens: int


def make_batch(source: Source, model: Any, inputs: Inputs) -> dict[str, Any]:
    """The keyword arguments of one training step. `model` may be on the meta device."""
    names, title = parameter_names(model.__class__), type(model).__name__
    if inputs.pictures and "pixel_values" not in names:
        raise SpcoreError(f"{title} takes no pictures. Leave out --image.")
    if inputs.text is not None and "input_ids" not in names:
        raise SpcoreError(f"{title} takes no text. Leave out --text.")
    if inputs.new_tokens and not model.can_generate():
        raise SpcoreError(f"{title} does not generate text. Leave out --generate.")
    if "input_ids" not in names and "pixel_values" not in names:
        raise SpcoreError(
            f"{title} takes neither text nor pictures. Pass it, with a batch, to spcore.testing.check_family."
        )
    if source.checkpoint is None:
        with explained(f"Cannot make up a batch for a tiny {title}", "Name a checkpoint, without --tiny."):
            batch = _random_batch(model, inputs)
    else:
        remedy = "Supply what its tokenizer or processor lacks, or pass --tiny."
        with explained(f"Cannot prepare the inputs of {source.name}", remedy):
            batch = _processed_batch(source.checkpoint, model, inputs)
    return {name: value for name, value in batch.items() if name != "labels" or "labels" in names}


def text_length(source: Source, model: Any, length: int) -> int:
    """How many tokens `--length` gives a row: 0 where there is no text, or it is cut to the model's positions."""
    if source.checkpoint is None:
        return example_length(model, length)
    names = parameter_names(model.__class__)
    return length if "input_ids" in names and "return_loss" not in names else 0


def example_length(model: Any, length: int) -> int:
    """The same for the model's example, without making a batch of that size."""
    if "input_ids" not in parameter_names(model.__class__):
        return 0
    probe = min(length, _PROBE_LENGTH)
    if probe < MIN_LENGTH:
        return 0
    with explained(f"Cannot make up a batch for {type(model).__name__}", "Name a checkpoint of a language model."):
        tokens = example_batch(model, probe).get("input_ids")
    return length if tokens is not None and tokens.shape[-1] > probe // 2 else 0


def _random_batch(model: Any, inputs: Inputs) -> dict[str, Any]:
    """A random model has no tokenizer or processor, so the user's bytes and pixels fill the example's tensors."""
    data = b"" if inputs.text is None else inputs.text.encode()
    batch = example_batch(model, _length(model, inputs, len(data) or _TINY_LENGTH))
    if batch.keys() == {"input_ids", "labels"}:
        batch = _plain_batch(model, batch["input_ids"])
    if data:
        tokens, high = batch["input_ids"], max(model.config.get_text_config().vocab_size // 2, 4)
        filled = torch.tensor(list(islice(cycle(data), tokens.numel()))).view_as(tokens) % (high - 3) + 3
        batch["input_ids"] = torch.where(torch.isin(tokens, _special_tokens(model.config)), tokens, filled)
        if "labels" in batch and batch["labels"].shape == tokens.shape:
            batch["labels"] = torch.where(batch["labels"] < 0, batch["labels"], batch["input_ids"])
    if inputs.pictures:
        if "pixel_values" not in batch:
            raise SpcoreError(
                f"No plugin has an example of {model.config.model_type} with pictures. Leave out --image."
            )
        batch["pixel_values"] = _filled(batch["pixel_values"], inputs.pictures)
    return batch


def _plain_batch(model: Any, tokens: Tensor) -> dict[str, Any]:
    """One row: given two, two ranks would take one each, and exchange nothing."""
    if "input_ids" in parameter_names(model.__class__):
        return _with_labels(model, {"input_ids": tokens[:1]})
    size = model.config.image_size
    shape = (1, model.config.num_channels, *((size, size) if isinstance(size, int) else size))
    return _with_labels(model, {"pixel_values": torch.randn(shape, generator=torch.Generator().manual_seed(0))})


def _filled(like: Tensor, pictures: Sequence[Image.Image]) -> Tensor:
    side = math.isqrt(like.numel() // (3 * len(pictures))) + 1
    pixels = np.stack([np.asarray(picture.resize((side, side))).transpose(2, 0, 1) for picture in pictures])
    return torch.from_numpy(pixels).flatten()[: like.numel()].view(like.shape).to(like.dtype) / 127.5 - 1


def _processed_batch(checkpoint: str, model: Any, inputs: Inputs) -> dict[str, Any]:
    names = parameter_names(model.__class__)
    if "pixel_values" not in names:
        tokens = _tokens(_tokenizer(checkpoint), model, inputs, _TEXT_LENGTH, special=True)
        return _with_labels(model, {"input_ids": torch.tensor([tokens])})
    is_contrastive = "return_loss" in names
    pictures = list(inputs.pictures) or [_sample_picture(seed) for seed in range(1 + is_contrastive)]
    pictures = pictures if inputs.full_images else list(map(_small, pictures))
    if "input_ids" in names and not is_contrastive:
        processor = _processor(checkpoint, model.config)
        _set_tiling(processor.image_processor, inputs)
        text = processor.tokenizer.decode(_tokens(processor.tokenizer, model, inputs, _CAPTION_LENGTH, special=False))
        prompt = _prompt(processor, text, len(pictures))
        return _with_labels(model, dict(processor(text=[prompt], images=[pictures], return_tensors="pt")))
    image_processor = AutoImageProcessor.from_pretrained(checkpoint, trust_remote_code=False)
    _set_tiling(image_processor, inputs)
    pixels = dict(image_processor(images=pictures, return_tensors="pt"))
    if not is_contrastive:
        return _with_labels(model, pixels)
    return {**pixels, **_captions(_tokenizer(checkpoint), model, inputs, len(pictures)), "return_loss": True}


def _tokenizer(checkpoint: str) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
    except ImportError:  # its own class wants a package such as sentencepiece, and tokenizer.json serves as well
        return transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint)


def _processor(checkpoint: str, config: Any) -> Any:
    try:
        return transformers.AutoProcessor.from_pretrained(checkpoint, trust_remote_code=False)
    except ImportError:  # its part for video wants torchvision, and pictures need neither
        whole = transformers.PROCESSOR_MAPPING[type(config)]
        parts = [part for part in whole.get_attributes() if part != "video_processor"]
        without_video: Any = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda cls: list(parts))})
        return without_video.from_pretrained(checkpoint)


def _set_tiling(image_processor: Any, inputs: Inputs) -> None:
    """A processor may cut one picture into seventeen, and a check on a CPU then takes many minutes."""
    for switch in () if inputs.full_images else _TILING_SWITCHES:
        if getattr(image_processor, switch, False):
            setattr(image_processor, switch, False)


def _captions(tokenizer: Any, model: Any, inputs: Inputs, count: int) -> Any:
    """One for each picture, each starting at another place in the text."""
    if inputs.length is not None:
        inputs = replace(inputs, length=min(inputs.length, _PROBE_LENGTH))  # the rest would be cut off
    tokens = _tokens(tokenizer, model, inputs, _CAPTION_LENGTH, special=False)
    starts = (index * len(tokens) // count for index in range(count))
    captions = [tokenizer.decode(tokens[start:] + tokens[:start]) for start in starts]
    length = _position_limit(model, inputs)
    return tokenizer(captions, padding="max_length", truncation=True, max_length=length, return_tensors="pt")


def _prompt(processor: Any, text: str, pictures: int) -> str:
    if not getattr(processor, "chat_template", None):
        return str(getattr(processor, "image_token", "")) * pictures + text
    content = [*({"type": "image"} for _ in range(pictures)), {"type": "text", "text": text}]
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


def _tokens(tokenizer: Any, model: Any, inputs: Inputs, default: int, *, special: bool) -> list[int]:
    """`--length` tokens; without it, the user's whole text or `default` tokens, as far as the model has positions."""
    text = inputs.text or _TEXT
    body = tokenizer(text, add_special_tokens=False)["input_ids"]
    if not body:
        raise SpcoreError("The checkpoint's tokenizer gives no tokens. Add its tokenizer files, or pass --tiny.")
    tokens = tokenizer(text)["input_ids"] if special else body
    length = _length(model, inputs, len(tokens) if inputs.text else default)
    return [*tokens, *islice(cycle(body), max(length - len(tokens), 0))][:length]


def _length(model: Any, inputs: Inputs, wanted: int) -> int:
    limit = _position_limit(model, inputs)
    return inputs.length or max(min(wanted, limit), MIN_LENGTH)


def _position_limit(model: Any, inputs: Inputs) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return (positions if isinstance(positions, int) and positions > 0 else 2**20) - inputs.new_tokens


def _with_labels(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
    """Where no labels fit, `run_step` makes a loss of all outputs."""
    if "input_ids" in batch and _predicts_tokens(model):
        tokens = batch["input_ids"]
        return {**batch, "labels": tokens.masked_fill(torch.isin(tokens, _special_tokens(model.config, "image")), -100)}
    if type(model).__name__.endswith("ForImageClassification") and model.config.num_labels > 1:
        single = model.config.problem_type in (None, "single_label_classification")
        return (
            {**batch, "labels": torch.arange(len(batch["pixel_values"])) % model.config.num_labels} if single else batch
        )
    return batch


def _predicts_tokens(model: Any) -> bool:
    return model.get_output_embeddings() is not None


def _special_tokens(config: Any, prefix: str = "") -> Tensor:
    settings = {**config.get_text_config().to_dict(), **config.to_dict()}
    named = (v for k, v in settings.items() if k.startswith(prefix) and k.endswith(("_token_id", "_token_index")))
    return torch.tensor([value for value in named if isinstance(value, int)], dtype=torch.long)


def _small(picture: Image.Image) -> Image.Image:
    picture = picture.copy()
    picture.thumbnail((_LONGEST_EDGE, _LONGEST_EDGE))
    # Processors guess which axis holds the channels, and take a side of 1 or 3 pixels for it.
    return picture if min(picture.size) > 3 else ImageOps.expand(picture, 2, "white")


def _sample_picture(seed: int) -> Image.Image:
    colours = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((448, 336), Image.Resampling.BICUBIC)
