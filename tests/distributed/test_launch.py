import os
import signal
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from spcore import SpcoreError
from spcore.testing.launch import RankFailure, report, run_ranks


def alive(pids, patience=5.0):
    """Those of `pids` that still run after a while. An orphan may stay a zombie where nothing reaps it."""

    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + patience
    while any(map(runs, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return list(filter(runs, pids))


def with_a_child(then):
    """Each rank starts a process that inherits its pipes, as a data loader's worker does, and reports both pids."""

    def rank():
        child = os.fork()
        if not child:
            os.execvp("sleep", ["sleep", "60"]) if dist.get_rank() else time.sleep(60)
            os._exit(0)
        report([os.getpid(), child])
        dist.barrier()
        return then()

    return rank


def test_results_come_back_by_rank():
    def rank(offset):
        total = torch.tensor(dist.get_rank() + offset)
        dist.all_reduce(total)
        report("summed")
        return dist.get_rank(), int(total), os.environ["WORLD_SIZE"]

    reports = []
    results = run_ranks(rank, 3, 10, on_report=lambda *message: reports.append(message))
    assert results == [(0, 33, "3"), (1, 33, "3"), (2, 33, "3")]
    assert sorted(reports) == [(0, "summed"), (1, "summed"), (2, "summed")]


def test_an_exception_keeps_its_type_and_names_the_rank():
    def rank():
        if dist.get_rank() == 1:
            raise KeyError("lost")
        dist.barrier()

    with pytest.raises(KeyError, match="lost") as caught:
        run_ranks(rank, 2)
    assert "On rank 1" in caught.value.__notes__[0]


def test_an_exception_that_cannot_be_pickled_is_still_reported():
    class Local(Exception):
        pass

    def rank():
        raise Local("the cause")

    with pytest.raises(RuntimeError, match="the cause"):
        run_ranks(rank, 1)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    ("die", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), r"died \(signal SIGKILL\). It may have run out of memory"),
        (lambda: os._exit(3), r"died \(exit code 3\)"),
    ],
    ids=["killed", "exits"],
)
def test_a_dead_rank_is_named_and_nothing_is_left(die, message, victim):
    pids, start = [], time.monotonic()
    rank = with_a_child(lambda: die() if dist.get_rank() == victim else dist.barrier())
    with pytest.raises(RankFailure, match=f"Rank {victim} {message}"):
        run_ranks(rank, 2, on_report=lambda _, new: pids.extend(new))
    assert time.monotonic() - start < 30
    assert len(pids) == 4 and not alive(pids)


def test_success_leaves_nothing():
    pids = []
    run_ranks(with_a_child(lambda: None), 2, on_report=lambda _, new: pids.extend(new))
    assert len(pids) == 4 and not alive(pids)


def test_a_hang_ends_at_the_time_limit():
    before = set(psutil.Process().children())
    with pytest.raises(RankFailure, match=r"Ranks \[0\] did not finish within 0.5 s"):
        run_ranks(time.sleep, 1, 60, timeout=0.5)
    assert set(psutil.Process().children()) <= before


def test_an_interrupt_stops_the_ranks():
    pids = []

    def interrupt(rank, new):
        pids.extend(new)
        if len(pids) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_ranks(with_a_child(threading.Event().wait), 2, on_report=interrupt)
    assert not alive(pids)


def test_ranks_end_when_the_launcher_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    read, write = os.pipe()
    launcher = os.fork()
    if not launcher:
        try:
            tell = lambda _, new: os.write(write, f"{new[0]} {new[1]}\n".encode())  # noqa: E731
            run_ranks(with_a_child(threading.Event().wait), 2, on_report=tell, timeout=60)
        finally:
            os._exit(1)
    os.close(write)
    with os.fdopen(read) as lines:
        pids = [int(pid) for _ in range(2) for pid in lines.readline().split()]
    os.kill(launcher, signal.SIGKILL)
    os.waitpid(launcher, 0)
    assert len(pids) == 4 and not alive(pids)


def test_forked_ranks_can_use_threads_after_the_parent_has():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        ones = torch.ones(1 << 20)
        expected = float(ones.add(1).sum())
        results = run_ranks(lambda: (torch.get_num_threads(), float(ones.add(1).sum())), 1, threads=2, timeout=30)
    finally:
        torch.set_num_threads(threads)
    assert results == [(2, expected)]


def test_no_ranks_is_refused():
    with pytest.raises(SpcoreError, match="at least one rank"):
        run_ranks(print, 0)
