"""`spcore check`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from spcore.cli.check.files import read_image, read_text
from spcore.cli.output import MIN_LENGTH, Json, Model, print_json, print_table, progress, say

_WORST_SHOWN = 5


def check(
    model: Model,
    ranks: Annotated[int, typer.Option(min=1, max=64, help="How many local ranks to start.")] = 2,
    strategy: Annotated[str, typer.Option(help="auto, ulysses, ring or hybrid.")] = "auto",
    ulysses_size: Annotated[int | None, typer.Option(min=1, help="Ranks in each Ulysses block of hybrid.")] = None,
    length: Annotated[
        int | None, typer.Option(min=MIN_LENGTH, help="Text tokens in a row; text is cut or repeated.")
    ] = None,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="A UTF-8 file to take the text from.")] = None,
    image: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="A picture. Repeatable.")] = None,
    full_images: Annotated[
        bool, typer.Option("--full-images", help="Keep the pictures' size, and let the processor tile them.")
    ] = False,
    tiny: Annotated[bool, typer.Option("--tiny", help="Shrink the checkpoint's config; random weights.")] = False,
    generate: Annotated[int, typer.Option(min=0, metavar="N", help="Also compare N greedily generated tokens.")] = 0,
    device: Annotated[str, typer.Option(help="The type of device that the ranks use.")] = "cpu",
    backend: Annotated[str | None, typer.Option(help="The kernel plugin to force, or portable.")] = None,
    as_json: Json = False,
) -> None:
    """Compare a split model with the stock one, on local ranks.

    The exit status is 0 if the loss, the logits and every gradient match, 1 if they do not, and 2 if the check could
    not run.
    """
    words = None if text is None else read_text(text)
    pictures = [read_image(path) for path in image or ()]
    with progress() as show:
        show("Importing torch and transformers")
        from spcore.cli.check.inputs import Inputs, make_batch, text_length
        from spcore.cli.check.run import Trial, check_options, run_trial
        from spcore.cli.limits import require_check, require_ranks
        from spcore.cli.models import find_source
        from spcore.model.discovery.detect import detect

        options = {"strategy": strategy, "ulysses_size": ulysses_size, "backend": backend}
        check_options(ranks, device, options)
        require_ranks(ranks)
        show(f"Reading the config of {model}")
        source = find_source(model, tiny=tiny)
        skeleton = source.skeleton()
        detect(skeleton)  # refuse an unknown model before its weights are downloaded
        require_check(skeleton, text_length(source, skeleton, length or 0), generate, device)
        batch = make_batch(source, skeleton, Inputs(words, pictures, length, full_images, generate))
        result = run_trial(Trial(source, batch, options, device, generate), ranks, show)
    result = {"model": model, "class": type(skeleton).__name__, "strategy": strategy, **result}
    (print_json if as_json else _print_result)(result)
    if not result["passed"]:
        raise typer.Exit(1)


def _print_result(result: dict[str, Any]) -> None:
    ranks, count = result["ranks"], len(result["ranks"])
    shapes = ", ".join(f"{name} {shape}" for name, shape in result["inputs"].items())
    say(f"{result['model']}: {result['class']}, {result['weights']} weights, float32 on {result['device']}")
    say(f"Inputs: {shapes}\n{result['plan']}\n")
    print_table(("Result", "Relative error", ""), _error_rows(result))
    say()
    whole = result["stock"]["tokens"]
    rows = [("stock", result["stock"]), *((f"rank {rank}", run) for rank, run in enumerate(ranks))]
    print_table(
        ("", *(f"Share of {tower}" for tower in whole), "Time", "Memory growth"),
        (
            (
                label,
                *(f"{run['tokens'][tower] / total:.1%}" if total else "not run" for tower, total in whole.items()),
                f"{run['seconds']:.2f} s",
                f"{run['memory_bytes'] / 2**20:,.0f} MiB",
            )
            for label, run in rows
        ),
    )
    if apart := result["towers_without_traffic"]:
        say(
            f"\nThe ranks held whole rows or pictures in {' and '.join(apart)}, and so exchanged no keys there. "
            "To check that exchange too, pass --strategy ulysses, or more ranks."
        )
    where = f"on {count} rank{'s' * (count > 1)}"
    if result["passed"]:
        say(f"\nPASSED: {where}, every error is under {result['tolerance']:g}.", style="green")
    else:
        say(f"\nFAILED: {where}, {len(result['mismatches'])} results differ from the stock model's.", style="red")


def _error_rows(result: dict[str, Any]) -> list[tuple[str, str, str]]:
    errors, wrong = result["errors"], result["mismatches"]

    def row(name: str, label: str) -> tuple[str, str, str]:
        error = "missing or not finite" if errors[name] is None else f"{errors[name]:.1e}"
        return label, error, "MISMATCH" if name in wrong else "ok"

    gradients = [name for name in errors if name.startswith("grad ")]  # worst first
    rows = [row(name, name) for name in sorted(errors.keys() - gradients, key=lambda name: (name != "loss", name))]
    for index, name in enumerate(gradients[:_WORST_SHOWN]):
        if index == 0:
            rows.append(row(name, f"worst of {len(gradients)} gradients: {name.removeprefix('grad ')}"))
        elif name in wrong:
            rows.append(row(name, f"gradient: {name.removeprefix('grad ')}"))
    return rows
