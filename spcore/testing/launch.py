"""Runs a function on local ranks, and leaves no process behind however it ends.

Each rank has a pipe to the parent, on which it sends pickled `(kind, value)` pairs: any number of the kind "report",
and then one "result" or "error". A rank never exits by itself. The parent kills all of them together.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist

from spcore.errors import SpcoreError

_POLL_SECONDS = 0.2
_EXIT_SECONDS = 5  # how long to wait for the exit code of a rank that has closed its pipe
_LONGEST_COLLECTIVE_SECONDS = 24 * 3600  # torch needs a timeout even where the caller has none
_pipe_to_parent: Connection | None = None  # set in a rank's process


class RankFailure(SpcoreError):
    """A local rank died, or the ranks ran out of time."""


@dataclass(frozen=True)
class _World:
    """What a rank needs to join the others."""

    size: int
    store_path: str
    device: str
    threads: int
    timeout: float | None
    parent_pid: int


def report(message: Any) -> None:
    """From a rank, hand `message` to `run_ranks`' `on_report`."""
    if _pipe_to_parent is not None:
        _pipe_to_parent.send_bytes(pickle.dumps(("report", message)))


def run_ranks(
    function: Callable[..., Any],
    ranks: int,
    *args: Any,
    timeout: float | None = 240.0,
    device: str = "cpu",
    threads: int = 1,
    on_report: Callable[[int, Any], None] | None = None,
) -> list[Any]:
    """Call `function(*args)` in several local processes that form a `torch.distributed` world.

    On Linux, CPU ranks are forked: they share the caller's imports, and `function` may be a closure. Other ranks are
    spawned, so `function` and `args` must pickle. However the call ends, no process is left behind.

    Args:
        function: What each rank runs. The default process group is ready, and the result must pickle.
        ranks: How many processes to start. They may outnumber the cores or the devices.
        *args: Passed to `function`.
        timeout: The seconds within which all ranks must finish, or None for no limit.
        device: The type of device that the ranks use. It chooses the process group's backend.
        threads: The number of torch's CPU threads in each rank.
        on_report: Called in the caller's process with `(rank, message)`, whenever a rank calls
            `spcore.testing.launch.report(message)`.

    Returns:
        Each rank's result, in the order of the ranks.

    Raises:
        SpcoreError: A rank died, the time ran out, or `ranks` is less than 1.
        Exception: The first exception that any rank raised, with that rank's traceback as a note.

    Example:
        ```python
        assert run_ranks(torch.distributed.get_rank, 2) == [0, 1]
        ```
    """
    if ranks < 1:
        raise SpcoreError(f"There must be at least one rank, not {ranks}.")
    can_fork = device == "cpu" and sys.platform == "linux"
    context = multiprocessing.get_context("fork") if can_fork else multiprocessing.get_context("spawn")
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []
    with tempfile.TemporaryDirectory(prefix="spcore-") as folder:
        world = _World(ranks, os.path.join(folder, "store"), device, threads, timeout, os.getpid())
        try:
            for rank in range(ranks):
                receiver, sender = context.Pipe(duplex=False)
                process = context.Process(target=_rank_main, args=(sender, function, args, rank, world))
                processes.append(process)
                pipes.append(receiver)
                process.start()
                sender.close()  # or the pipe would stay open after the rank's death
            return _collect_results(pipes, processes, timeout, on_report)
        finally:
            _kill(processes)
            for pipe in pipes:
                pipe.close()


def _kill(processes: Sequence[BaseProcess]) -> None:
    """End the ranks that have started, and whatever they have started."""
    started = {process.pid: process for process in processes if process.pid is not None}
    for pid, process in started.items():
        process.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):  # it had no group yet, or the group has ended
            os.killpg(pid, signal.SIGKILL)
    for process in started.values():
        process.join()


def _collect_results(
    pipes: Sequence[Connection],
    processes: Sequence[BaseProcess],
    timeout: float | None,
    on_report: Callable[[int, Any], None] | None,
) -> list[Any]:
    results: list[Any] = [None] * len(pipes)
    running = {pipe: rank for rank, pipe in enumerate(pipes)}
    deadline = None if timeout is None else time.monotonic() + timeout
    while running:
        ready: list[Any] = wait(list(running), _POLL_SECONDS)
        if not ready:
            _raise_if_dead(processes)  # a dead rank's pipe stays open while a child of that rank lives
        if deadline is not None and time.monotonic() > deadline:
            raise RankFailure(f"Ranks {list(running.values())} did not finish within {timeout:g} s.")
        for pipe in ready:
            rank = running[pipe]
            try:
                kind, value = pickle.loads(pipe.recv_bytes())
            except (EOFError, OSError):  # the second, if it died in the middle of a message
                raise _death(rank, processes[rank]) from None
            if kind == "error":
                # A peer's death reaches the others as a connection error; name the cause, not the symptom.
                ended = wait([process.sentinel for process in processes], _POLL_SECONDS)
                _raise_if_dead(processes, ended)
                raise value
            if kind == "result":
                results[rank] = value
                del running[pipe]
            elif on_report is not None:
                on_report(rank, value)
    return results


def _raise_if_dead(processes: Sequence[BaseProcess], ended_sentinels: Collection[object] = ()) -> None:
    for rank, process in enumerate(processes):
        if process.sentinel in ended_sentinels or process.exitcode is not None:
            raise _death(rank, process)


def _death(rank: int, process: BaseProcess) -> RankFailure:
    if process.exitcode is None:
        process.join(_EXIT_SECONDS)
    code = process.exitcode or 0
    if code >= 0:
        return RankFailure(f"Rank {rank} died (exit code {code}).")
    signal_name = signal.Signals(-code).name
    message = f"Rank {rank} died (signal {signal_name})."
    if signal_name == "SIGKILL":
        message += " It may have run out of memory: try a shorter length or fewer ranks."
    return RankFailure(message)


def _rank_main(pipe: Connection, function: Callable[..., Any], args: tuple[Any, ...], rank: int, world: _World) -> None:
    global _pipe_to_parent
    _pipe_to_parent = pipe
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.setpgid(0, 0)  # so that whatever this rank starts, such as a data loader's workers, ends with it
    watcher = threading.Thread(target=_exit_with_parent, args=(world.parent_pid,), daemon=True)
    watcher.start()

    def run() -> Any:
        _join_world(rank, world)
        return function(*args)

    try:
        # After a fork, this thread's OpenMP workers are gone, and it would wait for them. A new thread gets its own.
        result = ThreadPoolExecutor(1).submit(run).result() if world.threads > 1 else run()
        message = pickle.dumps(("result", result))
    except BaseException as error:
        message = _pickled_error(error, rank)
    sys.stdout.flush()
    pipe.send_bytes(message)
    watcher.join()  # peers may still be reading from this rank; the parent ends all together


def _pickled_error(error: BaseException, rank: int) -> bytes:
    """The error itself if it survives pickling, and otherwise a `RuntimeError` with its traceback."""
    note = f"On rank {rank}:\n{traceback.format_exc()}"
    error.add_note(note)
    try:
        message = pickle.dumps(("error", error))
        pickle.loads(message)
    except Exception:
        return pickle.dumps(("error", RuntimeError(note)))
    return message


def _exit_with_parent(parent_pid: int) -> None:
    """A parent that is killed cannot end its ranks, so each rank watches for that."""
    while os.getppid() == parent_pid:
        time.sleep(_POLL_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


def _join_world(rank: int, world: _World) -> None:
    torch.set_num_threads(world.threads)
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(world.size)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    backend = dist.get_default_backend_for_device(world.device)
    if world.device != "cpu":
        accelerator = torch.get_device_module(world.device)
        accelerator.set_device(rank % accelerator.device_count())
        if world.size > accelerator.device_count():
            # The backend accepts ranks that share a device only if it takes them for different nodes.
            prefix = backend.upper()
            os.environ[f"{prefix}_HOSTID"] = f"rank{rank}"
            os.environ[f"{prefix}_SOCKET_IFNAME"] = "lo"
            os.environ[f"{prefix}_IB_DISABLE"] = "1"
    store = dist.FileStore(world.store_path, world.size)
    timeout = timedelta(seconds=world.timeout or _LONGEST_COLLECTIVE_SECONDS)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world.size, timeout=timeout)
