"""Finds the user's hooks around the prologue. They expect whole tensors, and may be on one rank alone."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from spcore.compat import tables as compat
from spcore.compat.torch import own_modules
from spcore.model.patching.hooks import own_user_hooks
from spcore.model.patching.modules import submodule_at
from spcore.model.split.state import Parallel


def has_prologue_hooks(parallel: Parallel, entered: nn.Module) -> bool:
    """Whether a hook might meet the tensors that are made before a tower's first layer."""
    on_shard: set[nn.Module | None] = set()
    for tower in parallel.towers:
        on_shard.add(tower.layers)
        on_shard.update(submodule_at(tower.spec.module, path) for path in tower.spec.tokenwise)
    for module in _inside_models(entered, on_shard, is_inside=False):
        if not all(compat.only_requires_gradient(table[key]) for table, key in own_user_hooks(module)):
            return True
    return False


def _inside_models(module: nn.Module, skipped: set[nn.Module | None], *, is_inside: bool) -> Iterator[nn.Module]:
    """The modules below the outermost transformers model, less its head. Lazy tensors never leave that model."""
    if is_inside:
        yield module
    is_model = isinstance(module, PreTrainedModel)
    head = module.get_output_embeddings() if isinstance(module, PreTrainedModel) else None
    for child in own_modules(module).values():
        if child is not None and child is not head and child not in skipped:
            yield from _inside_models(child, skipped, is_inside=is_inside or is_model)
