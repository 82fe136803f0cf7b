"""`spcore bench`: its options and its report."""

from __future__ import annotations

import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from spcore.cli.bench.chart import Bars, draw_bars
from spcore.cli.options import Backend, Checkpointing, Documents, Json, Length, Model, Offload, TileMlp, Tiny
from spcore.cli.output import explained, model_text, print_json, print_table, progress, say, size_text
from spcore.errors import SpcoreError

_DEFAULT_RANKS = 2
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class _World:
    """The ranks that the benchmark runs on.

    Attributes:
        ranks: How many there are.
        nodes: On how many nodes they run.
        by_torchrun: This process is one of them. Otherwise it starts them.
        reports: This process is the one that prints.
    """

    ranks: int
    nodes: int = 1
    by_torchrun: bool = False
    reports: bool = True


def bench(
    model: Model,
    ranks: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Local ranks to start. Default: 2, or torchrun's.")
    ] = None,
    length: Length = 4096,
    strategy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="stock, auto, ulysses, ring or hybrid. Repeatable. Default: all that differ."
        ),
    ] = None,
    documents: Documents = 1,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps for each strategy; the median is reported.")] = 3,
    device: Annotated[str | None, typer.Option(help="Default: the accelerator, if there is one.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="float32, bfloat16 or float16. Default: the config's, but float32 on cpu.")
    ] = None,
    checkpointing: Checkpointing = False,
    tile_mlp: TileMlp = False,
    offload_activations: Offload = False,
    backend: Backend = None,
    tiny: Tiny = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the results: .png, .svg or .pdf.")] = None,
    as_json: Json = False,
) -> None:
    """Time a training step under each strategy, and as stock.

    The weights are random. Under torchrun it uses the ranks that torchrun started. The exit status is 1 if no
    strategy could run.
    """
    world = _find_world(ranks)
    if plot is not None and world.reports:
        _require_plot(plot)
    with progress(silent=not world.reports) as show:
        show("Importing torch and transformers")
        from spcore.cli.bench.timing import Job, distinct_strategies, run_local, run_under_torchrun
        from spcore.cli.limits import require_bench, require_ranks
        from spcore.cli.models import example_length, find_source
        from spcore.cli.ranks import default_device, require_valid_options
        from spcore.cli.workload import Workload, config_dtype, is_language_model
        from spcore.model.discovery.detect import detect

        device = device or default_device()
        strategies = list(dict.fromkeys(strategy)) if strategy else distinct_strategies(world.ranks)
        for name in strategies:
            require_valid_options(world.ranks, device, strategy="auto" if name == "stock" else name, backend=backend)
        if not world.by_torchrun and strategies != ["stock"]:
            require_ranks(world.ranks)

        show(f"Reading the config of {model}")
        source = find_source(model, tiny=tiny)
        if not dtype:
            dtype = "float32" if device == "cpu" else config_dtype(source)
        workload = Workload(source, dtype, documents, checkpointing=checkpointing or offload_activations)
        skeleton = workload.model("meta")
        detect(skeleton)  # refuse an unknown model before any rank starts
        require_bench(
            skeleton,
            length if is_language_model(skeleton) else example_length(skeleton, length),
            documents=documents,
            steps=steps,
            checkpointing=workload.checkpointing,
            device=device,
            ranks=world.ranks,
            nodes=world.nodes,
        )

        options = {"backend": backend, "tile_mlp": tile_mlp, "offload_activations": offload_activations}
        job = Job(workload, workload.batch(skeleton, length), device, steps, options)
        if world.by_torchrun:
            runs = run_under_torchrun(job, strategies, show)
        else:
            runs = run_local(job, strategies, world.ranks, show)

    result = {
        "model": model,
        "tiny": source.is_tiny,
        "ranks": world.ranks,
        "length": length,
        "dtype": dtype,
        "device": device,
        "runs": runs,
    }
    if world.reports:
        if as_json:
            print_json(result)
        else:
            _print_result(result)
        if plot is not None:
            _draw(result, plot)
    if all("error" in run for run in runs):
        raise typer.Exit(1)


def _find_world(asked_ranks: int | None) -> _World:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return _World(asked_ranks or _DEFAULT_RANKS)
    ranks = int(os.environ["WORLD_SIZE"])
    if asked_ranks not in (None, ranks):
        raise SpcoreError(f"torchrun started {ranks} ranks, not {asked_ranks}. Leave out --ranks.")
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", ranks))
    return _World(ranks, nodes, by_torchrun=True, reports=os.environ["RANK"] == "0")


def _require_plot(path: Path) -> None:
    """Refuse before the benchmark runs, and not after."""
    if importlib.util.find_spec("matplotlib") is None:
        raise SpcoreError("--plot needs matplotlib. Install it: pip install matplotlib.")
    if path.suffix.lower() not in _PLOT_SUFFIXES or not path.parent.is_dir() or path.is_dir():
        raise SpcoreError(f"Cannot draw to {path}. Name a {', '.join(_PLOT_SUFFIXES)} file in a folder that exists.")


def _print_result(result: dict[str, Any]) -> None:
    say(f"{model_text(result['model'], result['tiny'])}: a training step in {result['dtype']} on {result['device']}\n")
    finished = {run["strategy"]: run for run in result["runs"] if "error" not in run}
    headers = ("Strategy", "Ranks", "Step", "Tokens/s", "Speed", "Memory growth a rank", "Sent a rank")
    print_table(headers, [_row(run, finished.get("stock")) for run in finished.values()])
    for run in result["runs"]:
        if "error" in run:
            say(f"{run['strategy']} did not finish: {run['error']}", style="red")


def _row(run: dict[str, Any], stock: dict[str, Any] | None) -> list[object]:
    label = run["strategy"]
    if label == "auto" and run["chosen"]:
        label += f" ({', '.join(run['chosen'])})"
    speed = "" if stock is None else f"{stock['seconds'] / run['seconds']:.2f}x"
    return [
        label,
        run["ranks"],
        f"{run['seconds']:.3f} s",
        f"{run['tokens_per_second']:,.0f}",
        speed,
        size_text(run["memory_bytes"]),
        size_text(run["sent_bytes"]),
    ]


def _draw(result: dict[str, Any], path: Path) -> None:
    model = model_text(result["model"], result["tiny"])
    label = f"{model}, {result['length']:,} tokens, {result['ranks']} ranks on {result['device']}"

    def bars(key: str, unit: int) -> Bars:
        return {label: {run["strategy"]: "failed" if "error" in run else run[key] / unit for run in result["runs"]}}

    panels = {"Tokens a second": bars("tokens_per_second", 1), "MiB of growth a rank": bars("memory_bytes", 2**20)}
    with explained(f"Cannot write {path}", "Name another file."):
        draw_bars(panels, path)
