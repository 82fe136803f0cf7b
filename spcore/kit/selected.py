"""The lazy tensor that the model gets when it reorders, cuts or joins others."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeGuard

from torch import Tensor

from spcore.distributed.group import Group
from spcore.distributed.layout import Layout
from spcore.distributed.selection import Selection
from spcore.kit.lazy import Lazy, Sharded, broadcast_onto


class Selected(Lazy):
    """A `Selection` that looks like a tensor.

    A view follows its base. Once either has been read, both are whole and share their memory, as in the stock model.

    Attributes:
        has_gaps: Whether it is a view that skips or repeats features, and so is not contiguous.
    """

    has_gaps = False
    _selection: Selection
    _viewed: tuple[Lazy, Callable[[Tensor], Tensor]] | None  # a view's base, and how it is taken from that

    @classmethod
    def of(cls, selection: Selection) -> Selected:
        local = selection.local
        selected = cls.make((*selection.rows.shape, *local.shape[1:]), local.dtype, local, selection.adjoint())
        selected._selection = selection
        selected._viewed = None
        return selected

    @classmethod
    def view_of(cls, base: Lazy, selection: Selection, take: Callable[[Tensor], Tensor]) -> Selected:
        view = cls.of(selection)
        view._viewed = (base, take)
        view.has_gaps = not is_dense(base)
        base.add_view(view)
        return view

    @property
    def is_split(self) -> bool:
        return self.assembled is None and (self._viewed is None or self._viewed[0].is_split)

    @property
    def can_overwrite(self) -> bool:
        return self.is_split and self._viewed is None and not self.has_views

    @property
    def viewed(self) -> Lazy | None:
        """The tensor of which it is a view."""
        return None if self._viewed is None else self._viewed[0]

    @property
    def token_shape(self) -> tuple[int, ...]:
        return self._selection.rows.shape

    def selection(self) -> Selection:
        return self._selection

    def overwrite(self, selection: Selection) -> None:
        self._selection = selection
        self.redirect_gradient(selection.local, selection.adjoint())

    def on(self, layout: Layout, token_shape: tuple[int, ...]) -> Tensor | None:
        if not self.is_split or layout.group is not self._selection.layout.group:
            return None
        return broadcast_onto(self._selection, layout, token_shape)

    def _assemble(self) -> Tensor:
        if self._viewed is None:
            return self._selection.whole()
        base, take = self._viewed
        return take(base.whole())


Split = Sharded | Selected


def is_split(value: object) -> TypeGuard[Split]:
    """Whether it is a tensor whose tokens are spread over several ranks, and that nothing has read."""
    if not isinstance(value, Split) or not value.is_split:
        return False
    return isinstance(value, Selected) or value.token_layout.size > 1


def is_dense(tensor: Lazy) -> bool:
    """Whether the whole tensor would be contiguous."""
    return not (isinstance(tensor, Selected) and tensor.has_gaps)


def as_sharded(tensor: Split) -> Sharded:
    """The same tensor, with each token on the rank where it is now."""
    if isinstance(tensor, Sharded):
        return tensor
    return Sharded.of(*tensor.selection().in_place(), tensor.token_shape)


def group_of(tensor: Split) -> Group:
    return (tensor.token_layout if isinstance(tensor, Sharded) else tensor.selection().layout).group


def local_of(tensor: Split) -> Tensor:
    """The part of it, or of what it is picked from, that this rank holds."""
    return tensor.local if isinstance(tensor, Sharded) else tensor.selection().local


def features_of(tensor: Split) -> tuple[int, ...]:
    return tuple(tensor.shape[len(tensor.token_shape) :])
