"""The arguments and options that several commands take, and their bounds."""

from typing import Annotated

import typer

# With two tokens, the loss does not depend on the queries or keys, so their gradients are only rounding noise.
MIN_CHECK_LENGTH = 3
MAX_LENGTH = 1 << 25
MAX_RANKS = 1024

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub name (owner/name), a folder, or a type such as llama, made tiny.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

Strategy = Annotated[str, typer.Option(help="auto, ulysses, ring or hybrid.")]
UlyssesSize = Annotated[int | None, typer.Option(min=1, help="Ranks in each Ulysses block of hybrid.")]
Backend = Annotated[str | None, typer.Option(help="The kernel plugin to force, or portable.")]

Length = Annotated[int, typer.Option(min=2, max=MAX_LENGTH, help="Tokens in the sequence.")]
Documents = Annotated[int, typer.Option(min=1, help="Pack the sequence with this many documents of equal length.")]
Checkpointing = Annotated[bool, typer.Option("--checkpointing", help="Use gradient checkpointing.")]
TileMlp = Annotated[bool, typer.Option("--tile-mlp", help="Run the MLPs in chunks of tokens.")]
Offload = Annotated[
    bool, typer.Option("--offload-activations", help="Keep checkpoints in host memory. Implies --checkpointing.")
]
Tiny = Annotated[bool, typer.Option("--tiny", help="Shrink the checkpoint's config.")]
