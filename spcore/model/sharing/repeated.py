"""The lazy tensor that the layers of a shared pass return. It has a row for each token, and holds one for each node."""

from __future__ import annotations

from typing import Any, TypeGuard

import torch
from torch import Tensor

from spcore.kit.lazy import Sharded, takes_all
from spcore.kit.selected import Selected


class Repeated(Selected):
    """`source[rows]`. A token-wise function of it is that function of `source`, with the same `rows`."""

    @property
    def source(self) -> Sharded:
        """`[nodes, ...]`."""
        selection = self.selection()
        return Sharded.of(selection.local, selection.layout, (selection.layout.total,))

    def _shortcut(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What stands between a decoder and its loss, as for a `Sharded`."""
        selection = self.selection()
        if selection.rows.ndim != 2 or self.ndim != 3:
            return NotImplemented
        if function is Tensor.view and args == (-1, self.shape[-1]):
            return Selected.view_of(self, selection.with_rows(selection.rows.ravel()), lambda whole: whole.view(*args))
        if function is not Tensor.__getitem__ or not isinstance(args[0], tuple) or len(args[0]) != 3:
            return NotImplemented
        batch_rows, positions, features = args[0]
        if not (takes_all(batch_rows) and takes_all(features) and isinstance(positions, int | slice | Tensor)):
            return NotImplemented
        if takes_all(positions):
            return self
        if isinstance(positions, Tensor):
            positions = positions.cpu()
        return selection.with_rows(torch.from_numpy(selection.rows)[:, positions].numpy()).whole()


def is_repeated(value: object) -> TypeGuard[Repeated]:
    """Whether it is a `Repeated` that nothing has read."""
    return isinstance(value, Repeated) and value.is_split
