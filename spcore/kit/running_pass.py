"""What a `Shard` asks of the pass through its tower, which lives in a higher layer."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn

from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.contract import Kernel
from spcore.attention.mask import Mask
from spcore.distributed.layout import Layout
from spcore.kit.attention_inputs import Keys, KeysAndValues
from spcore.kit.cache import LayerCache
from spcore.kit.forward import Forward

AShard = TypeVar("AShard", contravariant=True)  # `Shard` itself, whose module imports this one


class RunningPass(Protocol[AShard]):
    """All that a `Shard` knows of the pass through its tower. `TowerPass` implements and explains it."""

    forward: Forward
    layout: Layout
    token_shape: tuple[int, ...]
    builds_cache: bool
    implementation: str
    strategy: str
    ignored_arguments: frozenset[str]
    splits: dict[int, tuple[Tensor, Tensor]]

    def kernel(self, config: AttentionConfig, device: torch.device) -> Kernel: ...

    def attend(
        self, shard: AShard, q: Tensor, keys: Keys, mask: Mask, config: AttentionConfig, sinks: Tensor | None
    ) -> Tensor: ...

    def group_seed(self, purpose: str) -> int: ...

    def dropout_seed(self, config: AttentionConfig) -> int: ...

    def attend_to_memory(
        self, shard: AShard, q: Tensor, keys: KeysAndValues, own: KeysAndValues | None, config: AttentionConfig
    ) -> Tensor: ...

    def layer_cache(self, index: int) -> LayerCache | None: ...

    def note_uncached(self, mixer: nn.Module) -> None: ...

    def recomputing(self, shard: AShard) -> AbstractContextManager[None]: ...
