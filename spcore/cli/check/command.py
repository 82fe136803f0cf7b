"""`spcore check`: its options and its report."""

from pathlib import Path
from typing import Annotated, Any

import typer

from spcore.cli.check.files import read_image, read_sound, read_text
from spcore.cli.options import MIN_CHECK_LENGTH, Backend, Json, Model, Strategy, UlyssesSize
from spcore.cli.output import print_json, print_table, progress, ranks_text, say

_GRADIENTS_SHOWN = 5


def check(
    model: Model,
    ranks: Annotated[int, typer.Option(min=1, max=64, help="How many local ranks to start.")] = 2,
    strategy: Strategy = "auto",
    ulysses_size: UlyssesSize = None,
    length: Annotated[
        int | None, typer.Option(min=MIN_CHECK_LENGTH, help="Text tokens in the sequence; text is cut or repeated.")
    ] = None,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="A UTF-8 file to take the text from.")] = None,
    image: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="An image. Repeatable.")] = None,
    full_images: Annotated[
        bool, typer.Option("--full-images", help="Keep the images' size, and let the processor split them into crops.")
    ] = False,
    audio: Annotated[Path | None, typer.Option(metavar="FILE", help="A sound file, such as a WAV or an MP3.")] = None,
    tiny: Annotated[bool, typer.Option("--tiny", help="Shrink the checkpoint's config; random weights.")] = False,
    generate: Annotated[int, typer.Option(min=0, metavar="N", help="Also compare N greedily generated tokens.")] = 0,
    float64: Annotated[
        bool, typer.Option("--float64", help="Compute in float64, to tell rounding from a fault.")
    ] = False,
    device: Annotated[str, typer.Option(help="The type of device that the ranks use.")] = "cpu",
    backend: Backend = None,
    as_json: Json = False,
) -> None:
    """Compare a split model with the stock one, on local ranks.

    The exit status is 0 if the loss, the logits and every gradient match, 1 if they do not, and 2 if the check could
    not run.
    """
    # Files are read first, so that a wrong name is refused without waiting for torch.
    given_text = None if text is None else read_text(text)
    images = [read_image(path) for path in image or ()]
    sound = None if audio is None else read_sound(audio)
    with progress() as show:
        show("Importing torch and transformers")
        from spcore.cli.check.inputs import Inputs, make_batch, text_length
        from spcore.cli.check.run import Check, run_check
        from spcore.cli.limits import require_check, require_ranks
        from spcore.cli.models import find_source
        from spcore.cli.ranks import require_valid_options
        from spcore.model.discovery.detect import detect

        require_valid_options(ranks, device, strategy=strategy, ulysses_size=ulysses_size, backend=backend)
        require_ranks(ranks)

        show(f"Reading the config of {model}")
        source = find_source(model, tiny=tiny)
        skeleton = source.skeleton()
        detect(skeleton)  # refuse an unknown model before its weights are downloaded
        require_check(skeleton, text_length(source, skeleton, length or 0), generate, device)

        inputs = Inputs(given_text, images, length, full_images, new_tokens=generate, sound=sound)
        batch = make_batch(source, skeleton, inputs)
        options = {"strategy": strategy, "ulysses_size": ulysses_size, "backend": backend}
        dtype = "float64" if float64 else "float32"
        comparison = run_check(Check(source, batch, options, device, generate, dtype), ranks, show)

    result = {"model": model, "class": type(skeleton).__name__, "strategy": strategy, **comparison}
    if as_json:
        print_json(result)
    else:
        _print_result(result)
    if not result["passed"]:
        raise typer.Exit(1)


def _print_result(result: dict[str, Any]) -> None:
    shapes = ", ".join(f"{name} {shape}" for name, shape in result["inputs"].items())
    say(f"{result['model']}: {result['class']}, {result['weights']} weights, {result['dtype']} on {result['device']}")
    say(f"Inputs: {shapes}\n{result['plan']}\n")
    _print_errors(result["errors"], result["mismatches"])
    say()
    _print_costs(result["stock"], result["ranks"])

    if result["towers_without_traffic"]:
        towers = " and ".join(result["towers_without_traffic"])
        say(
            f"\nThe ranks held whole sequences, images or clips in {towers}, and so exchanged no keys there. "
            "To check that exchange too, pass --strategy ulysses, or more ranks."
        )
    ranks = ranks_text(len(result["ranks"]))
    if result["passed"]:
        say(f"\nPASSED: on {ranks}, every error is under {result['tolerance']:g}.", style="green")
    else:
        say(f"\nFAILED: on {ranks}, {len(result['mismatches'])} results differ from the stock model's.", style="red")
        if result["dtype"] == "float32":
            say("Some models magnify rounding. Such an error goes with --float64, and often with --strategy ulysses.")


def _print_errors(errors: dict[str, float | None], mismatches: list[str]) -> None:
    """Show every output, the worst gradient, and the next few if they are wrong too. `errors` has the worst first."""
    gradients = [name for name in errors if name.startswith("grad ")]
    other_outputs = sorted(errors.keys() - {"loss", *gradients})
    outputs = ["loss", *other_outputs] if "loss" in errors else other_outputs

    labels = {name: name for name in outputs}
    for place, name in enumerate(gradients[:_GRADIENTS_SHOWN]):
        parameter = name.removeprefix("grad ")
        if place == 0:
            labels[name] = f"worst of {len(gradients)} gradients: {parameter}"
        elif name in mismatches:
            labels[name] = f"gradient: {parameter}"

    rows = []
    for name, label in labels.items():
        error = "missing or not finite" if errors[name] is None else f"{errors[name]:.1e}"
        rows.append((label, error, "MISMATCH" if name in mismatches else "ok"))
    print_table(("Result", "Relative error", ""), rows)


def _print_costs(stock: dict[str, Any], ranks: list[dict[str, Any]]) -> None:
    runs = {"stock": stock}
    for rank, run in enumerate(ranks):
        runs[f"rank {rank}"] = run
    rows = []
    for label, run in runs.items():
        shares = []
        for tower, total in stock["tokens"].items():
            shares.append(f"{run['tokens'][tower] / total:.1%}" if total else "not run")
        rows.append([label, *shares, f"{run['seconds']:.2f} s", f"{run['memory_bytes'] / 2**20:,.0f} MiB"])
    share_headers = [f"Share of {tower}" for tower in stock["tokens"]]
    print_table(["", *share_headers, "Time", "Memory growth"], rows)
