"""Gives each type a process of its own, forked after the imports, so that no type's fault reaches another."""

import multiprocessing
import os
import resource
import time
from multiprocessing.connection import wait
from pathlib import Path

from sweep.result import SECONDS, Result

_BYTES = 2 << 30  # what a check may add to the memory that it inherits


def check_all(check, cases, jobs):
    """Yields each case with `check(*case)`, as they finish."""
    context, waiting, running = multiprocessing.get_context("fork"), list(cases), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_check_in_child, args=(sender, check, waiting[0]))
            process.start()
            sender.close()
            running[receiver] = waiting.pop(0), process, time.monotonic() + 2 * SECONDS
        ready = wait(list(running), 1)
        for receiver, (case, process, deadline) in list(running.items()):
            if receiver in ready or time.monotonic() > deadline:
                try:
                    yield case, receiver.recv() if receiver in ready else Result("hung", "it did not finish")
                except EOFError:
                    yield case, Result("crashed", "the process died")
                process.kill()
                process.join()
                del running[receiver]


def _check_in_child(pipe, check, case):
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    limit = pages * resource.getpagesize() + _BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    result = check(*case)
    result.seconds = round(sum(os.times()[:4]), 1)  # its ranks' too
    pipe.send(result)
