"""Collectives over Unix sockets, between CPU ranks of one node. `DecodingChannel` says what they are for."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import tempfile
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from spcore.distributed.group import Group
from spcore.errors import SpcoreError

_SPIN_SECONDS = 2e-3  # ranks in step arrive within this, and waking a core that has gone idle is slow
_RANK_BYTES = 4  # the first message on a socket is the rank that has connected


class UnixSockets:
    """One rank's sockets, one to each other rank.

    Attributes:
        is_shut_down: whether `shut_down` was called. The sockets are then of no further use.
    """

    def __init__(self, rank: int, sockets: dict[int, socket.socket], piece_bytes: int, timeout: float) -> None:
        self.is_shut_down = False
        self._rank = rank
        self._sockets = sockets
        self._piece_bytes = piece_bytes
        self._pollers = {peer: select.poll() for peer in sockets}
        for peer, connection in sockets.items():
            connection.settimeout(timeout)
            self._pollers[peer].register(connection, select.POLLIN)
            weakref.finalize(self, connection.close)

    @classmethod
    def connect(cls, group: Group, timeout: float) -> UnixSockets | None:
        """A collective. Returns None on all ranks unless each can reach every other."""
        with contextlib.ExitStack() as close_always, contextlib.ExitStack() as close_on_failure:
            listener = _listen(close_always)
            offered = group.all_gather_objects(None if listener is None else _address_of(listener))
            addresses = [address for address in offered if address is not None]
            if listener is None or len(addresses) < group.size:
                return None

            # Each rank connects to those below it, and then accepts those above it.
            sockets = {}
            with contextlib.suppress(OSError):  # a peer is on another node, or in another container
                for peer in range(group.rank):
                    connection = close_on_failure.enter_context(socket.socket(socket.AF_UNIX))
                    connection.settimeout(timeout)
                    connection.connect(addresses[peer].path)
                    connection.sendall(group.rank.to_bytes(_RANK_BYTES))
                    sockets[peer] = connection
            if not all(group.all_gather_objects(len(sockets) == group.rank)):
                return None
            for _ in range(group.rank + 1, group.size):
                connection = close_on_failure.enter_context(listener.accept()[0])
                peer = int.from_bytes(connection.recv(_RANK_BYTES, socket.MSG_WAITALL))
                sockets[peer] = connection
            close_on_failure.pop_all()
        piece_bytes = min(address.buffer_bytes for address in addresses) // 4
        return cls(group.rank, sockets, piece_bytes, timeout)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, of one shape, as `[ranks, ...]`."""
        ranks = len(self._sockets) + 1
        result = torch.stack([tensor.detach().flatten()] * ranks)
        bytes_by_rank = result.view(torch.uint8).numpy()
        with self._shut_down_on_error():
            # All ranks write before they read, which would block unless a piece fits into a socket's buffer.
            for start in range(0, bytes_by_rank.shape[1], self._piece_bytes):
                pieces = bytes_by_rank[:, start : start + self._piece_bytes]
                for connection in self._sockets.values():
                    connection.sendall(pieces[self._rank].data)
                for peer in self._sockets:
                    self._read(peer, pieces[peer].data)
        return result.view(-1, *tensor.shape)

    def broadcast_(self, tensor: Tensor) -> Tensor:
        """Overwrite a contiguous tensor with the first rank's."""
        data = tensor.detach().view(-1).view(torch.uint8).numpy().data
        with self._shut_down_on_error():
            if self._rank == 0:
                for connection in self._sockets.values():
                    connection.sendall(data)
            else:
                self._read(0, data)
        return tensor

    def shut_down(self) -> None:
        """Make every peer raise that waits for data from this rank, now or later."""
        self.is_shut_down = True
        for connection in self._sockets.values():
            with contextlib.suppress(OSError):
                # `close` would not tell the peer while a forked data loader worker has a copy of the socket.
                connection.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def _shut_down_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.shut_down()  # half a message would be taken for the start of the next
            if isinstance(error, OSError):
                raise SpcoreError(
                    f"A rank of the group has failed or left in the middle of a decoding step ({error}). "
                    "See that rank's own error. The next call of the model on every rank connects them again."
                ) from error
            raise

    def _read(self, peer: int, buffer: memoryview) -> None:
        spin_until = time.monotonic() + _SPIN_SECONDS
        while not self._pollers[peer].poll(0) and time.monotonic() < spin_until:
            os.sched_yield()
        while buffer:
            received = self._sockets[peer].recv_into(buffer)
            if received == 0:
                raise ConnectionError(f"rank {peer} closed its socket")
            buffer = buffer[received:]


class _Address(NamedTuple):
    path: str
    buffer_bytes: int


def _listen(cleanup: contextlib.ExitStack) -> socket.socket | None:
    """A socket that listens in a temporary folder, which is closed to other users. None if there can be none."""
    try:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="spcore-"))
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(os.path.join(folder, "link"))
        listener.listen(socket.SOMAXCONN)
    except (OSError, AttributeError):  # the second, on a system without Unix sockets
        return None
    return listener


def _address_of(listener: socket.socket) -> _Address:
    return _Address(listener.getsockname(), listener.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF))
