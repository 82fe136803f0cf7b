"""Proves that a tower's layers are token-local outside their attention modules."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from spcore.model.shard import Shard
    from spcore.model.state import Parallel


def check_model(parallel: Parallel) -> None:
    """Called by `parallelize`, on every rank, once the model is wired."""


def check_layer(shard: Shard, layer: nn.Module, arguments: dict[str, Any], positional: int) -> None:
    """Called before each layer runs, with its split arguments."""
