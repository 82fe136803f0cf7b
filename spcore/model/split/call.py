"""The state of one call of a parallel model, from whichever of its modules the caller has entered by."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from spcore.compat.dynamo import Compiler
from spcore.kit.documents import Marks
from spcore.kit.lazy import graph_recorder
from spcore.model.gradients.graph import CallGraph
from spcore.model.guard.inputs import Inputs
from spcore.model.hf.attention import probe_attention
from spcore.model.hf.masks import MaskCollector, mask_collector
from spcore.model.replicas.randomness import Randomness
from spcore.model.split.state import Parallel
from spcore.thread_value import ThreadValue


@dataclass
class DefaultCache:
    """The cache of a call that has left `use_cache` open.

    Attributes:
        withheld_because: Why none is to be built.
        cache: What the decoder has made: a split cache, or a `WithheldCache`.
    """

    withheld_because: str | None = None
    cache: Cache | None = None


@dataclass(frozen=True)
class Nesting:
    """What the modules that a call has entered, and not yet left, hand down to those inside them.

    Attributes:
        marks: The caller's packing and padding.
        default_cache: None if the caller has chosen whether there is a cache.
        in_transformers: Whether one of them is transformers' own code, through which lazy tensors may pass.
        compiler: That of a `torch.compile` around one of them. It compiles the layers.
        takes_lazy_logits: Whether one of them scores the logits of the language model inside it, and can do so lazily.
        entered: The modules themselves, outermost first, each with its arguments.
    """

    marks: Marks = field(default_factory=dict)
    default_cache: DefaultCache | None = None
    in_transformers: bool = False
    compiler: Compiler | None = None
    takes_lazy_logits: bool = False
    entered: tuple[tuple[nn.Module, Mapping[str, Any]], ...] = ()


class Call:
    """One call.

    Attributes:
        split: False if it runs whole, as inside `unsplit`.
        filled: The caller's own cache, if the call fills it.
        splits_prologue: Whether the embeddings and rotary tables may be computed on shards.
        has_prologue_hooks: Whether a hook on some rank needs them whole all the same.
        parameters: The names that the entered methods take. They may be passed on as far as attention.
        ran_head: Whether the LM head has been called.
        has_shared: Whether a tower has computed some tokens once for several rows.
        is_on_shard: Whether the running code sees only this rank's tokens. If it calls the head or the projector, as
            a hook may, they must not split their input again.
    """

    def __init__(
        self,
        parallel: Parallel,
        device: torch.device,
        *,
        split: bool,
        seed: int | None = None,
        filled: Cache | None = None,
        splits_prologue: bool = False,
        has_prologue_hooks: bool = False,
    ) -> None:
        self.parallel = parallel
        self.split = split
        self.filled = filled
        self.device = device
        self.splits_prologue = splits_prologue
        self.has_prologue_hooks = has_prologue_hooks
        self.tracks_gradients = torch.is_grad_enabled()
        self.randomness = Randomness(seed if split else None, parallel.group.rank, device)
        self.graph = CallGraph(parallel.group)
        self.masks = MaskCollector(parallel.whole)
        self.nesting = Nesting()
        self.parameters: set[str] = set()
        self.ran_head = False
        self.has_shared = False
        self.is_on_shard = False

    @contextmanager
    def nested(self, nesting: Nesting) -> Iterator[None]:
        before, self.nesting = self.nesting, nesting
        try:
            yield
        finally:
            self.nesting = before

    @contextmanager
    def running_on_shard(self) -> Iterator[None]:
        before, self.is_on_shard = self.is_on_shard, True
        try:
            yield
        finally:
            self.is_on_shard = before

    @contextmanager
    def around_tokenwise(
        self,
        module: nn.Module,
        local: Tensor,
        merge: int = 1,
        forward: Callable[..., Any] | None = None,
        token_dim: int = -2,
    ) -> Iterator[None]:
        """For each call of a token-wise module, or of its `forward` alone, on the shard `local`."""
        *batch, tokens = local.shape[: token_dim + 1 or None]
        self.graph.token_shapes |= {torch.Size([*batch, tokens]), torch.Size([*batch, tokens // merge])}
        inputs = Inputs({"input": local}, merge=merge, token_dim=token_dim)
        with self.running_on_shard(), self.parallel.guard.around_tokenwise(module, inputs, forward, self.graph):
            yield


_running_call: ThreadValue[Call | None] = ThreadValue(None)


def current_call() -> Call | None:
    """The call that this thread is in. A module that the guard is probing is in none."""
    return _running_call.value if probe_attention.value is None else None


@contextmanager
def inside_call(call: Call | None) -> Iterator[None]:
    """Make it this thread's call, for the lazy tensors and the mask function too."""
    graph, masks = (None, None) if call is None else (call.graph, call.masks)
    with _running_call.set_to(call), graph_recorder.set_to(graph), mask_collector.set_to(masks):
        yield
