"""Runs a function on local ranks, and leaves no process behind however it ends."""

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
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from spcore.errors import SpcoreError

_POLL_SECONDS = 0.2
_parent: Connection | None = None


class RankFailure(SpcoreError):
    """A local rank died, or the ranks ran out of time."""


def report(message: Any) -> None:
    """From a rank, hand `message` to `run_ranks`' `on_report`."""
    if _parent is not None:
        _parent.send_bytes(pickle.dumps(("report", message)))


def run_ranks(
    function: Callable[..., Any],
    ranks: int,
    *args: Any,
    timeout: float | None = 240.0,
    device: str = "cpu",
    threads: int = 1,
    on_report: Callable[[int, Any], None] | None = None,
) -> list[Any]:
    """Call `function(*args)` on `ranks` processes that form a world, and return their results by rank.

    The first exception is raised here, with the rank's traceback as a note. Host ranks are forked, so they share the
    caller's imports and may be closures. Accelerator ranks are spawned, so `function` and `args` must pickle.
    """
    if ranks < 1:
        raise SpcoreError(f"There must be at least one rank, not {ranks}.")
    can_fork = device == "cpu" and sys.platform == "linux"
    context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
    processes, pipes = [], {}
    with tempfile.TemporaryDirectory(prefix="spcore-") as folder:
        try:
            for rank in range(ranks):
                receiver, sender = context.Pipe(duplex=False)
                settings = (rank, ranks, folder, device, threads, timeout, os.getpid())
                process = context.Process(target=_rank_main, args=(sender, function, args, *settings))
                processes.append(process)
                pipes[receiver] = rank
                process.start()
                sender.close()
            return _collect(pipes, processes, timeout, on_report)
        finally:
            _stop([process for process in processes if process.pid is not None])
            for pipe in pipes:
                pipe.close()


def _stop(processes: list[Any]) -> None:
    for process in processes:
        process.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):  # it had no group yet, or the group has ended
            os.killpg(process.pid, signal.SIGKILL)
    for process in processes:
        process.join()


def _collect(
    pipes: dict[Any, int], processes: list[Any], timeout: float | None, on_report: Callable[[int, Any], None] | None
) -> list[Any]:
    results: dict[int, Any] = {}
    deadline = None if timeout is None else time.monotonic() + timeout
    while len(results) < len(pipes):
        waiting = [pipe for pipe, rank in pipes.items() if rank not in results]
        ready: list[Any] = wait(waiting, _POLL_SECONDS)
        if not ready:
            _raise_if_dead(processes)  # a dead rank's pipe stays open while a child of that rank lives
        if deadline is not None and time.monotonic() > deadline:
            raise RankFailure(f"Ranks {[pipes[pipe] for pipe in waiting]} did not finish within {timeout:g} s.")
        for pipe in ready:
            rank = pipes[pipe]
            try:
                kind, value = pickle.loads(pipe.recv_bytes())
            except (EOFError, OSError):  # the second, if it died in the middle of a message
                raise _death(rank, processes[rank]) from None
            if kind == "error":
                # A peer's death reaches the others as a connection error; name the cause, not the symptom.
                gone = wait([process.sentinel for process in processes], _POLL_SECONDS)
                _raise_if_dead(processes, gone)
                raise value
            if kind == "result":
                results[rank] = value
            elif on_report is not None:
                on_report(rank, value)
    return [results[rank] for rank in range(len(pipes))]


def _raise_if_dead(processes: list[Any], gone: Collection[Any] = ()) -> None:
    for rank, process in enumerate(processes):
        if process.sentinel in gone or process.exitcode is not None:
            raise _death(rank, process)


def _death(rank: int, process: Any) -> RankFailure:
    if process.exitcode is None:
        process.join(5)
    code = process.exitcode or 0
    cause = f"signal {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
    hint = " It may have run out of memory: try a shorter length or fewer ranks." if code == -9 else ""
    return RankFailure(f"Rank {rank} died ({cause}).{hint}")


def _rank_main(
    pipe: Connection, function: Callable[..., Any], args: tuple[Any, ...], rank: int, *settings: Any
) -> None:
    global _parent
    _parent = pipe
    ranks, folder, device, threads, timeout, parent = settings
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.setpgid(0, 0)  # so that whatever this rank starts, such as a data loader's workers, ends with it
    watcher = threading.Thread(target=_exit_with, args=(parent,), daemon=True)
    watcher.start()

    def run() -> Any:
        _join_world(rank, ranks, folder, device, threads, timeout)
        return function(*args)

    try:
        # After a fork, this thread's OpenMP workers are gone, and it would wait for them. A new thread gets its own.
        result = ThreadPoolExecutor(1).submit(run).result() if threads > 1 else run()
        message = pickle.dumps(("result", result))
    except BaseException as error:
        message = _pickled_error(error, rank)
    sys.stdout.flush()
    pipe.send_bytes(message)
    watcher.join()  # peers may still be reading from this rank; the parent ends all together


def _pickled_error(error: BaseException, rank: int) -> bytes:
    note = f"On rank {rank}:\n{traceback.format_exc()}"
    error.add_note(note)
    with contextlib.suppress(Exception):
        message = pickle.dumps(("error", error))
        pickle.loads(message)
        return message
    return pickle.dumps(("error", RuntimeError(note)))


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


def _join_world(rank: int, ranks: int, folder: str, device: str, threads: int, timeout: float | None) -> None:
    torch.set_num_threads(threads)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    backend = dist.get_default_backend_for_device(device)
    if device != "cpu":
        module = torch.get_device_module(device)
        module.set_device(rank % module.device_count())
        if ranks > module.device_count():
            # The backend accepts ranks that share a device only if it takes them for different hosts.
            prefix = backend.upper()
            os.environ.update({f"{prefix}_HOSTID": f"rank{rank}", f"{prefix}_SOCKET_IFNAME": "lo"})
            os.environ[f"{prefix}_IB_DISABLE"] = "1"
    store = dist.FileStore(os.path.join(folder, "store"), ranks)
    limit = timedelta(seconds=timeout or 24 * 3600)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=limit)
