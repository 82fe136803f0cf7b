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
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from spcore.errors import SpcoreError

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
    can_fork = device == "cpu" and sys.platform == "linux"
    context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
    processes, pipes = [], {}
    with tempfile.TemporaryDirectory(prefix="spcore-") as folder:
        try:
            for rank in range(ranks):
                receiver, sender = context.Pipe(duplex=False)
                settings = (rank, ranks, folder, device, threads, timeout, os.getpid())
                process = context.Process(target=_rank_main, args=(sender, function, args, *settings))
                process.start()
                sender.close()
                processes.append(process)
                pipes[receiver] = rank
            return _collect(pipes, processes, timeout, on_report)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
            for pipe in pipes:
                pipe.close()


def _collect(
    pipes: dict[Any, int], processes: list[Any], timeout: float | None, on_report: Callable[[int, Any], None] | None
) -> list[Any]:
    results: dict[int, Any] = {}
    deadline = None if timeout is None else time.monotonic() + timeout
    while len(results) < len(pipes):
        waiting = [pipe for pipe, rank in pipes.items() if rank not in results]
        ready: list[Any] = wait(waiting, None if deadline is None else max(deadline - time.monotonic(), 0))
        if not ready:
            raise RankFailure(f"Ranks {[pipes[pipe] for pipe in waiting]} did not finish within {timeout:g} s.")
        for pipe in ready:
            rank = pipes[pipe]
            try:
                kind, value = pickle.loads(pipe.recv_bytes())
            except EOFError:
                raise _death(rank, processes[rank]) from None
            if kind == "error":
                # A peer's death reaches the others as a connection error; name the cause, not the symptom.
                gone = wait([process.sentinel for process in processes], 0.05)
                dead = next((r for r, process in enumerate(processes) if process.sentinel in gone), None)
                raise value if dead is None else _death(dead, processes[dead])
            if kind == "result":
                results[rank] = value
            elif on_report is not None:
                on_report(rank, value)
    return [results[rank] for rank in range(len(pipes))]


def _death(rank: int, process: Any) -> RankFailure:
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
    watcher = threading.Thread(target=_exit_with, args=(parent,), daemon=True)
    watcher.start()
    try:
        _join_world(rank, ranks, folder, device, threads, timeout)
        message = pickle.dumps(("result", function(*args)))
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
        time.sleep(0.5)
    os._exit(1)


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
