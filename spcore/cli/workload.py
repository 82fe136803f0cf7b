"""The training step that `spcore plan` predicts and `spcore bench` measures."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from spcore.cli.media import Media, add_media
from spcore.cli.models import Source
from spcore.cli.output import explained
from spcore.errors import SpcoreError
from spcore.nested import map_tensors
from spcore.testing.examples import build_model, example_batch
from spcore.testing.families import enable_checkpointing

DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Workload:
    """A model and its batches. No weights are read: they are random, and the same in every process.

    Attributes:
        source: The model's config and class.
        dtype: The weights' dtype, one of `DTYPES`.
        documents: How many documents are packed into the sequence.
        checkpointing: Whether the model uses activation checkpointing.
        batch_size: How many sequences a batch has.
        media: The images and the video in each sequence.
    """

    source: Source
    dtype: str
    documents: int = 1
    checkpointing: bool = False
    batch_size: int = 1
    media: Media | None = None

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise SpcoreError(f"Unknown dtype {self.dtype!r}. Choose from {', '.join(DTYPES)}.")
        if self.media is not None and self.documents > 1:
            raise SpcoreError("--images and --video are planned for one document. Leave out --documents.")

    @property
    def item_bytes(self) -> int:
        return getattr(torch, self.dtype).itemsize

    def model(self, device: str) -> PreTrainedModel:
        torch.manual_seed(0)
        with explained(f"Cannot build {self.source.name} on {device}", "Check its config, or pass --tiny."):
            with torch.device(device):
                model = build_model(self.source.model_class, self.source.config, dtype=getattr(torch, self.dtype))
            if self.checkpointing:
                enable_checkpointing(model)
        return model.train(self.checkpointing)  # checkpointing needs training mode; otherwise dropout is left out

    def batch(self, model: PreTrainedModel, length: int) -> dict[str, Any]:
        """Random tokens for a language model; its plugin's example for any other. On the CPU."""
        if self.documents > 1 and (model.config.is_encoder_decoder or not is_language_model(model)):
            raise SpcoreError(f"{type(model).__name__} does not take packed text. Leave out --documents.")
        if is_language_model(model):
            batch = self._text_batch(model, length)
            return batch if self.media is None else add_media(model, batch, self.media, getattr(torch, self.dtype))
        if self.batch_size > 1 or self.media is not None:
            raise SpcoreError(
                f"{type(model).__name__} is not a language model, and gets its plugin's example batch. "
                "Leave out --batch-size, --images and --video."
            )
        with explained(f"Cannot make up a batch for {type(model).__name__}", "Name a language model."):
            batch = example_batch(model, length)
        return map_tensors(batch, lambda tensor: tensor.to(model.dtype) if tensor.is_floating_point() else tensor)

    def _text_batch(self, model: PreTrainedModel, length: int) -> dict[str, Any]:
        if self.documents > length // 2:
            raise SpcoreError(f"{length} tokens do not make {self.documents} documents of two. Ask for fewer.")
        # The placeholders for images come last in a vocabulary, so draw from its first half.
        words = max(model.config.get_text_config().vocab_size // 2, 1)
        tokens = torch.randint(words, (self.batch_size, length), generator=torch.Generator().manual_seed(0))
        batch = {"input_ids": tokens, "labels": tokens}
        if self.documents > 1:
            batch["position_ids"] = _packed_positions(length, self.documents).repeat(self.batch_size, 1)
        return batch


def _packed_positions(length: int, documents: int) -> Tensor:
    """`[1, length]`. Where the length does not divide evenly, the first documents are one token longer."""
    size, spare_tokens = divmod(length, documents)
    longer = torch.arange(size + 1).repeat(spare_tokens)
    shorter = torch.arange(size).repeat(documents - spare_tokens)
    return torch.cat([longer, shorter])[None]


def is_language_model(model: PreTrainedModel) -> bool:
    """Whether it runs on text alone and predicts tokens, so that a sequence of any length makes a training step."""
    return model.main_input_name == "input_ids" and model.get_output_embeddings() is not None


def config_dtype(source: Source) -> str:
    """The dtype that the config names, if it is one of `DTYPES`, and otherwise float32."""
    name = str(getattr(source.config, "dtype", None)).removeprefix("torch.")
    return name if name in DTYPES else "float32"
