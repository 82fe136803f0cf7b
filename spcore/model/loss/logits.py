"""Logits that are never built whole: the head is run tile by tile, with the model's own scaling replayed on each."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from spcore.attention.kernels.contract import compute_dtype
from spcore.errors import SpcoreError
from spcore.kit.lazy import Lazy, Sharded
from spcore.model.gradients.graph import CallGraph
from spcore.model.patching.replay import checkpoint_tiles
from spcore.model.wrappers.gathering import as_one_call

Step = tuple[Callable[..., Tensor], tuple[Any, ...], dict[str, Any]]
# reduce(logits [n, vocabulary], token numbers [n]) -> [n, ...]
Reduce = Callable[[Tensor, Tensor], Tensor]

_CASTS = frozenset(("float", "to", "contiguous"))
_POINTWISE = _CASTS | {"mul", "__mul__", "__rmul__", "div", "__truediv__", "__div__", "tanh", "sigmoid"}
_TILE_ELEMENTS = {True: 1 << 20, False: 1 << 28}  # on the host, and off it
_MIN_TILE_ROWS = 256  # fewer would spend the time on adding up the head's gradient


class LazyLogits(Lazy):
    hidden: Sharded
    head: nn.Module
    steps: tuple[Step, ...]
    graph: CallGraph  # they may be read after the call

    @classmethod
    def of(cls, hidden: Sharded, head: nn.Module, graph: CallGraph, steps: tuple[Step, ...] = ()) -> LazyLogits:
        dtype = _replay(steps, hidden.local.new_empty(0, dtype=compute_dtype(hidden.local))).dtype
        logits = cls.make((*hidden.leading, head.out_features), dtype, hidden.local, _refuse_gradient)  # type: ignore[arg-type]
        logits.hidden, logits.head, logits.graph, logits.steps = hidden, head, graph, steps
        return logits

    @property
    def only_casts(self) -> bool:
        return all(step[0].__name__ in _CASTS for step in self.steps)

    def tiles(self, rows: int) -> int:
        """Into how many tiles to cut `rows` tokens."""
        limit = max(_TILE_ELEMENTS[self.hidden.local.is_cpu] // self.shape[-1], _MIN_TILE_ROWS)
        return max(math.ceil(rows / limit), min(rows // 4, 4), 1)

    def reduce(self, function: Reduce) -> Tensor:
        """Apply `function` to this rank's logits, a tile at a time; the backward pass computes each tile again."""
        return as_one_call(self.head, self.hidden.local, partial(self.reduce_gathered, function))

    def reduce_gathered(self, function: Reduce, local: Tensor) -> Tensor:
        """`reduce`, from inside `as_one_call`."""

        def tile(hidden: Tensor, tokens: Tensor) -> Tensor:
            return function(_replay(steps, head(hidden)), tokens)

        head, steps, layout = self.head, self.steps, self.hidden.tokens
        count = self.tiles(max(layout.counts))  # the same on all ranks, in case the user's hooks communicate
        # A rank with fewer rows than tiles repeats one, since not every head takes an empty input.
        rows = torch.arange(max(len(local), count), device=self.device) % len(local)
        padded = local if len(local) >= count else local[rows]
        tokens = layout.tokens(self.device)[rows].tensor_split(count)
        parts = zip(padded.split([len(part) for part in tokens]), tokens, strict=True)
        values = torch.cat(checkpoint_tiles(tile, parts, head.modules()))
        return values if len(local) >= count else values[: len(local)].clone()

    def _assemble(self) -> Tensor:
        local = _replay(self.steps, self.head(self.hidden.local))
        self.graph.note(local)
        return Sharded.of(local, self.hidden.tokens, self.hidden.leading).whole()

    def _shortcut(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        constants = all(_is_constant(value, self.device) for value in (*args, *kwargs.values()))
        if getattr(function, "__name__", "") not in _POINTWISE or not constants:
            return NotImplemented
        return LazyLogits.of(self.hidden, self.head, self.graph, (*self.steps, (function, args, kwargs)))


def _replay(steps: tuple[Step, ...], logits: Tensor) -> Tensor:
    for function, args, kwargs in steps:
        logits = function(logits, *args, **kwargs)
    return logits


def _is_constant(value: Any, device: torch.device) -> bool:
    if isinstance(value, Tensor):
        return not isinstance(value, Lazy) and value.ndim == 0
    return value == device if isinstance(value, torch.device) else isinstance(value, int | float | torch.dtype)


def _refuse_gradient(grad: Tensor) -> NoReturn:
    raise SpcoreError("The model hands its logits to a custom autograd function. Parallelize with keep_logits=True.")
