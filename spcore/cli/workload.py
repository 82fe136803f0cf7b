"""The training step that `spcore plan` predicts and `spcore bench` measures, and their common options."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spcore.cli.output import explained
from spcore.errors import SpcoreError

if TYPE_CHECKING:
    from spcore.cli.models import Source

DTYPES = ("float32", "bfloat16", "float16")
MAX_LENGTH = 1 << 25

Length = Annotated[int, typer.Option(min=2, max=MAX_LENGTH, help="Tokens in the sequence.")]
Documents = Annotated[int, typer.Option(min=1, help="Pack the sequence with this many documents of equal length.")]
Checkpointing = Annotated[bool, typer.Option("--checkpointing", help="Use gradient checkpointing.")]
TileMlp = Annotated[bool, typer.Option("--tile-mlp", help="Run the MLPs in tiles.")]
Offload = Annotated[
    bool, typer.Option("--offload-activations", help="Keep checkpoints in host memory. Implies --checkpointing.")
]
Tiny = Annotated[bool, typer.Option("--tiny", help="Shrink the checkpoint's config.")]


@dataclass(frozen=True)
class Workload:
    """No weights are read: they are random, and the same in every process."""

    source: Source
    dtype: str
    documents: int = 1
    checkpointing: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise SpcoreError(f"Unknown dtype {self.dtype!r}. Choose from {', '.join(DTYPES)}.")

    def model(self, device: str) -> Any:
        import torch
        import transformers

        from spcore.compat import transformers as compat
        from spcore.testing.families import enable_checkpointing

        torch.manual_seed(0)
        cls = getattr(transformers, self.source.model_class)
        build = compat.builder(cls)
        with explained(f"Cannot build {self.source.name} on {device}", "Check its config, or pass --tiny."):
            with torch.device(device):
                model = build(copy.deepcopy(self.source.config), dtype=getattr(torch, self.dtype))
            if self.checkpointing:
                enable_checkpointing(model)
        return model.train(self.checkpointing)  # checkpointing needs training mode; otherwise dropout is left out

    def batch(self, model: Any, length: int) -> dict[str, Any]:
        """One row of random tokens for a language model; its plugin's example for any other. On the host."""
        import torch

        from spcore.kit.lazy import map_tensors
        from spcore.testing.examples import example_batch

        if not takes_any_length(model):
            if self.documents > 1:
                raise SpcoreError(f"{type(model).__name__} does not take packed text. Leave out --documents.")
            with explained(f"Cannot make up a batch for {type(model).__name__}", "Name a language model."):
                batch = example_batch(model, length)
            return map_tensors(batch, lambda tensor: tensor.to(model.dtype) if tensor.is_floating_point() else tensor)
        if self.documents > length // 2:
            raise SpcoreError(f"{length} tokens do not make {self.documents} documents of two. Ask for fewer.")
        # The special tokens that stand for pictures come last in a vocabulary.
        words = max(model.config.get_text_config().vocab_size // 2, 1)
        tokens = torch.randint(words, (1, length), generator=torch.Generator().manual_seed(0))
        batch = {"input_ids": tokens, "labels": tokens}
        if self.documents > 1:
            size, longer = divmod(length, self.documents)  # the first documents take a spare token each
            parts = [torch.arange(size + 1).repeat(longer), torch.arange(size).repeat(self.documents - longer)]
            batch["position_ids"] = torch.cat(parts)[None]
        return batch


def takes_any_length(model: Any) -> bool:
    """Whether it is a language model, which runs on text alone."""
    return model.main_input_name == "input_ids" and model.get_output_embeddings() is not None


def config_dtype(source: Source) -> str:
    name = str(getattr(source.config, "dtype", None)).removeprefix("torch.")
    return name if name in DTYPES else "float32"


def title(result: dict[str, Any]) -> str:
    """A model type is always tiny, and its figures must not pass for a published model's."""
    return result["model"] + " (a tiny config)" * result["tiny"]


def size_text(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
