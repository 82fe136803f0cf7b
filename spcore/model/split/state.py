"""What `parallelize` attaches to a model. A deep copy of the model gets its own, on the same group."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from spcore.attention.engine import Engine
from spcore.compat import transformers as compat
from spcore.compat.torch import own_modules
from spcore.distributed.decoding_channel import DecodingChannel
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.kit.family import Tower
from spcore.model.patching.overrides import Override, handlers, locate

if TYPE_CHECKING:
    from spcore.kit.wrap import Wrap
    from spcore.model.gradients.sync import GradientSync
    from spcore.model.loss.logits import Reduce
    from spcore.model.patching.patches import Patches
    from spcore.model.replicas.weights import WeightCheck
    from spcore.model.report.plans import Record
    from spcore.model.report.whole import WholeParts
    from spcore.model.split.recompute import Recover
    from spcore.model.wrappers.survey import Survey


@dataclass(frozen=True)
class Options:
    strategy: str
    ulysses_size: int | None
    backend: str | None
    keep_logits: bool
    sync_gradients: bool | Literal["auto"]
    check_inputs: bool
    tile_mlp: bool
    offload_activations: bool
    check_weights: bool | Literal["deferred"]
    packing: bool


@dataclass(eq=False)
class SplitTower:
    """routed: the modules whose config must name spcore's attention. recovers: each layer's mixers' overrides.

    plain_functions: the user's attention functions that have proved plain.
    """

    spec: Tower
    wrap: Wrap
    routed: list[nn.Module]
    recovers: list[list[Recover]]
    record: Record
    plain_functions: list[Any] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.spec.name or type(self.spec.module).__name__

    @property
    def layers(self) -> Any:
        """Looked up at each use, since checkpointing and compiling may put wrappers in the list."""
        owner, name = locate(self.spec.module, self.spec.layers)
        return own_modules(owner)[name]


@dataclass
class Generation:
    """One call of `generate`. `found` is the survey of its first call of the model, which later steps reuse.

    ends_together: the loop ends only by the stopping criteria, which the ranks share. So ranks whose tokens had parted
        would still make the same calls, and one comparison at the end is enough.
    """

    device: torch.device
    has_own_loop: bool
    found: Survey | None = None
    ends_together: bool = False


@dataclass(eq=False)
class Parallel:
    root: nn.Module
    engine: Engine
    options: Options
    patches: Patches
    gradients: GradientSync
    weights: WeightCheck
    whole: WholeParts
    towers: list[SplitTower] = field(default_factory=list)
    overrides: list[Override] = field(default_factory=list)
    hooks: list[RemovableHandle] = field(default_factory=list)
    proved: set[Any] = field(default_factory=set)  # what the guard has found token-local
    reducer: Reduce | None = None
    alone: bool = False  # inside `unsplit`
    generation: Generation | None = None
    channel: DecodingChannel = field(init=False)

    def __post_init__(self) -> None:
        self.channel = DecodingChannel(self.group)

    def __getstate__(self) -> dict[str, Any]:
        """A copy that is made inside `unsplit`, `reduce_logits` or `generate` is not inside it."""
        return {**vars(self), "reducer": None, "alone": False, "generation": None}

    @property
    def group(self) -> Group:
        return self.engine.group

    def tower_of(self, module: nn.Module) -> SplitTower | None:
        return next((tower for tower in self.towers if tower.spec.module is module), None)

    def tower_configs(self) -> set[int]:
        configs = (getattr(tower.spec.module, "config", None) for tower in self.towers)
        return {id(compat.real_config(config)) for config in configs if config is not None}

    def note_unsplit_graph(self) -> None:
        for recover in (recover for tower in self.towers for layer in tower.recovers for recover in layer):
            recover.last_graph_is_split = False


def find_parallel(model: nn.Module) -> Parallel | None:
    """The state of `model`, or of the parallel model that it wraps or is part of."""
    found = (getattr(handler, "parallel", None) for module in model.modules() for handler in handlers(module))
    return next((parallel for parallel in found if parallel is not None), None)


def parallel_of(model: nn.Module) -> Parallel:
    parallel = find_parallel(model) if isinstance(model, nn.Module) else None
    if parallel is None:
        raise SpcoreError(f"This {type(model).__name__} is not parallel. Call spcore.parallelize on it first.")
    return parallel
