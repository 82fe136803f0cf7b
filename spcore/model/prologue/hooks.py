"""Finds the user's hooks around the prologue. They expect whole tensors, and may be on one rank alone."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from spcore.compat import tables as compat
from spcore.compat.torch import all_hooks, global_hooks, own_modules
from spcore.model.patching.hooks import belongs_to_a_library, wrapped_forwards
from spcore.model.patching.modules import submodule_at
from spcore.model.split.state import Parallel


def has_prologue_hooks(parallel: Parallel, entered: nn.Module) -> bool:
    """Whether a hook, forward or backward, might meet the tensors that are made outside the towers' layers."""
    on_shard: set[nn.Module | None] = set()
    for tower in parallel.towers:
        on_shard.add(tower.layers)
        on_shard.update(submodule_at(tower.spec.module, path) for path in tower.spec.tokenwise)
    for encoder in parallel.encoders:
        if encoder.spec.replicated:  # it is given ordinary tensors
            on_shard.update(encoder.spec.module.children())
    modules = list(_inside_models(entered, on_shard, is_inside=False))
    hooks = [*global_hooks(), *(hook for module in modules for hook in all_hooks(module))]
    has_hook = not all(belongs_to_a_library(hook) or compat.only_requires_gradient(hook) for hook in hooks)
    return has_hook or any(map(wrapped_forwards, modules))


def _inside_models(module: nn.Module, skipped: set[nn.Module | None], *, is_inside: bool) -> Iterator[nn.Module]:
    """The modules below the outermost transformers model, less its head. Lazy tensors never leave that model."""
    if is_inside:
        yield module
    is_model = isinstance(module, PreTrainedModel)
    head = module.get_output_embeddings() if isinstance(module, PreTrainedModel) else None
    for child in own_modules(module).values():
        if child is not None and child is not head and child not in skipped:
            yield from _inside_models(child, skipped, is_inside=is_inside or is_model)
