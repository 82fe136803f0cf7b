"""What `parallelize` attaches to a model. A deep copy of the model gets its own, on the same group."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from spcore.attention.engine import Engine
from spcore.compat import transformers as compat
from spcore.distributed.decoding_channel import DecodingChannel
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.kit.family import Tower
from spcore.model.gradients.sync import GradientSync
from spcore.model.guard.guard import Guard
from spcore.model.patching.overrides import Override, overrides_of, source_of
from spcore.model.patching.patches import Patches
from spcore.model.replicas.weights import WeightCheck
from spcore.model.report.whole import WholeParts
from spcore.model.split.encoder import Encoder
from spcore.model.split.offload import HostOffload
from spcore.model.split.tower import SplitTower
from spcore.model.wrappers.survey import Survey

# reduce(logits [n, vocabulary], token numbers [n]) -> [n, ...]
Reduce = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `parallelize`, which explains them."""

    strategy: str = "auto"
    ulysses_size: int | None = None
    backend: str | None = None
    keep_logits: bool = False
    sync_gradients: bool | Literal["auto"] = "auto"
    check_inputs: bool = True
    tile_mlp: bool = False
    offload_activations: bool = False
    check_weights: bool | Literal["deferred"] = True
    packing: bool = True
    gather_outputs: bool = True
    share_prefixes: bool = False


@dataclass
class Generation:
    """One call of `generate`.

    Attributes:
        device: Where the model computes.
        has_own_loop: The caller has passed `custom_generate`.
        survey: That of its first call of the model, if later steps may reuse it and skip comparing the ranks.
        ends_together: The loop ends only by the stopping criteria, which the ranks share. So ranks whose tokens had
            parted would still make the same calls, and one comparison at the end is enough.
    """

    device: torch.device
    has_own_loop: bool
    survey: Survey | None = None
    ends_together: bool = False


@dataclass(eq=False, kw_only=True)
class Parallel:
    """One parallel model.

    Attributes:
        root: The model, less DDP or a DeepSpeed engine around it.
        towers: Those that are split by token, if they can be.
        encoders: The towers that may instead be split by sample, or run whole.
        peers: All ranks that get this rank's batch: the group, and under tensor parallelism the groups beside it.
        channel: For the group's collectives in a decoding step.
        peers_channel: The same for `peers`, who compare their calls and choose each token together.
        overrides: What `restore` has to undo, with `hooks`.
        reducer: The function of the `reduce_logits` block that the model is in.
        alone: Whether the model is in an `unsplit` block.
        generation: The call of `generate` that the model is in.
    """

    root: nn.Module
    options: Options
    towers: list[SplitTower]
    encoders: list[Encoder]
    engine: Engine
    peers: Group
    channel: DecodingChannel
    peers_channel: DecodingChannel
    patches: Patches
    guard: Guard
    gradients: GradientSync
    weights: WeightCheck
    offload: HostOffload
    whole: WholeParts
    overrides: list[Override] = field(default_factory=list)
    hooks: list[RemovableHandle] = field(default_factory=list)
    reducer: Reduce | None = None
    alone: bool = False
    generation: Generation | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy that is made inside `unsplit`, `reduce_logits` or `generate` is not inside it."""
        return {**vars(self), "reducer": None, "alone": False, "generation": None}

    @property
    def group(self) -> Group:
        return self.engine.group

    @property
    def cache_names(self) -> tuple[str, ...]:
        """Those under which the model may take or return a cache."""
        own_names = [tower.spec.cache_argument for tower in self.towers if tower.spec.cache_argument is not None]
        return (*compat.CACHE_ARGUMENTS, *own_names)

    def tower_of(self, module: nn.Module) -> SplitTower | None:
        source = source_of(module)
        for tower in self.towers:
            if tower.spec.module is source:
                return tower if module is source else tower.in_copy(module)
        return None

    def encoder_of(self, module: nn.Module) -> Encoder | None:
        for encoder in self.encoders:
            if encoder.spec.module is source_of(module):
                return encoder
        return None

    @property
    def tower_specs(self) -> list[Tower]:
        """Of all the towers that may be split, by token or by sample."""
        by_sample_only = [encoder.spec for encoder in self.encoders if encoder.spec.replicated]
        return [*by_sample_only, *(tower.spec for tower in self.towers)]

    def tower_config_ids(self) -> set[int]:
        configs = (getattr(tower.spec.module, "config", None) for tower in self.towers)
        return {id(compat.real_config(config)) for config in configs if config is not None}

    def note_unsplit_graph(self) -> None:
        """The model runs whole with gradients, so a checkpoint may recompute its layers without a shard."""
        for tower in self.towers:
            for state in tower.layer_states:
                state.last_graph_is_split = False

    @contextmanager
    def running_alone(self) -> Iterator[None]:
        before, self.alone = self.alone, True
        try:
            yield
        finally:
            self.alone = before

    @contextmanager
    def with_options(self, **changes: Any) -> Iterator[None]:
        before, self.options = self.options, replace(self.options, **changes)
        try:
            yield
        finally:
            self.options = before

    @contextmanager
    def reducing_logits(self, reducer: Reduce) -> Iterator[None]:
        before, self.reducer = self.reducer, reducer
        try:
            yield
        finally:
            self.reducer = before

    @contextmanager
    def generating(self, generation: Generation) -> Iterator[None]:
        before, self.generation = self.generation, generation
        try:
            yield
        finally:
            self.generation = before


def find_parallel(model: nn.Module) -> Parallel | None:
    """The state of `model`, or of the parallel model that it wraps or is part of. Its overrides hold it."""
    for module in model.modules():
        for override in overrides_of(module):
            parallel = getattr(override.handler, "parallel", None)
            if parallel is not None:
                return parallel
    return None


def parallel_of(model: nn.Module) -> Parallel:
    parallel = find_parallel(model) if isinstance(model, nn.Module) else None
    if parallel is None:
        raise SpcoreError(f"This {type(model).__name__} is not parallel. Call spcore.parallelize on it first.")
    return parallel
