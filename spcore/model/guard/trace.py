"""One run of a module with its attention cut out, and all that is noted about it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor, nn

from spcore.attention.engine import Latent
from spcore.compat.torch import TorchDispatchMode, tensor_leaves
from spcore.kit.shard import Shard, running_shard
from spcore.model.guard.inputs import MEMORY_TOKENS
from spcore.model.guard.sandbox import python_modules
from spcore.model.hf.attention import probe_attention
from spcore.model.hf.masks import mask_collector
from spcore.thread_value import ThreadValue

aten = torch.ops.aten
_COUNTING = (aten.arange, aten.linspace)
_CHOOSING = (aten.topk, aten.argmax, aten.sort, aten.max)

probed_tokens: ThreadValue[int | None] = ThreadValue(None)  # how many the running probe has


class SplitAware(Exception):
    """Some code has asked for the current shard: a plugin has taught it about the split."""


class _NoShard:
    """The running shard during a probe. Any use of it raises."""

    def __getattr__(self, name: str) -> NoReturn:
        raise SplitAware

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise SplitAware


class Place(NamedTuple):
    """Where a tensor was seen. A `decisive` one leaves the proof: as a result, or into attention.

    The others only say which module is to blame, since a module may sort tokens that its parent puts back.
    """

    module: nn.Module
    decisive: bool
    number: int


@dataclass
class Trace(TorchDispatchMode):
    """Watches every operation of one run.

    Attributes:
        tokens: How many the module was given.
        stack: The modules that are running, outermost first.
        detailed: Whether to keep the tensors that are not decisive.
        seen: Copies of the tensors that passed between modules, in order.
        draws: Who made random draws, and of what shapes: an ordered set.
        counters: The modules that compute with the numbers of their tokens: an ordered set.
        router: The first module that chose among values, as a router chooses experts.
        dtypes: Those of all results.
    """

    tokens: int
    stack: list[nn.Module]
    detailed: bool
    seen: dict[Place, Tensor] = field(default_factory=dict)
    draws: dict[tuple[nn.Module, torch.Size], None] = field(default_factory=dict)
    counters: dict[nn.Module, None] = field(default_factory=dict)
    router: nn.Module | None = None
    dtypes: set[torch.dtype] = field(default_factory=set)

    def __post_init__(self) -> None:
        super().__init__()
        self._notes: Counter[tuple[nn.Module, bool]] = Counter()
        self._counted: dict[int, Tensor] = {}  # by id: token numbers, and what is computed from them

    def note(self, value: Any, *, decisive: bool) -> None:
        if not decisive and not self.detailed:
            return
        module = self.stack[-1]
        for tensor in tensor_leaves(value):
            self._notes[module, decisive] += 1
            self.seen[Place(module, decisive, self._notes[module, decisive])] = tensor.clone()

    def attention(self, query: Tensor, key: Tensor | Latent, value: Tensor) -> Tensor:
        """In the place of the attention function: each token sees itself alone, or its own tokens of a memory."""
        if isinstance(key, Latent):
            key, value = (tensor.transpose(0, 1)[None] for tensor in key.expand(key.values, *key.weights))
        tokens = query.shape[2]
        if key.shape[2] == (1 + MEMORY_TOKENS) * tokens:  # its own keys, and then the memory's
            own = self.attention(query, key[:, :, :tokens], value[:, :, :tokens])
            return own + self.attention(query, key[:, :, tokens:], value[:, :, tokens:])
        self.note((query, key, value), decisive=True)
        if key.shape[2] == MEMORY_TOKENS * tokens:
            value = value.unflatten(2, (tokens, MEMORY_TOKENS)).mean(3)
        return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2).contiguous()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        packet, module = function.overloadpacket, self.stack[-1]
        if packet is aten.native_dropout:
            self.draws[module, args[0].shape] = None
            return args[0].clone(), torch.ones_like(result[1])
        if packet in _CHOOSING:
            self.router = self.router or module
        if not isinstance(result, Tensor):
            return result
        self.dtypes.add(result.dtype)
        if torch.Tag.nondeterministic_seeded in function.tags and packet is not aten.randperm and result.numel():
            self.draws[module, result.shape] = None
            return result.fill_(1 if "bernoulli" in packet.__name__ else 0.5)  # so that runs can be compared
        if (packet in _COUNTING and len(result) == self.tokens) or self._follows_count(function, args):
            self._counted[id(result)] = result
            if result.is_floating_point():
                self.counters[module] = None
        return result

    def _follows_count(self, function: Any, args: Any) -> bool:
        """Indexing with token numbers is how experts find their tokens. Arithmetic on them is a position."""
        if not self._counted:
            return False
        counted = [id(value) in self._counted for value in args if isinstance(value, Tensor)]
        return any(counted) and (all(counted) or torch.Tag.pointwise in function.tags)


class Tracer:
    """Made inside `isolated`, which takes its hooks off again. After an error, `stack` says where it was raised."""

    trace: Trace

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.stack = [root]
        for module in python_modules(root):
            if module is not root:
                module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
                module.register_forward_hook(self._leave)

    def run(self, function: Callable[[], Any], tokens: int, *, detailed: bool = True) -> Trace:
        self.stack[:] = [self.root]
        self.trace = Trace(tokens, self.stack, detailed)
        with self._bound():
            self.output = function()
        self.trace.note(self.output, decisive=True)
        return self.trace

    def cut_out(self, extras: int) -> Callable[..., Any]:
        """A `forward` that returns its hidden states, followed by `extras` times None."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            first_floats = next(tensor for tensor in tensor_leaves((args, kwargs)) if tensor.is_floating_point())
            hidden = kwargs.get("hidden_states", first_floats)
            self.trace.note(hidden, decisive=True)
            return (hidden.clone(), *[None] * extras) if extras else hidden.clone()

        return forward

    @contextmanager
    def _bound(self) -> Iterator[None]:
        with (
            running_shard.set_to(cast(Shard, _NoShard())),
            mask_collector.set_to(None),
            probe_attention.set_to(self.trace.attention),
            probed_tokens.set_to(self.trace.tokens),
            self.trace,
        ):
            yield

    def _enter(self, module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        self.trace.note(args[:1] or kwargs.get("hidden_states"), decisive=False)
        self.stack.append(module)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.trace.note(output, decisive=False)
        self.stack.pop()
