"""`spcore plan`: its options and its report."""

from __future__ import annotations

import math
import re
from typing import Annotated, Any

import typer

from spcore.cli.options import (
    MAX_LENGTH,
    Checkpointing,
    Documents,
    Json,
    Length,
    Model,
    Offload,
    Strategy,
    TileMlp,
    Tiny,
    UlyssesSize,
)
from spcore.cli.output import model_text, print_json, print_table, progress, say, size_text
from spcore.cli.plan.search import PRECISION
from spcore.errors import SpcoreError

_SIZE = re.compile(r"(?P<number>\d+(\.\d+)?)\s*((?P<prefix>[KMGT])(?P<unit>i?B)?)?", re.IGNORECASE)
_POWERS = {"K": 1, "M": 2, "G": 3, "T": 4}


def plan(
    model: Model,
    ranks: Annotated[int, typer.Option(min=1, max=1024, help="The size of the group.")] = 8,
    length: Length = 32768,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Find the longest sequence that fits, as in 80GiB.")
    ] = None,
    strategy: Strategy = "auto",
    ulysses_size: UlyssesSize = None,
    ranks_per_host: Annotated[int, typer.Option(min=1, help="How many consecutive ranks share a node.")] = 8,
    documents: Documents = 1,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. Default: the config's.")] = None,
    checkpointing: Checkpointing = False,
    tile_mlp: TileMlp = False,
    offload_activations: Offload = False,
    optimizer_states: Annotated[
        int, typer.Option(min=0, help="Copies of the weights that the optimiser keeps: 2 for AdamW.")
    ] = 2,
    cpu: Annotated[bool, typer.Option("--cpu", help="Plan for ranks on CPUs, not on accelerators.")] = False,
    tiny: Tiny = False,
    as_json: Json = False,
) -> None:
    """Predict a training step from the config alone.

    It gives the strategy, and each rank's memory, traffic and balance. It needs no weights and no accelerator.
    """
    budget = None if memory is None else parse_size(memory)
    with progress() as show:
        show("Importing torch and transformers")
        from spcore.attention.planning.planner import ulysses_sizes
        from spcore.cli.models import find_source
        from spcore.cli.plan.predict import Predictor
        from spcore.cli.workload import Workload, config_dtype, is_language_model

        ulysses_sizes(strategy, ulysses_size, ranks)  # refuse bad options before the config is read
        options = {
            "strategy": strategy,
            "ulysses_size": ulysses_size,
            "tile_mlp": tile_mlp,
            "offload_activations": offload_activations,
        }

        show(f"Reading the config of {model}")
        source = find_source(model, tiny=tiny)
        dtype = dtype or config_dtype(source)
        predictor = Predictor(
            Workload(source, dtype, documents, checkpointing=checkpointing or offload_activations),
            ranks=ranks,
            ranks_per_node=ranks_per_host,
            on_cpu=cpu,
            optimizer_states=optimizer_states,
            options=options,
            show=show,
        )
        module = predictor.model.module
        if budget is not None and not is_language_model(module):
            raise SpcoreError(f"{type(module).__name__} is not a language model, so leave out --memory.")

        result = {
            "model": model,
            "tiny": source.is_tiny,
            "ranks": ranks,
            "length": length,
            "dtype": dtype,
            "device": "cpu" if cpu else "accelerator",
            **predictor.figures(length),
        }
        if budget is not None:
            result["budget_bytes"] = budget
            result["longest"] = predictor.longest_length(budget, start=length)
    if as_json:
        print_json(result)
    else:
        _print_result(result, repr(predictor.plan(length)))


def parse_size(text: str) -> int:
    """The bytes of `--memory`. A bare number is in GiB, and so is "G"; "GB" is a power of ten."""
    remedy = "Write it as in 80GiB, 24GB or 512MiB."
    match = _SIZE.fullmatch(text.strip())
    if match is None or float(match["number"]) == 0:
        raise SpcoreError(f"--memory {text!r} is not a size. {remedy}")
    base = 1000 if match["unit"] in ("B", "b") else 1024
    prefix = match["prefix"] or "G"
    size = float(match["number"]) * base ** _POWERS[prefix.upper()]
    if math.isinf(size):
        raise SpcoreError(f"--memory is more bytes than a float can count. {remedy}")
    return int(size)


def _print_result(result: dict[str, Any], explanation: str) -> None:
    where = "CPUs" if result["device"] == "cpu" else "accelerators"
    say(f"{model_text(result['model'], result['tiny'])}: a training step in {result['dtype']}, on {where}")
    say(re.sub(r" kernel \w+,", "", explanation))  # the simulation's kernel says nothing about a real run
    say()

    memory = result["memory_bytes"]
    sizes = {
        "Weights": memory["weights"],
        "Optimiser": memory["optimizer"],
        "Activations and gradients, at their peak": memory["step"],
        "Memory in all": memory["total"],
    }
    if result["offloaded_bytes"]:
        sizes["Offloaded to host memory"] = result["offloaded_bytes"]
    sizes["Sent in a step, besides the weights' gradients"] = result["sent_bytes"]
    print_table(("Each rank", ""), [(label, size_text(size)) for label, size in sizes.items()])
    if "longest" in result:
        say()
        say(_longest_text(result["longest"], size_text(result["budget_bytes"])))


def _longest_text(length: int, budget: str) -> str:
    if length == 0:
        return (
            f"No sequence fits {budget}: the weights, their gradients and the optimiser leave no room. "
            "Shard them with FSDP2 or DeepSpeed."
        )
    search_hit_its_limit = length * (1 + PRECISION) > MAX_LENGTH
    bound = "at least " if search_hit_its_limit else ""
    return f"The longest sequence that fits {budget}: {bound}{length:,} tokens."
