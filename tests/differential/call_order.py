"""Checks that every two ranks make the calls that involve both of them in the same order.

Each pair of ranks has a log in shared memory. Before a rank enters a call, it goes to its next place in the log of
each peer that takes part. The first of the two to get there writes the call down, and the second compares. So a
difference shows as soon as both have announced it, even if the first is blocked by then.
"""

from __future__ import annotations

import mmap
import multiprocessing
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

_ENTRY_BYTES = 128
_ENTRIES = 2048  # in each log, which wraps around
# The methods of `ProcessGroup`, in which the functions of `torch.distributed` end. Versions differ in their names.
_EVEN_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "barrier"),
    *("allgather", "_allgather_base", "all_gather_single", "allgather_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
)
_UNEVEN_COLLECTIVES = ("alltoall", "alltoall_base", "all_to_all_single", "gather", "scatter")  # sizes differ by rank


class CallOrder:
    """Make it before the ranks are forked, and call `record` on each."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._logs = mmap.mmap(-1, ranks * ranks * _ENTRIES * _ENTRY_BYTES)
        self._announced = multiprocessing.RawArray("q", ranks * ranks)  # by a rank, to a peer
        self._lock = multiprocessing.get_context("fork").Lock()
        self._in_batch = False

    def record(self, on_difference: Callable[[str], None]) -> None:
        """Check this process's calls from now on."""
        self._rank, self._on_difference = dist.get_rank(), on_difference
        for name in _EVEN_COLLECTIVES + _UNEVEN_COLLECTIVES:
            if hasattr(dist.ProcessGroup, name):
                setattr(dist.ProcessGroup, name, self._collective(name))
        dist.ProcessGroup.send = self._transfer("send")
        dist.ProcessGroup.recv = self._transfer("recv")
        dist.batch_isend_irecv = self._batch(dist.batch_isend_irecv)

    def finish(self) -> None:
        """Wait for the peers. One that has a call left, or makes another, differs from this rank."""
        for peer in range(self._ranks):
            self._announce(peer, "the end of the case")
        dist.barrier()

    def _collective(self, name: str) -> Callable[..., Any]:
        method = getattr(dist.ProcessGroup, name)

        def call(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            text = name if name in _UNEVEN_COLLECTIVES else f"{name} {_describe(args)}"
            for peer in dist.get_process_group_ranks(group):
                self._announce(peer, text)
            return method(group, *args, **kwargs)

        return call

    def _transfer(self, name: str) -> Callable[..., Any]:
        method = getattr(dist.ProcessGroup, name)

        def call(group: dist.ProcessGroup, tensors: list[Tensor], peer: int, tag: int) -> Any:
            if not self._in_batch:
                self._announce(*self._message(dist.get_global_rank(group, peer), name == "send", tensors))
            return method(group, tensors, peer, tag)

        return call

    def _batch(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(operations: list[dist.P2POp]) -> Any:
            messages = [self._message(each.peer, each.op is dist.isend, each.tensor) for each in operations]
            # Within a batch, only the order in each direction counts. A message's first word is its direction.
            for peer, text in sorted(messages, key=lambda message: message[1].split()[0]):
                self._announce(peer, text)
            self._in_batch = True
            try:
                return function(operations)
            finally:
                self._in_batch = False

        return call

    def _message(self, peer: int, sending: bool, tensors: Any) -> tuple[int, str]:
        source, target = (self._rank, peer) if sending else (peer, self._rank)
        return peer, f"{source}->{target} {_describe(tensors)}"

    def _announce(self, peer: int, text: str) -> None:
        rank, ranks = self._rank, self._ranks
        if peer == rank:
            return
        mine = text.encode()[:_ENTRY_BYTES].ljust(_ENTRY_BYTES)
        log = min(rank, peer) * ranks + max(rank, peer)
        with self._lock:
            place = self._announced[rank * ranks + peer]
            self._announced[rank * ranks + peer] = place + 1
            lead = place - self._announced[peer * ranks + rank]
            assert lead < _ENTRIES, f"Rank {rank} is a whole log ahead of rank {peer}."
            start = (log * _ENTRIES + place % _ENTRIES) * _ENTRY_BYTES
            if lead >= 0:
                self._logs[start : start + _ENTRY_BYTES] = mine
            first = self._logs[start : start + _ENTRY_BYTES]
        if first != mine:
            self._on_difference(f"Rank {rank} is at `{text}` where rank {peer} was at `{first.decode().strip()}`.")


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}[{value.numel()}]"
    return " ".join(filter(None, map(_describe, value))) if isinstance(value, list | tuple) else ""
