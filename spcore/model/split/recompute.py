"""Binds a layer's shard again when checkpointing recomputes it: later, maybe on another thread, after other calls.

transformers' and torch's checkpoint functions are wrapped to do so. Under any other kind of checkpoint, the shard
is found on the mask that the attention module is given; failing that, the recomputation is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from spcore.compat import transformers as compat
from spcore.compat.torch import (
    CHECKPOINT_FUNCTION,
    compiled_module,
    in_backward,
    is_non_reentrant_wrapper,
    wrapped_module,
)
from spcore.errors import SpcoreError
from spcore.kit.shard import Shard
from spcore.model.patching.overrides import shadowed, submodules
from spcore.model.scope import scope

_CHECKPOINT_FUNCTIONS = (compat.CHECKPOINT_FUNCTION, CHECKPOINT_FUNCTION)


def call_layer(layer: nn.Module, shard: Shard, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the layer so that any recomputation finds the shard."""
    with shadowed(checkpoint_changes(layer, shard)):
        cached = any(kwargs.get(name) is not None for name in compat.CACHE_ARGUMENTS)  # the layer's checkpoint drops it
        inside = _checkpoint_inside_compiled(layer) if torch.is_grad_enabled() and not cached else None
        if inside is None:
            return layer(*args, **kwargs)
        # The compiler gives up on a whole checkpoint that has a graph break, so the checkpoint moves outside it.
        checkpoint, switched_off = inside

        def run(*args: Any) -> Any:
            with shadowed(switched_off):
                return layer(*args, **kwargs)

        return checkpoint(run, *args)


def _checkpoint_inside_compiled(layer: nn.Module) -> tuple[Callable[..., Any], dict[tuple[object, str], Any]] | None:
    """A compiled layer's own checkpoint function, and the changes that switch it off there.

    A re-entrant one stays where it is, since the layer's hooks would see tensors without gradients.
    """
    module: Any = layer
    compiled = False
    while module is not None:
        compiled = compiled or compiled_module(module) is not None
        if compiled and is_non_reentrant_wrapper(module):
            return vars(module)[CHECKPOINT_FUNCTION], {(module, CHECKPOINT_FUNCTION): _call}
        if compiled and module.training and vars(module).get("gradient_checkpointing"):
            checkpoint = compat.checkpoint_function(module)
            reentrant = getattr(checkpoint.args[0], "keywords", {}).get("use_reentrant", True)
            return None if reentrant else (checkpoint, {(module, "gradient_checkpointing"): False})
        module = wrapped_module(module)
    return None


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def checkpoint_changes(layer: nn.Module, shard: Shard) -> dict[tuple[object, str], Any]:
    """For `shadowed`: make the layer's checkpoint functions remember the shard."""
    if not torch.is_grad_enabled():
        return {}
    found = ((module, name) for module in submodules(layer) for name in _CHECKPOINT_FUNCTIONS if name in vars(module))
    return {(module, name): partial(_checkpoint, vars(module)[name], shard) for module, name in found}


def _checkpoint(checkpoint: Callable[..., Any], shard: Shard, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(call_bound, shard, function), *args, **kwargs)


def call_bound(shard: Shard, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if scope.shard is shard:
        return function(*args, **kwargs)
    with _rebound(shard):
        return function(*args, **kwargs)


@contextmanager
def _rebound(shard: Shard) -> Iterator[None]:
    cut = shard.cut
    layer = cut.tower.layers[shard.index]
    changes = {**compat.routed_configs(submodules(layer)), **checkpoint_changes(layer, shard)}
    with scope.bound(call=None, parallel=cut.parallel, shard=shard), shadowed(changes), cut.parallel.patches.applied():
        yield


def _mix(shard: Shard, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    shard.records_graph, uses = torch.is_grad_enabled(), shard.cache_uses
    output = forward(*args, **kwargs)
    if shard.cut.builds_cache and shard.cache_uses == uses:
        shard.cut.note_uncached(module)
    return output


class Recover:
    """The override of a token mixer's `forward`. It finds the shard for a recomputation that arrives without one."""

    def __init__(self) -> None:
        self.last_graph_is_split = False

    def __call__(self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if scope.shard is not None:
            if scope.probe is not None:
                return original(*args, **kwargs)
            return _mix(scope.shard, module, original, args, kwargs)
        carried = (getattr(value, "spcore_shard", None) for value in (*args, *kwargs.values()))
        shard = next(filter(None, carried), None)
        if shard is not None:
            return call_bound(shard, original, *args, **kwargs)
        if scope.call is None and self.last_graph_is_split and in_backward():
            raise SpcoreError(
                f"{type(module).__name__} is recomputed by a kind of checkpoint that spcore cannot follow. "
                "Use the model's own gradient checkpointing, or torch's checkpoint_wrapper."
            )
        return original(*args, **kwargs)
