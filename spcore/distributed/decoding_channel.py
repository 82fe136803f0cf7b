"""The small collectives of a generation, made so that one CPU rank's failure ends the generation on all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from spcore.compat.torch import host_timeout
from spcore.distributed.group import Group
from spcore.distributed.unix_sockets import UnixSockets


class DecodingChannel:
    """Carries a decoding step's collectives: over Unix sockets between CPU ranks of one node, else over the group.

    gloo cannot cancel a collective. If one rank is interrupted, its peers wait for the group's timeout, and the group
    is of no use afterwards. A socket can be shut down, which makes the peers raise at once, and be connected again.

    The sockets connect on first use, which is a collective of the group.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self._sockets: UnixSockets | None = None
        self._has_tried_to_connect = False
        self._is_generating = False

    def __deepcopy__(self, memo: dict[int, object]) -> DecodingChannel:
        return self

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Around a whole `generate`. An error anywhere inside shuts the sockets down, so no peer is left waiting."""
        was_generating = self._is_generating
        self._is_generating = True
        try:
            yield
        except BaseException:
            if self._sockets is not None:
                self._sockets.shut_down()
            raise
        finally:
            self._is_generating = was_generating

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, of one shape, as `[ranks, ...]`. Not differentiable."""
        sockets = self._sockets_for(tensor)
        if sockets is None:
            return self.group.all_gather(tensor)
        return sockets.all_gather(tensor)

    def broadcast_(self, tensor: Tensor) -> Tensor:
        """Overwrite a contiguous tensor with the first rank's."""
        sockets = self._sockets_for(tensor) if self._is_generating else None
        if sockets is None:
            return self.group.broadcast_(tensor)
        return sockets.broadcast_(tensor)

    def all_gather_ints(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's numbers, at the start of a call of the model. This is also how the ranks recover.

        Outside `generating` the numbers go over the group, with a flag that says whether this rank's sockets are shut
        down. If any rank's are, all drop theirs, and connect again on next use.
        """
        is_shut_down = self._sockets is not None and self._sockets.is_shut_down
        mine = torch.tensor([*numbers, is_shut_down], device="cpu")
        gathered = self.all_gather(mine) if self._is_generating else self.group.all_gather(mine)
        by_rank = gathered.tolist()
        if any(theirs[-1] for theirs in by_rank):
            self._sockets = None
            self._has_tried_to_connect = False
        return [theirs[:-1] for theirs in by_rank]

    def _sockets_for(self, tensor: Tensor) -> UnixSockets | None:
        if not tensor.is_cpu or self.group.size == 1 or tensor.numel() == 0:
            return None
        if not self._has_tried_to_connect:
            if self.group.backends.get("cpu") == "gloo":
                self._sockets = UnixSockets.connect(self.group, host_timeout(self.group.process_group))
            self._has_tried_to_connect = True
        return self._sockets
