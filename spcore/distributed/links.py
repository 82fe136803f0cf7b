"""Unix sockets between the CPU ranks of one host, for the small exchanges on which a decoding step waits.

gloo hands each message to a thread of its own. Where every core runs a rank, that thread waits for a time slice, which
takes longer than a layer's attention. Here the calling thread reads and writes.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from spcore.errors import SpcoreError

_SPIN_SECONDS = 2e-3  # ranks in step arrive within this, and waking a core that has gone idle is slow


class Links:
    """A socket to each other rank. A message is written in pieces of `piece` bytes, which fit a socket's buffer."""

    def __init__(self, rank: int, sockets: dict[int, socket.socket], piece: int, timeout: float) -> None:
        self._rank, self._sockets, self._piece = rank, sockets, piece
        self.broken = False
        self._pollers = {peer: select.poll() for peer in sockets}
        for peer, link in sockets.items():
            link.settimeout(timeout)
            self._pollers[peer].register(link, select.POLLIN)
            weakref.finalize(self, link.close)

    @classmethod
    def connect(cls, rank: int, gather: Callable[[Any], list[Any]], timeout: float) -> Links | None:
        """A collective, through `gather`. None on all ranks unless each can reach every other."""
        with contextlib.ExitStack() as setup, contextlib.ExitStack() as unless_linked:
            address = None
            with contextlib.suppress(OSError, AttributeError):  # the second, on a system without such sockets
                folder = setup.enter_context(tempfile.TemporaryDirectory(prefix="spcore-"))  # closed to other users
                listener = setup.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(os.path.join(folder, "link"))
                listener.listen(socket.SOMAXCONN)
                address = listener.getsockname(), listener.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
            addresses = gather(address)
            if None in addresses:
                return None
            sockets = {}
            with contextlib.suppress(OSError):  # as it is for a rank on another host, or in another container
                for peer, (path, _) in enumerate(addresses[:rank]):
                    link = unless_linked.enter_context(socket.socket(socket.AF_UNIX))
                    link.settimeout(timeout)
                    link.connect(path)
                    link.sendall(rank.to_bytes(4))
                    sockets[peer] = link
            if not all(gather(len(sockets) == rank)):
                return None
            for _ in addresses[rank + 1 :]:
                link = unless_linked.enter_context(listener.accept()[0])
                sockets[int.from_bytes(link.recv(4, socket.MSG_WAITALL))] = link
            unless_linked.pop_all()
        return cls(rank, sockets, min(size for _, size in addresses) // 4, timeout)

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, of one shape, as `[ranks, ...]`."""
        result = torch.stack([tensor.detach().flatten()] * (len(self._sockets) + 1))
        rows = result.view(torch.uint8).numpy()
        with self._exchange():
            for start in range(0, rows.shape[1], self._piece):
                pieces = rows[:, start : start + self._piece]
                for link in self._sockets.values():
                    link.sendall(pieces[self._rank].data)
                for peer in self._sockets:
                    self._read(peer, pieces[peer].data)
        return result.view(-1, *tensor.shape)

    def broadcast_(self, tensor: Tensor) -> Tensor:
        """Overwrite a contiguous tensor with the first rank's."""
        data = tensor.detach().view(-1).view(torch.uint8).numpy().data
        with self._exchange():
            if self._rank:
                self._read(0, data)
            else:
                for link in self._sockets.values():
                    link.sendall(data)
        return tensor

    def cut(self) -> None:
        """Make every exchange fail that a peer has not yet been sent its part of."""
        self.broken = True
        for link in self._sockets.values():
            with contextlib.suppress(OSError):  # closing would not tell the peer while a forked worker has a copy
                link.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.cut()  # half a message would be taken for the start of the next
            if isinstance(error, OSError):
                raise SpcoreError(
                    f"A rank of the group has failed or left in the middle of a decoding step ({error}). "
                    "See that rank's own error. The next call of the model on every rank connects them again."
                ) from error
            raise

    def _read(self, peer: int, into: memoryview) -> None:
        patience = time.monotonic() + _SPIN_SECONDS
        while not self._pollers[peer].poll(0) and time.monotonic() < patience:
            os.sched_yield()
        while into:
            count = self._sockets[peer].recv_into(into)
            if not count:
                raise ConnectionError(f"rank {peer} closed its link")
            into = into[count:]
