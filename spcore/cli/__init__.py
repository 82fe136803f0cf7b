"""The `spcore` command. Commands import torch only when they run, so that listing and help are quick."""

import functools
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from spcore._version import __version__
from spcore.cli.bench.command import bench
from spcore.cli.check.command import check
from spcore.cli.inspection import inspect
from spcore.cli.listing import plugins
from spcore.cli.new_plugin.command import new_plugin
from spcore.cli.output import refusing_out_of_memory, say
from spcore.cli.plan.command import plan
from spcore.errors import SpcoreError

REFUSED = 2  # the exit status of a usage error too; 1 is kept for a check that ran and failed
INTERRUPTED = 130

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"spcore {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Sequence parallelism for unmodified Hugging Face models."""


def _without_traceback(command: Callable[..., None]) -> Callable[..., None]:
    """A refusal or Ctrl-C ends the command with one line and an exit status. Any other error is a bug, and shows."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            with refusing_out_of_memory("Out of memory. Try a shorter --length, or a smaller model."):
                command(**options)
        except SpcoreError as error:
            say(f"Error: {error}", style="red", stderr=True)
            raise typer.Exit(REFUSED) from error
        except KeyboardInterrupt:
            say("Interrupted.", stderr=True)
            raise typer.Exit(INTERRUPTED) from None

    return run


for _command in (plugins, inspect, check, plan, bench, new_plugin):
    app.command()(_without_traceback(_command))


def main() -> None:
    """The entry point of the `spcore` program."""
    # By default SIGTERM ends Python at once. Exit by an exception, so that ranks are stopped and files removed.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # its advice on training is noise here
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    app(prog_name="spcore")
