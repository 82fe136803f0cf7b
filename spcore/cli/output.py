"""How commands speak: results go to standard output, progress and errors to standard error."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout

from rich.console import Console
from rich.table import Table

from spcore.errors import SpcoreError

Show = Callable[[str], None]  # tells the user which stage a command has reached

_PIPE_WIDTH = 10_000  # a reader of piped output wants one line for each row
_LONGEST_DETAIL = 400  # characters of another library's message


def _console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def say(text: str = "", *, style: str | None = None, stderr: bool = False) -> None:
    _console(stderr=stderr).print(text, style=style, soft_wrap=True)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. If all the headers are empty, there is no header line."""
    table = Table(box=None, pad_edge=False, show_header=any(headers))
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    # rich pads every line to the table's width, so print through a capture and strip that.
    console = _console()
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def size_text(size: float) -> str:
    """A number of bytes, in GiB or MiB."""
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def ranks_text(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"


def model_text(name: str, tiny: bool) -> str:
    """A model type is always tiny, and its figures must not pass for a published model's."""
    return f"{name} (a tiny config)" if tiny else name


def guarding_stdout() -> AbstractContextManager[object]:
    """Whatever a plugin or a model prints inside goes to standard error, so that `--json` stays valid."""
    return redirect_stdout(sys.stderr)


@contextmanager
def progress(*, silent: bool = False) -> Iterator[Show]:
    """Yields `show(stage)`: a spinner on a terminal, and otherwise a line for each stage. It guards stdout too."""
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = _console(stderr=True)
    start = time.monotonic()
    with guarding_stdout():
        if silent:
            yield lambda stage: None
        elif not console.is_terminal:
            yield lambda stage: console.print(f"[{time.monotonic() - start:5.1f} s] {stage}")
        else:
            columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
            # Forked ranks must not write through the display: its lock may have been held at the fork.
            spinner = Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
            with spinner:
                task = spinner.add_task("", total=None)
                yield lambda stage: spinner.update(task, description=stage)


@contextmanager
def explained(problem: str, remedy: str) -> Iterator[None]:
    """Turn another library's complaint about the user's input, whatever its type, into a refusal."""
    try:
        yield
    except SpcoreError:
        raise
    except Exception as error:
        first_paragraph = str(error).strip().split("\n\n")[0]
        one_line = " ".join(first_paragraph.split())
        detail = one_line[:_LONGEST_DETAIL].rstrip(".")
        raise SpcoreError(f"{problem} ({type(error).__name__}: {detail}). {remedy}") from error


class OutOfMemory(SpcoreError):
    """An allocation failed. The message says which option to change."""


@contextmanager
def refusing_out_of_memory(message: str) -> Iterator[None]:
    """Turn a failed allocation, on any device, into `OutOfMemory(message)`."""
    try:
        yield
    except SpcoreError:
        raise
    except MemoryError as error:
        raise OutOfMemory(message) from error
    except RuntimeError as error:
        # torch's class goes by its name, to keep torch unimported. The CPU's allocator has no class of its own.
        if type(error).__name__ == "OutOfMemoryError" or "DefaultCPUAllocator" in str(error):
            raise OutOfMemory(message) from error
        raise
