"""`spcore bench`."""

from __future__ import annotations

import importlib.util
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from spcore.cli import workload
from spcore.cli.bench.chart import draw_bars
from spcore.cli.output import Json, Model, explained, print_json, print_table, progress, say
from spcore.cli.workload import Workload, size_text
from spcore.errors import SpcoreError

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def bench(
    model: Model,
    ranks: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Local ranks to start. Default: 2, or torchrun's.")
    ] = None,
    length: workload.Length = 4096,
    strategy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="stock, auto, ulysses, ring or hybrid. Repeatable. Default: all that differ."
        ),
    ] = None,
    documents: workload.Documents = 1,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps for each strategy; the median is reported.")] = 3,
    device: Annotated[str | None, typer.Option(help="Default: the accelerator, if there is one.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="float32, bfloat16 or float16. Default: the config's, but float32 on cpu.")
    ] = None,
    checkpointing: workload.Checkpointing = False,
    tile_mlp: workload.TileMlp = False,
    offload_activations: workload.Offload = False,
    backend: Annotated[str | None, typer.Option(help="The kernel plugin to force, or portable.")] = None,
    tiny: workload.Tiny = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the results: .png, .svg or .pdf.")] = None,
    as_json: Json = False,
) -> None:
    """Time a training step under each strategy, and as stock.

    The weights are random. Under torchrun it uses the ranks that torchrun started. The exit status is 1 if no
    strategy could run.
    """
    launched = "TORCHELASTIC_RUN_ID" in os.environ
    world = int(os.environ["WORLD_SIZE"]) if launched else ranks or 2
    leader = not launched or os.environ["RANK"] == "0"
    if ranks not in (None, world):
        raise SpcoreError(f"torchrun started {world} ranks, not {ranks}. Leave out --ranks.")
    if plot is not None and leader:
        _check_plot(plot)
    with progress() if leader else nullcontext(lambda stage: None) as show:
        show("Importing torch and transformers")
        from spcore.cli import limits
        from spcore.cli.bench import timing
        from spcore.cli.check.inputs import example_length
        from spcore.cli.check.run import check_options
        from spcore.cli.models import find_source
        from spcore.model.discovery.detect import detect

        device = device or timing.default_device()
        names = list(dict.fromkeys(strategy or timing.distinct_strategies(world)))
        for name in names:
            checked = "auto" if name == "stock" else name
            check_options(world, device, {"strategy": checked, "ulysses_size": None, "backend": backend})
        if not launched and names != ["stock"]:
            limits.require_ranks(world)
        show(f"Reading the config of {model}")
        source = find_source(model, tiny=tiny)
        dtype = dtype or ("float32" if device == "cpu" else workload.config_dtype(source))
        work = Workload(source, dtype, documents, checkpointing or offload_activations)
        skeleton = work.model("meta")
        detect(skeleton)
        limits.require_bench(
            skeleton,
            length if workload.takes_any_length(skeleton) else example_length(skeleton, length),
            documents=documents,
            steps=steps,
            checkpointing=work.checkpointing,
            device=device,
            ranks=world,
            hosts=int(os.environ.get("GROUP_WORLD_SIZE", world)) if launched else 1,
        )
        options = {"backend": backend, "tile_mlp": tile_mlp, "offload_activations": offload_activations}
        job = timing.Job(work, work.batch(skeleton, length), device, steps, options)
        runs = timing.run_launched(job, names, show) if launched else timing.run_local(job, names, world, show)
    result: dict[str, Any] = {"model": model, "tiny": source.checkpoint is None, "ranks": world, "length": length}
    result.update(dtype=dtype, device=device, runs=runs)
    if leader:
        (print_json if as_json else _print_result)(result)
        if plot is not None:
            with explained(f"Cannot write {plot}", "Name another file."):
                _draw(result, plot)
    if all("error" in run for run in runs):
        raise typer.Exit(1)


def _check_plot(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise SpcoreError("--plot needs matplotlib. Install it: pip install matplotlib.")
    if path.suffix.lower() not in _PLOT_SUFFIXES or not path.parent.is_dir() or path.is_dir():
        raise SpcoreError(f"Cannot draw to {path}. Name a {', '.join(_PLOT_SUFFIXES)} file in a folder that exists.")


def _print_result(result: dict[str, Any]) -> None:
    say(f"{workload.title(result)}: a training step in {result['dtype']} on {result['device']}\n")
    finished = [run for run in result["runs"] if "error" not in run]
    stock = next((run["seconds"] for run in finished if run["strategy"] == "stock"), None)
    rows = (
        (
            run["strategy"] + (f" ({', '.join(run['chosen'])})" if run["strategy"] == "auto" and run["chosen"] else ""),
            run["ranks"],
            f"{run['seconds']:.3f} s",
            f"{run['tokens_per_second']:,.0f}",
            f"{stock / run['seconds']:.2f}x" if stock else "",
            size_text(run["memory_bytes"]),
            size_text(run["sent_bytes"]),
        )
        for run in finished
    )
    print_table(("Strategy", "Ranks", "Step", "Tokens/s", "Speed", "Memory growth a rank", "Sent a rank"), rows)
    for run in result["runs"]:
        if "error" in run:
            say(f"{run['strategy']} did not finish: {run['error']}", style="red")


def _draw(result: dict[str, Any], path: Path) -> None:
    def bars(key: str, unit: int) -> dict[str, dict[str, float | str]]:
        label = f"{workload.title(result)}, {result['length']:,} tokens, {result['ranks']} ranks on {result['device']}"
        return {label: {run["strategy"]: run[key] / unit if key in run else "failed" for run in result["runs"]}}

    draw_bars(
        {"Tokens a second": bars("tokens_per_second", 1), "MiB of growth a rank": bars("memory_bytes", 2**20)}, path
    )
