"""How commands speak: results go to standard output, progress and errors to standard error."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from spcore.errors import SpcoreError

# With two tokens, the loss does not depend on the queries or keys, so their gradients are only rounding noise.
MIN_LENGTH = 3

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub name (owner/name), a folder, or a type such as llama, made tiny.")
]
_PIPE_WIDTH = 10_000  # a reader of piped output wants one line for each row


def _console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def say(text: str = "", *, style: str | None = None, stderr: bool = False) -> None:
    _console(stderr=stderr).print(text, style=style, soft_wrap=True)


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False, show_header=any(headers))
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console = _console()
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def guarding_stdout() -> redirect_stdout[Any]:
    """Whatever a plugin or a model prints inside goes to standard error, so that `--json` stays valid."""
    return redirect_stdout(sys.stderr)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yields `show(stage)`: a spinner on a terminal, and otherwise a line for each stage."""
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console, start = _console(stderr=True), time.monotonic()
    with guarding_stdout():
        if not console.is_terminal:
            yield lambda stage: console.print(f"[{time.monotonic() - start:5.1f} s] {stage}")
            return
        columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
        # Forked ranks must not write through the display: its lock may have been held at the fork.
        with Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
            task = bar.add_task("", total=None)
            yield lambda stage: bar.update(task, description=stage)


def is_out_of_memory(error: BaseException) -> bool:
    # torch's class goes by its name, to keep torch unimported. The host's allocator has no class of its own.
    named = type(error).__name__ == "OutOfMemoryError"
    return named or isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)


@contextmanager
def explained(problem: str, remedy: str) -> Iterator[None]:
    """Turn another library's complaint about the user's input, whatever its type, into a refusal."""
    try:
        yield
    except SpcoreError:
        raise
    except Exception as error:
        detail = " ".join(str(error).strip().split("\n\n")[0].split())[:400].rstrip(".")
        raise SpcoreError(f"{problem} ({type(error).__name__}: {detail}). {remedy}") from error
