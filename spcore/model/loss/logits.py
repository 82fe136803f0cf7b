"""Logits that are never built whole: the head runs chunk by chunk, with the model's own scaling replayed on each."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor, nn

from spcore.attention.kernels.contract import compute_dtype
from spcore.errors import SpcoreError
from spcore.kit.lazy import Lazy, Sharded
from spcore.model.gradients.graph import CallGraph
from spcore.model.patching.replay import checkpoint_chunks
from spcore.model.split.state import Reduce
from spcore.model.wrappers.gathering import as_one_call

_CASTS = frozenset(("float", "to", "contiguous"))
_POINTWISE = _CASTS | {"mul", "__mul__", "__rmul__", "div", "__truediv__", "__div__", "tanh", "sigmoid"}
_CHUNK_LOGITS_ON_CPU = 1 << 20
_CHUNK_LOGITS_ON_DEVICE = 1 << 28
_MIN_CHUNK_TOKENS = 256  # fewer would spend the time on adding up the head's gradient


class _Operation(NamedTuple):
    """`function(logits, *args, **kwargs)`, point-wise and with constant arguments, such as a soft cap's steps."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class LazyLogits(Lazy):
    """`head(hidden)`, followed by the `operations`. It keeps its call's `graph`, as it may be read after that."""

    hidden: Sharded
    head: nn.Module
    operations: tuple[_Operation, ...]
    graph: CallGraph

    @classmethod
    def of(
        cls, hidden: Sharded, head: nn.Module, graph: CallGraph, operations: tuple[_Operation, ...] = ()
    ) -> LazyLogits:
        shape = (*hidden.token_shape, cast(int, head.out_features))
        no_logits = hidden.local.new_empty(0, shape[-1], dtype=compute_dtype(hidden.local))
        dtype = _replay(operations, no_logits).dtype
        logits = cls.make(shape, dtype, hidden.local, refuse_gradient)
        logits.hidden = hidden
        logits.head = head
        logits.operations = operations
        logits.graph = graph
        return logits

    @property
    def only_casts(self) -> bool:
        return all(operation.function.__name__ in _CASTS for operation in self.operations)

    def count_chunks(self, tokens: int) -> int:
        """Enough to bound a chunk's size; and four, unless there are very few tokens."""
        logits_limit = _CHUNK_LOGITS_ON_CPU if self.hidden.local.is_cpu else _CHUNK_LOGITS_ON_DEVICE
        token_limit = max(logits_limit // self.shape[-1], _MIN_CHUNK_TOKENS)
        return max(math.ceil(tokens / token_limit), min(tokens // 4, 4), 1)

    def computation(self) -> Callable[[Tensor], Tensor]:
        """From hidden states to their logits. It does not hold this tensor, so a checkpoint may keep it."""
        head, operations = self.head, self.operations
        return lambda hidden: _replay(operations, head(hidden))

    def reduce(self, function: Reduce) -> Tensor:
        """Apply `function` to this rank's logits, a chunk at a time; the backward pass computes each chunk again."""
        return as_one_call(self.head, self.hidden.local, partial(self.reduce_gathered, function))

    def reduce_gathered(self, function: Reduce, local: Tensor) -> Tensor:
        """`reduce`, from inside `as_one_call`, which has gathered the head's weights and passes the shard `local`."""
        compute, layout = self.computation(), self.hidden.token_layout

        def reduce_chunk(hidden: Tensor, tokens: Tensor) -> Tensor:
            return function(compute(hidden), tokens)

        count = self.count_chunks(max(layout.counts))  # the same on all ranks, in case the user's hooks communicate
        # A rank with fewer tokens than chunks repeats some, since not every head takes an empty input.
        has_too_few = len(local) < count
        indices = torch.arange(max(len(local), count), device=self.device) % len(local)
        hidden = local[indices] if has_too_few else local
        token_chunks = layout.tokens(self.device)[indices].tensor_split(count)
        hidden_chunks = hidden.split([len(chunk) for chunk in token_chunks])
        chunks = zip(hidden_chunks, token_chunks, strict=True)
        values = torch.cat(checkpoint_chunks(reduce_chunk, chunks, self.head.modules()))
        return values[: len(local)].clone() if has_too_few else values

    def _assemble(self) -> Tensor:
        local = self.computation()(self.hidden.local)
        self.graph.note(local)
        return self.hidden.with_local(local).whole()

    def _shortcut(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_pointwise = getattr(function, "__name__", "") in _POINTWISE
        if not is_pointwise or not all(_is_constant(value, self.device) for value in (*args, *kwargs.values())):
            return NotImplemented
        return self.followed_by(function, args, kwargs)

    def followed_by(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LazyLogits:
        operations = (*self.operations, _Operation(function, args, kwargs))
        return self.of(self.hidden, self.head, self.graph, operations)


def _replay(operations: tuple[_Operation, ...], logits: Tensor) -> Tensor:
    for function, args, kwargs in operations:
        logits = function(logits, *args, **kwargs)
    return logits


def _is_constant(value: object, device: torch.device) -> bool:
    if isinstance(value, Tensor):
        return not isinstance(value, Lazy) and value.ndim == 0
    if isinstance(value, torch.device):
        return value == device
    return isinstance(value, int | float | torch.dtype)


def refuse_gradient(grad: Tensor) -> NoReturn:
    raise SpcoreError("The model hands its logits to a custom autograd function. Parallelize with keep_logits=True.")
