"""`spcore plan`: its options."""

from __future__ import annotations

import gc
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spcore.cli.options import (
    MAX_LENGTH,
    MAX_RANKS,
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
from spcore.cli.output import print_json, progress
from spcore.cli.plan.job import Job, Mesh
from spcore.errors import SpcoreError

if TYPE_CHECKING:
    from spcore.cli.plan.predict import Predictor

_SIZE = re.compile(r"(?P<number>\d+(\.\d+)?)\s*((?P<prefix>[KMGT])(?P<unit>i?B)?)?", re.IGNORECASE)
_POWERS = {"K": 1, "M": 2, "G": 3, "T": 4}
_RESOLUTION = re.compile(r"(?P<width>[1-9]\d{0,4})(\s*x\s*(?P<height>[1-9]\d{0,4}))?", re.IGNORECASE)
_CHOSEN = ("ranks", "data_size", "ulysses_size")  # what a recommendation cannot be told
_MAX_LORA_RANK = 1 << 16
_RATE_RANGE = (1e-6, 1e9)


def _count(text: str, most: int = MAX_RANKS) -> Any:
    return typer.Option(min=1, max=most, help=text, show_default=False)


def _bandwidth(text: str) -> Any:
    return typer.Option(metavar="GB/S", help=f"For the estimate: a device's GB/s {text}.")


def plan(
    context: typer.Context,
    model: Model,
    ranks: Annotated[int, typer.Option(min=1, max=MAX_RANKS, help="The size of the group.")] = 8,
    length: Length = 32768,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="A device's, as in 80GiB. Without --devices, find the longest sequence."),
    ] = None,
    devices: Annotated[int | None, _count("Recommend a layout and options for this many devices.")] = None,
    data_size: Annotated[int, _count("How many groups there are, each with its own batch.")] = 1,
    tensor_size: Annotated[int, _count("The size of tensor parallelism. Implies --shard-weights.")] = 1,
    expert_size: Annotated[int, _count("The size of expert parallelism. Implies --shard-weights.")] = 1,
    shard_weights: Annotated[bool, typer.Option("--shard-weights", help="Use FSDP2 over all devices.")] = False,
    strategy: Strategy = "auto",
    ulysses_size: UlyssesSize = None,
    ranks_per_host: Annotated[int, typer.Option(min=1, help="How many consecutive ranks share a node.")] = 8,
    batch_size: Annotated[int, _count("Sequences in a group's batch.", MAX_LENGTH)] = 1,
    documents: Documents = 1,
    images: Annotated[int | None, _count("Images in each sequence.", MAX_LENGTH)] = None,
    video: Annotated[int | None, _count("Frames of video in each sequence.", MAX_LENGTH)] = None,
    resolution: Annotated[
        str | None, typer.Option(metavar="WxH", help="Of each image and frame, in pixels. Default: 448x448.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. Default: the config's.")] = None,
    master_weights: Annotated[
        bool, typer.Option("--master-weights", help="Keep the trained weights in float32, and compute in --dtype.")
    ] = False,
    lora: Annotated[int | None, _count("Train only LoRA adapters of this rank.", _MAX_LORA_RANK)] = None,
    optimizer_states: Annotated[
        int, typer.Option(min=0, help="Copies of the trained weights that the optimiser keeps: 2 for AdamW.")
    ] = 2,
    checkpointing: Checkpointing = False,
    tile_mlp: TileMlp = False,
    offload_activations: Offload = False,
    tflops: Annotated[float | None, typer.Option(help="For the estimate: a device's TFLOP/s.")] = None,
    memory_bandwidth: Annotated[float | None, _bandwidth("in its own memory")] = None,
    local_bandwidth: Annotated[float | None, _bandwidth("within a node")] = None,
    remote_bandwidth: Annotated[float | None, _bandwidth("to other nodes")] = None,
    host_bandwidth: Annotated[float | None, _bandwidth("to host memory")] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Plan for ranks on CPUs, not on accelerators.")] = False,
    tiny: Tiny = False,
    as_json: Json = False,
) -> None:
    """Predict a training step from the config alone, or recommend a layout for it.

    It gives the strategy, each rank's memory and traffic, and an estimate of the time. It needs no weights and no
    accelerator.
    """
    budget = None if memory is None else parse_size(memory)
    if devices is not None:
        _check_can_recommend(context, devices, budget, tensor_size)
        ranks = devices // tensor_size
    if resolution is not None and not (images or video):
        raise SpcoreError("--resolution is that of --images or --video. Give one of those too.")
    sides = None if resolution is None else _parse_resolution(resolution)
    rates = {
        **_rate("flops", "--tflops", tflops, 1e12),
        **_rate("memory_bytes", "--memory-bandwidth", memory_bandwidth, 1e9),
        **_rate("local_bytes", "--local-bandwidth", local_bandwidth, 1e9),
        **_rate("remote_bytes", "--remote-bandwidth", remote_bandwidth, 1e9),
        **_rate("host_bytes", "--host-bandwidth", host_bandwidth, 1e9),
    }
    mesh = Mesh(
        sequence=ranks,
        data=data_size,
        tensor=tensor_size,
        expert=expert_size,
        shard_weights=shard_weights,
        ranks_per_host=ranks_per_host,
    )

    with progress() as show:
        show("Importing torch and transformers")
        with _without_collections():
            from spcore.attention.planning.planner import ulysses_sizes
            from spcore.cli.media import Media
            from spcore.cli.models import find_source
            from spcore.cli.plan.predict import Predictor
            from spcore.cli.plan.report import print_result
            from spcore.cli.plan.timing import Hardware
            from spcore.cli.workload import Workload, config_dtype

        ulysses_sizes(strategy, ulysses_size, ranks)  # refuse bad options before the config is read
        show(f"Reading the config of {model}")
        source = find_source(model, tiny=tiny)
        media = Media(images or 0, video or 0, sides) if images or video else None
        workload = Workload(source, dtype or config_dtype(source), documents, batch_size=batch_size, media=media)
        job = Job(
            mesh=mesh,
            lora_rank=lora or 0,
            master_weights=master_weights and workload.dtype != "float32",
            optimizer_states=optimizer_states,
            checkpointing=checkpointing or offload_activations,
            tile_mlp=tile_mlp,
            offload_activations=offload_activations,
            strategy=strategy,
            ulysses_size=ulysses_size,
            # Otherwise every rank would hold all the images' features, and any router logits.
            gather_outputs=media is None and expert_size == 1,
            on_cpu=cpu,
        )
        predictor = Predictor(workload, Hardware.assumed(on_cpu=cpu, given=rates), show)
        result, explanation = _answer(predictor, job, length, budget, devices)
    if as_json:
        print_json(result)
    else:
        print_result(result, explanation)


def _answer(
    predictor: Predictor, job: Job, length: int, budget: int | None, devices: int | None
) -> tuple[dict[str, Any], str]:
    """The JSON, and the text that says how the towers are split."""
    from spcore.cli.plan.recommend import recommend
    from spcore.cli.plan.report import figures, training_command
    from spcore.cli.workload import is_language_model

    workload = predictor.workload
    verdict: dict[str, Any] = {}
    if budget is not None:
        module = predictor.module(job)
        if not is_language_model(module):
            raise SpcoreError(f"{type(module).__name__} is not a language model, so leave out --memory.")
        verdict["budget_bytes"] = budget
        if devices is None:
            verdict["longest"] = predictor.longest_length(job, budget, start=length)
        else:
            found = recommend(predictor, job, devices, budget, length)
            job = found.job
            command = training_command(workload, job, length, predictor.lora_targets(job)) if found.fits else None
            verdict.update(fits=found.fits, enough_devices=found.enough_devices, command=command)

    ranks = list(predictor.extremes(job, length).values())
    result = {
        "model": workload.source.name,
        "tiny": workload.source.is_tiny,
        "ranks": job.mesh.sequence,
        "length": length,
        "batch_size": workload.batch_size,
        "dtype": workload.dtype,
        "device": "cpu" if job.on_cpu else "accelerator",
        "lora_targets": predictor.lora_targets(job),
        **figures(ranks, tokens=length * workload.batch_size),
        **verdict,
    }
    return result, repr(ranks[0].simulation.plan)


def _check_can_recommend(context: typer.Context, devices: int, budget: int | None, tensor_size: int) -> None:
    if budget is None:
        raise SpcoreError("--devices needs the memory of each too. Add it, as in --memory 80GB.")
    for name in _CHOSEN:
        source = context.get_parameter_source(name)
        if source is not None and source.name != "DEFAULT":
            flag = "--" + name.replace("_", "-")
            raise SpcoreError(f"With --devices, the plan chooses {flag} itself. Leave out one of the two.")
    if devices % tensor_size:
        raise SpcoreError(f"--tensor-size {tensor_size} must divide --devices {devices}.")


@contextmanager
def _without_collections() -> Iterator[None]:
    """Imports make no garbage, and looking for it makes them slower."""
    if "torch" in sys.modules or not gc.isenabled():  # the process is some other program's
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _rate(name: str, flag: str, value: float | None, unit: float) -> dict[str, float]:
    """The entry for `Hardware`, if the option was given."""
    if value is None:
        return {}
    least, most = _RATE_RANGE
    if not least <= value <= most:  # nor is NaN
        raise SpcoreError(f"{flag} {value:g} is not a rate. Give a number from {least:g} to {most:g}.")
    return {name: value * unit}


def _parse_resolution(text: str) -> tuple[int, int]:
    match = _RESOLUTION.fullmatch(text.strip())
    if match is None:
        raise SpcoreError(f"--resolution {text!r} is not a width and a height in pixels. Write it as in 640x360.")
    return int(match["width"]), int(match["height"] or match["width"])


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
