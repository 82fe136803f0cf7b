"""Tensors that have their whole shape, but are put together only if some code really reads them.

Embeddings and layers return these. The next layer, the final norm and the LM head take the shard out again, so the
usual model never gathers. Any other code before, between or after the layers gets the whole tensor, and so stays exact.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeGuard

import numpy as np
import torch
from torch import Tensor

from spcore.compat.torch import VIEW_BASE, DisableTorchFunctionSubclass, make_wrapper_subclass, tree_map_only
from spcore.distributed import collectives, runs
from spcore.distributed.group import Group
from spcore.distributed.layout import Layout
from spcore.distributed.selection import Selection
from spcore.thread_value import ThreadValue

# The functions that ask about a tensor without reading its values.
METADATA_FUNCTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad", "layout")),
    *(getattr(Tensor, name).__get__ for name in ("is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", VIEW_BASE)),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__, torch.is_floating_point),
}
# From the gradient of a whole tensor to that of what it was made from.
Adjoint = Callable[[Tensor], Tensor]
# By torch function: `rule(*args, **kwargs)` gives its result without assembling anything, or else `NotImplemented`.
# `model/prologue/rules.py` fills this in.
rules: dict[Any, Callable[..., Any]] = {}


class GraphRecorder(Protocol):
    """Is told where a call's autograd graph enters and leaves the shards, so that it can average the gradients."""

    def note(self, result: Tensor) -> None: ...

    def note_split(self, local: Tensor) -> None: ...


graph_recorder: ThreadValue[GraphRecorder | None] = ThreadValue(None)


class Lazy(Tensor):
    """A subclass supplies `_assemble`, and may answer some operations without it in `_shortcut`.

    Attributes:
        assembled: The whole tensor, once something has read it.
        has_views: Whether a lazy view has been made of it.
    """

    assembled: Tensor | None
    has_views = False
    _relatives: tuple[weakref.ref[Lazy], ...] = ()  # its base and its views
    _tracks_gradients: bool
    _history: tuple[bool, object]  # of `assembled`, when this tensor's own last agreed with it

    @classmethod
    def make(cls, shape: tuple[int, ...], dtype: torch.dtype, source: Tensor, adjoint: Adjoint) -> Self:
        """A custom autograd function bypasses `__torch_function__`; its gradient reaches `source` through `adjoint`."""
        lazy = _MakeLazy.apply(source, cls, shape, dtype, adjoint)
        lazy.assembled = None
        lazy._tracks_gradients = torch.is_grad_enabled()
        return lazy

    @property
    def is_split(self) -> bool:
        """Once the whole tensor exists, it may have been changed in place or given a hook, so it alone counts."""
        return self.assembled is None

    def whole(self) -> Tensor:
        if self.assembled is None:
            with torch.set_grad_enabled(self._tracks_gradients):
                self.assembled = self._assemble()
            self._history = _history_of(self.assembled)
        return self.assembled

    def on(self, layout: Layout, token_shape: tuple[int, ...]) -> Tensor | None:
        """This rank's tokens `[n, ...]` under a layout, or None if they have to be taken from the whole tensor.

        Every rank must call it. The tensor's first dimensions are `token_shape`, or broadcast to it.
        """
        return None

    def redirect_gradient(self, source: Tensor, adjoint: Adjoint) -> None:
        """After a change in place: what `make` has said of the gradient no longer holds."""
        with DisableTorchFunctionSubclass():  # autograd detaches the tensor, which would read it
            _Redirect.apply(self, source, adjoint)

    def _follow_whole(self) -> None:
        """If the whole tensor has been changed in place, a custom autograd function must not bypass that change."""
        whole = self.assembled
        if whole is not None and torch.is_grad_enabled() and _history_of(whole) != self._history:
            self._follow_change(source=None)

    def _follow_change(self, source: Lazy | None) -> None:
        """The change has reached all tensors that share its memory. `source` is the one that has passed it on."""
        whole = self.whole()
        self._history = _history_of(whole)
        self.redirect_gradient(whole, lambda grad: grad)
        for reference in self._relatives:
            relative = reference()
            if relative is not None and relative is not source:
                relative._follow_change(source=self)

    def add_view(self, view: Lazy) -> None:
        """`view`, once it is read, shares this tensor's memory."""
        self.has_views = True
        self._relatives += (weakref.ref(view),)
        view._relatives += (weakref.ref(self),)

    def _assemble(self) -> Tensor:
        raise NotImplementedError

    def _shortcut(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of `function(self, *args, **kwargs)`, or `NotImplemented` if that needs the whole tensor."""
        return NotImplemented

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args and isinstance(args[0], Lazy) else None
        if function in METADATA_FUNCTIONS:
            if first is not None:
                first._follow_whole()  # it may have been changed through a view
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs)

        result = NotImplemented
        if first is not None and first.is_split:
            result = first._shortcut(function, args[1:], kwargs)
        if result is NotImplemented and function in rules:
            result = rules[function](*args, **kwargs)
        if result is NotImplemented:
            args, kwargs = tree_map_only(Lazy, Lazy.whole, (args, kwargs))
            result = function(*args, **kwargs)
            if first is not None:
                first._follow_whole()
        return result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Lazy, Lazy._data, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _data(self) -> Tensor:
        """Below autograd, where no graph can be recorded, so the result must not be kept as `assembled`."""
        if self.assembled is not None:
            return self.assembled.detach()
        with torch.no_grad():
            return self._assemble().detach()


class _MakeLazy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, source: Tensor, cls: type[Lazy], shape: tuple[int, ...], dtype: torch.dtype, adjoint: Adjoint
    ) -> Lazy:
        ctx.adjoint = adjoint
        return make_wrapper_subclass(cls, shape, dtype=dtype, device=source.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.adjoint(grad), None, None, None, None


class _Redirect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: Lazy, source: Tensor, adjoint: Adjoint) -> Lazy:
        ctx.adjoint = adjoint
        ctx.mark_dirty(lazy)
        return lazy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.adjoint(grad), None


def _history_of(tensor: Tensor) -> tuple[bool, object]:
    return tensor.requires_grad, tensor.grad_fn


class Sharded(Lazy):
    """A tensor `[*token_shape, ...]`, of which this rank holds only its own tokens.

    Attributes:
        local: `[n, ...]`, this rank's tokens.
        token_layout: Which rank holds which tokens.
        token_shape: The dimensions that count tokens: `(batch size, length)`, or `(length,)`.
    """

    local: Tensor
    token_layout: Layout
    token_shape: tuple[int, ...]

    @classmethod
    def of(cls, local: Tensor, layout: Layout, token_shape: tuple[int, ...]) -> Sharded:
        def adjoint(grad: Tensor) -> Tensor:
            return collectives.push(grad.flatten(0, len(token_shape) - 1), layout.everything)

        if graph_recorder.value is not None:
            graph_recorder.value.note(local)
        sharded = cls.make((*token_shape, *local.shape[1:]), local.dtype, local, adjoint)
        sharded.local = local
        sharded.token_layout = layout
        sharded.token_shape = token_shape
        return sharded

    @classmethod
    def evenly(cls, tensor: Tensor, group: Group) -> Sharded:
        """`tensor [..., features]` as it is, if it is still a shard; otherwise split into equal parts."""
        if is_shard(tensor) and len(tensor.token_shape) == tensor.ndim - 1:
            return tensor
        token_shape = tuple(tensor.shape[:-1])
        layout = Layout.contiguous(group, math.prod(token_shape))
        local = tensor.on(layout, token_shape) if isinstance(tensor, Lazy) else None
        if local is None:
            local = enter_shard(assemble(tensor).reshape(-1, tensor.shape[-1]), layout)
        return cls.of(local, layout, token_shape)

    def with_local(self, local: Tensor) -> Sharded:
        """The same tokens with other values, such as a token-wise function's of `self.local`."""
        return Sharded.of(local, self.token_layout, self.token_shape)

    def overwrite(self, local: Tensor) -> None:
        """A change in place, which views would not follow. The old shard is not written to."""
        self.local = local
        self.redirect_gradient(self.with_local(local), lambda grad: grad)

    def selection(self) -> Selection:
        return Selection.of_all(self.local, self.token_layout, self.token_shape)

    def on(self, layout: Layout, token_shape: tuple[int, ...]) -> Tensor | None:
        if not self.is_split or layout.group is not self.token_layout.group:
            return None
        if self.token_shape == token_shape:
            return self.token_layout.moved_to(layout, self.local)
        return broadcast_onto(self.selection(), layout, token_shape)

    def _assemble(self) -> Tensor:
        return self.token_layout.gather(self.local).unflatten(0, self.token_shape)

    def _shortcut(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`hidden[:, positions, :]`, as `logits_to_keep` does it, fetches only those positions.

        `hidden.view(-1, features)`, as a fused loss does it, fetches nothing.
        """
        if function is Tensor.view and args == (-1, self.shape[-1]) and len(self.token_shape) == self.ndim - 1:
            return Flattened.of(self)
        if function is not Tensor.__getitem__ or len(self.token_shape) != 2:
            return NotImplemented
        index = args[0]
        if not isinstance(index, tuple) or len(index) != 3:
            return NotImplemented
        batch_rows, positions, features = index
        if not (takes_all(batch_rows) and takes_all(features) and isinstance(positions, int | slice | Tensor)):
            return NotImplemented
        return self if takes_all(positions) else self._fetch_positions(positions)

    def _fetch_positions(self, positions: int | slice | Tensor) -> Tensor:
        layout = self.token_layout
        if isinstance(positions, Tensor):
            positions = positions.cpu()
        numbers = torch.arange(layout.total, device="cpu").view(self.token_shape)[:, positions]
        distinct, places = np.unique(numbers.numpy(), return_inverse=True)
        fetched = layout.fetch(self.local, [runs.from_numbers(distinct)] * layout.size)
        return fetched[torch.from_numpy(places).view(numbers.shape).to(self.device)]


class Flattened(Lazy):
    """`source.view(-1, features)`. Once it is read, it is a true view of the whole `source`."""

    source: Sharded

    @classmethod
    def of(cls, source: Sharded) -> Flattened:
        whole_shape = source.shape
        shape = (source.token_layout.total, whole_shape[-1])
        flattened = cls.make(shape, source.dtype, source, lambda grad: grad.reshape(whole_shape))
        flattened.source = source
        source.add_view(flattened)
        return flattened

    def _assemble(self) -> Tensor:
        return self.source.whole().view(self.shape)


def broadcast_onto(selection: Selection, layout: Layout, token_shape: tuple[int, ...]) -> Tensor | None:
    """`Lazy.on` for a selection. One batch row may serve all, as a rotary table's does."""
    own_shape = selection.rows.shape
    if own_shape not in (token_shape, (1, *token_shape[1:])):
        return None
    return selection.with_rows(np.broadcast_to(selection.rows, token_shape)).on(layout)


def takes_all(index: object) -> bool:
    return isinstance(index, slice) and index in (slice(None), slice(0, None))


def is_shard(value: object) -> TypeGuard[Sharded]:
    return isinstance(value, Sharded) and value.is_split


def assemble(tensor: Tensor) -> Tensor:
    """An ordinary tensor, for code that must not meet a lazy one."""
    return tensor.whole() if isinstance(tensor, Lazy) else tensor


def enter_shard(whole: Tensor, layout: Layout) -> Tensor:
    """`layout.split`, where replicated code hands over to split code. `whole` gets its true gradient on every rank.

    So does all that it was computed from, be that a weight, a hook's perturbation or a tensor that retains its own.
    """
    if not (whole.requires_grad and torch.is_grad_enabled()):
        return layout.split(whole)
    if layout.size == 1:
        local = whole.view_as(whole)
    else:
        local = collectives.scatter(whole, layout.tokens(whole.device), layout.everything)
    if graph_recorder.value is not None:
        graph_recorder.value.note_split(local)
    return local
