"""Tensors that have their whole shape, but are put together only if some code really reads them.

Layers return these. The next layer, the final norm and the LM head take the shard out again, so the usual model
never gathers. Any other code between or after the layers gets the whole tensor, and so stays exact.
"""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcore.compat.torch import DisableTorchFunctionSubclass, make_wrapper_subclass, tree_map_only
from spcore.distributed import collectives, runs
from spcore.distributed.layout import Layout
from spcore.model.scope import scope

FACTS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad", "layout")),
    *(getattr(Tensor, name).__get__ for name in ("is_cpu", "is_meta", "is_nested", "is_sparse")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__, torch.is_floating_point),
}


class Lazy(Tensor):
    """A subclass supplies `_assemble`, and may answer some operations without it in `_shortcut`."""

    assembled: Tensor | None

    @classmethod
    def make(
        cls, shape: tuple[int, ...], dtype: torch.dtype, source: Tensor, adjoint: Callable[[Tensor], Tensor]
    ) -> Any:
        """A custom autograd function bypasses `__torch_function__`; its gradient reaches `source` through `adjoint`."""
        lazy = _Stand.apply(source, cls, shape, dtype, adjoint)
        lazy.assembled, lazy._tracks = None, torch.is_grad_enabled()
        return lazy

    def whole(self) -> Tensor:
        if self.assembled is None:
            with torch.set_grad_enabled(self._tracks):  # type: ignore[attr-defined]
                self.assembled = self._assemble()
        return self.assembled

    def _assemble(self) -> Tensor:
        raise NotImplementedError

    def _shortcut(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return NotImplemented

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in FACTS:
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if args and isinstance(args[0], Lazy) and args[0].assembled is None:
            result = args[0]._shortcut(function, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        args, kwargs = tree_map_only(Lazy, Lazy.whole, (args, kwargs))
        return function(*args, **kwargs)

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


class _Stand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, cls: type, shape: tuple[int, ...], dtype: torch.dtype, adjoint: Any) -> Any:
        ctx.adjoint = adjoint
        return make_wrapper_subclass(cls, shape, dtype=dtype, device=source.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.adjoint(grad), None, None, None, None


class Sharded(Lazy):
    """`[*leading, ...]`, of which this rank holds `local [rows, ...]`. The leading dimensions count the tokens."""

    local: Tensor
    tokens: Layout
    leading: tuple[int, ...]

    @classmethod
    def of(cls, local: Tensor, layout: Layout, leading: tuple[int, ...]) -> Sharded:
        def adjoint(grad: Tensor) -> Tensor:
            return collectives.push(grad.flatten(0, len(leading) - 1), layout.everything)

        if scope.call is not None:
            scope.call.graph.note(local)
        sharded = cls.make((*leading, *local.shape[1:]), local.dtype, local, adjoint)
        sharded.local, sharded.tokens, sharded.leading = local, layout, leading
        return sharded

    @classmethod
    def evenly(cls, tensor: Tensor, group: Any) -> Sharded:
        """`tensor [..., features]` as it is, if it is still a shard; otherwise cut into equal parts."""
        if is_shard(tensor) and len(tensor.leading) == tensor.ndim - 1:  # type: ignore[attr-defined]
            return tensor  # type: ignore[return-value]
        layout = Layout.contiguous(group, math.prod(tensor.shape[:-1]))
        return cls.of(enter_shard(tensor.reshape(-1, tensor.shape[-1]), layout), layout, tuple(tensor.shape[:-1]))

    def _assemble(self) -> Tensor:
        return self.tokens.gather(self.local).unflatten(0, self.leading)

    def _shortcut(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`hidden[:, positions, :]`, as `logits_to_keep` does it, fetches only those positions."""
        index = args[0] if function is Tensor.__getitem__ and len(self.leading) == 2 else None
        if not isinstance(index, tuple) or len(index) != 3 or not (_is_all(index[0]) and _is_all(index[2])):
            return NotImplemented
        if _is_all(index[1]):
            return self
        if not isinstance(index[1], int | slice | Tensor):
            return NotImplemented
        chosen = index[1].cpu() if isinstance(index[1], Tensor) else index[1]
        numbers = torch.arange(self.tokens.total, device="cpu").view(self.leading)[:, chosen]
        wanted, inverse = np.unique(numbers.numpy(), return_inverse=True)
        fetched = self.tokens.fetch(self.local, [runs.from_numbers(wanted)] * self.tokens.size)
        return fetched[torch.from_numpy(inverse).view(numbers.shape).to(self.device)]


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
    if scope.call is not None:
        scope.call.graph.note_split(local)
    return local


def _is_all(index: Any) -> bool:
    return isinstance(index, slice) and index in (slice(None), slice(0, None))


def is_shard(value: Any) -> bool:
    """Once the whole tensor exists, it may have been changed in place or given a hook, so it alone counts."""
    return isinstance(value, Sharded) and value.assembled is None


def map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """Apply `function` to the tensors in nested containers. A container in which nothing changes is kept."""
    if isinstance(value, Tensor):
        return function(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, list | tuple):
        items = [map_tensors(item, function) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _map_dataclass(value, function)
    changed = _changed(value, function) if isinstance(value, MutableMapping) else None
    return type(value)({**value, **changed}) if changed else value


def _changed(items: Mapping[str, Any], function: Callable[[Tensor], Any]) -> dict[str, Any]:
    return {name: new for name, item in items.items() if (new := map_tensors(item, function)) is not item}


def _map_dataclass(value: Any, function: Callable[[Tensor], Any]) -> Any:
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    # Models also hang results on an output class that has no field for them.
    extras = {k: v for k, v in vars(value).items() if k not in fields} if isinstance(value, Mapping) else {}
    changed = _changed({**fields, **extras}, function)
    if not changed:
        return value
    twin = dataclasses.replace(value, **{name: new for name, new in changed.items() if name in fields})
    for name, item in extras.items():
        setattr(twin, name, changed.get(name, item))
    if isinstance(value, OrderedDict):  # `output[1]` goes by the order in which the model has set its results
        for name in filter(twin.__contains__, value):
            twin.move_to_end(name)
    return twin
