"""`spcore plan`."""

from __future__ import annotations

import functools
import math
import re
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any

import typer

from spcore.cli import workload
from spcore.cli.output import Json, Model, explained, is_out_of_memory, print_json, print_table, progress, say
from spcore.cli.workload import MAX_LENGTH, Workload, size_text
from spcore.errors import SpcoreError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(i?B)?)?", re.IGNORECASE)
_PRECISION = 0.02  # of the longest length
_MANY_DOCUMENTS = 4_000_000


def plan(
    model: Model,
    ranks: Annotated[int, typer.Option(min=1, max=1024, help="The size of the group.")] = 8,
    length: workload.Length = 32768,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Find the longest sequence that fits, as in 80GiB.")
    ] = None,
    strategy: Annotated[str, typer.Option(help="auto, ulysses, ring or hybrid.")] = "auto",
    ulysses_size: Annotated[int | None, typer.Option(min=1, help="Ranks in each Ulysses block of hybrid.")] = None,
    ranks_per_host: Annotated[int, typer.Option(min=1, help="How many consecutive ranks share a host.")] = 8,
    documents: workload.Documents = 1,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. Default: the config's.")] = None,
    checkpointing: workload.Checkpointing = False,
    tile_mlp: workload.TileMlp = False,
    offload_activations: workload.Offload = False,
    optimizer_states: Annotated[
        int, typer.Option(min=0, help="Copies of the weights that the optimiser keeps: 2 for AdamW.")
    ] = 2,
    cpu: Annotated[bool, typer.Option("--cpu", help="Plan for ranks on processors, not on accelerators.")] = False,
    tiny: workload.Tiny = False,
    as_json: Json = False,
) -> None:
    """Predict a training step from the config alone.

    It gives the strategy, and each rank's memory, traffic and balance. It needs no weights and no accelerator.
    """
    budget = None if memory is None else parse_size(memory)
    with progress() as show:
        show("Importing torch and transformers")
        from spcore.attention.planning.planner import ulysses_sizes
        from spcore.cli.limits import require_plan
        from spcore.cli.models import find_source
        from spcore.cli.plan.fake_tensors import ValuesNeeded, hollow
        from spcore.cli.plan.simulate import ImaginaryGroup, Rehearsal, rehearse

        ulysses_sizes(strategy, ulysses_size, ranks)
        show(f"Reading the config of {model}")
        source = find_source(model, tiny=tiny)
        work = Workload(source, dtype or workload.config_dtype(source), documents, checkpointing or offload_activations)
        network = hollow(work.model("meta"))
        if budget is not None and not workload.takes_any_length(network):
            raise SpcoreError(f"{type(network).__name__} is not a language model, so leave out --memory.")
        weights = sum(weight.numel() * weight.element_size() for weight in network.parameters())
        fixed = weights * (1 + optimizer_states)
        if fixed > sys.float_info.max:
            raise SpcoreError("--optimizer-states gives more bytes than a float can count. AdamW keeps 2.")
        options: dict[str, Any] = {"strategy": strategy, "ulysses_size": ulysses_size, "on_host": cpu}
        options.update(tile_mlp=tile_mlp, offload_activations=offload_activations)

        @functools.cache
        def step(tokens: int, rank: int) -> Rehearsal:
            if workload.takes_any_length(network):
                require_plan(tokens, min(documents, tokens // 2))  # `batch` refuses more documents than that
            batch = work.batch(network, tokens)
            wait = f", which takes minutes for {documents:,} documents" if documents > _MANY_DOCUMENTS else ""
            show(f"Rehearsing {tokens:,} tokens on rank {rank}{wait}")
            remedy = "Measure a real step with `spcore bench`."
            with explained(f"Cannot rehearse a step of {model}", remedy):
                try:
                    return rehearse(network, batch, ImaginaryGroup(rank, ranks, ranks_per_host), **options)
                except ValuesNeeded as error:
                    raise SpcoreError(
                        f"Cannot plan {model}: it reads the values of its activations, and a plan knows only their "
                        f"shapes. {remedy}"
                    ) from error
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    raise SpcoreError(
                        "The plan itself ran out of memory: its masks and tiles are real. "
                        "Use fewer --documents, or a shorter --length."
                    ) from error

        # These two hold the extremes of a causal layout, and of heads that are dealt unevenly.
        ends = [step(length, rank) for rank in sorted({0, ranks - 1})]
        peak = max(end.memory for end in ends)
        result: dict[str, Any] = {
            "model": model,
            "tiny": source.checkpoint is None,
            "ranks": ranks,
            "length": length,
            "dtype": work.dtype,
            "device": "cpu" if cpu else "accelerator",
            "towers": [_tower(tower) for tower in ends[0].plan.towers],
            "sent_bytes": max(end.plan.sent_bytes for end in ends),
            "memory_bytes": {"weights": weights, "optimizer": fixed - weights, "step": peak, "total": fixed + peak},
            "offloaded_bytes": max(end.offloaded for end in ends),
        }
        if budget is not None:
            fullest = 0 if ends[0].memory == peak else ranks - 1
            shortest = 2 * max(documents, ranks)
            found = longest(lambda tokens: fixed + step(tokens, fullest).memory, budget, length, shortest)
            result.update(budget_bytes=budget, longest=found)
    if as_json:
        print_json(result)
    else:
        _print_result(result, repr(ends[0].plan))


def parse_size(text: str) -> int:
    """A bare number is in GiB, and so is "G"; "GB" is a power of ten."""
    match = _SIZE.fullmatch(text.strip())
    if match is None or not float(match[1]):
        raise SpcoreError(f"--memory {text!r} is not a size. Write it as in 80GiB, 24GB or 512MiB.")
    base = 1000 if (match[3] or "").upper() == "B" else 1024
    size = float(match[1]) * base ** ("KMGT".index((match[2] or "G").upper()) + 1)
    if math.isinf(size):
        raise SpcoreError("--memory is more bytes than a float can count. Write it as in 80GiB, 24GB or 512MiB.")
    return int(size)


def longest(memory: Callable[[int], int], budget: int, start: int, shortest: int) -> int:
    """The greatest length whose `memory` is within `budget`, or 0. Memory is nearly linear, so few tries will do."""
    fits, fails = shortest - 1, MAX_LENGTH + 1
    tried: list[tuple[int, int]] = []
    length = max(start, shortest)
    while fails - fits > max(_PRECISION * fits, 1):
        used = memory(length)
        fits, fails = (length, fails) if used <= budget else (fits, length)
        before, used_before = tried[-1] if tried else (0, 0)
        tried.append((length, used))
        slope = (used - used_before) / (length - before)
        guess = length + (budget - used) / slope if slope > 0 else 0
        # Aim a little past the crossing, so that the next try closes the interval from its other side.
        guess = min(guess * (1 + _PRECISION / 3 * (1 if used <= budget else -1)), 64 * length)
        if fits < shortest and guess < shortest:
            guess = shortest
        elif not fits + 1 <= guess < fails or len(tried) > 8:
            guess = max(min((fits * fails) ** 0.5, 8 * length), fits + 1)
        length = int(guess)
    return fits if fits >= shortest else 0


def _tower(tower: Any) -> dict[str, Any]:
    kinds = dict.fromkeys(tower.layers.values())
    return {
        "name": tower.name,
        "tokens": list(tower.tokens),
        "attention": [
            {
                "layers": [index for index, other in tower.layers.items() if other == kind],
                **{name: value for name, value in asdict(kind).items() if name != "kernel"},
            }
            for kind in kinds
        ],
    }


def _print_result(result: dict[str, Any], layers: str) -> None:
    where = "processors" if result["device"] == "cpu" else "accelerators"
    say(f"{workload.title(result)}: a training step in {result['dtype']}, on {where}")
    say(re.sub(r" kernel \w+,", "", layers) + "\n")
    memory = result["memory_bytes"]
    rows = {
        "Weights": memory["weights"],
        "Optimiser": memory["optimizer"],
        "Activations and gradients, at their peak": memory["step"],
        "Memory in all": memory["total"],
        **({"Offloaded to the host": result["offloaded_bytes"]} if result["offloaded_bytes"] else {}),
        "Sent in a step, besides the weights' gradients": result["sent_bytes"],
    }
    print_table(("Each rank", ""), ((name, size_text(size)) for name, size in rows.items()))
    if result.get("longest"):
        bound = "at least " if result["longest"] * (1 + _PRECISION) > MAX_LENGTH else ""
        budget = size_text(result["budget_bytes"])
        say(f"\nThe longest sequence that fits {budget}: {bound}{result['longest']:,} tokens.")
    elif "longest" in result:
        say(
            f"\nNo sequence fits {size_text(result['budget_bytes'])}: the weights, their gradients and the optimiser "
            "leave no room. Shard them with FSDP2 or DeepSpeed."
        )
