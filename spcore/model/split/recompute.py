"""Gives a layer its shard again when checkpointing recomputes it: later, maybe on another thread, after other calls.

There are three ways to the shard, tried in this order:

1. transformers' and torch's checkpoint functions are wrapped, so that what they recompute sets it (`call_on_shard`).
2. Under any other kind of checkpoint, it rides on the mask placeholder that the token mixer is given (`MixerForward`).
3. Failing that, the recomputation is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from spcore.compat import transformers as compat
from spcore.compat.dynamo import Compiler, module_compile_changes
from spcore.compat.torch import (
    CHECKPOINT_FUNCTION,
    compiled_module,
    in_backward,
    is_non_reentrant_wrapper,
    wrapped_module,
)
from spcore.errors import SpcoreError
from spcore.kit.shard import Shard, running_shard
from spcore.model.hf.attention import probe_attention
from spcore.model.hf.placeholder import shard_behind
from spcore.model.patching.modules import is_compiled, submodules, unwrapped
from spcore.model.patching.overrides import Changes, shadowed
from spcore.model.patching.patches import Patches
from spcore.model.split.call import current_call, inside_call
from spcore.model.split.tower import LayerState

# The attributes in which transformers' layers and torch's wrapper keep their checkpoint function.
_CHECKPOINT_FUNCTIONS = (compat.CHECKPOINT_FUNCTION, CHECKPOINT_FUNCTION)


def call_layer(layer: nn.Module, shard: Shard, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the layer so that any recomputation finds the shard."""
    if not torch.is_grad_enabled():
        return layer(*args, **kwargs)
    # A layer's own checkpoint drops a cache, which one around it would not. So with a cache, it stays inside.
    has_cache = any(kwargs.get(name) is not None for name in compat.CACHE_ARGUMENTS)
    hoisted = None if has_cache else _checkpoint_inside_compiled(layer)
    with shadowed(_checkpoint_changes(layer, shard)):
        if hoisted is None:
            return layer(*args, **kwargs)

        # The compiler gives up on a whole checkpoint that has a graph break, so the checkpoint moves outside it.
        def run(*args: Any) -> Any:
            with shadowed(hoisted.switched_off):
                return layer(*args, **kwargs)

        return _checkpoint_on_shard(hoisted.checkpoint, shard, run, *args)


class _Hoisted(NamedTuple):
    """A compiled layer's own checkpoint function, and the changes that switch it off there."""

    checkpoint: Callable[..., Any]
    switched_off: Changes


def _checkpoint_inside_compiled(layer: nn.Module) -> _Hoisted | None:
    """The checkpoint to move outside the layer, if one runs in compiled code.

    A re-entrant one stays where it is, since the layer's hooks would see tensors without gradients.
    """
    module: nn.Module | None = layer
    in_compiled = False
    while module is not None:  # from the outermost wrapper to the layer itself
        in_compiled = in_compiled or compiled_module(module) is not None
        if in_compiled and is_non_reentrant_wrapper(module):
            return _Hoisted(vars(module)[CHECKPOINT_FUNCTION], {(module, CHECKPOINT_FUNCTION): _call_directly})
        if in_compiled and _checkpoints_itself(module):
            switched_off: Changes = {(module, "gradient_checkpointing"): False}
            return None if _is_reentrant(module) else _Hoisted(compat.checkpoint_function(module), switched_off)
        module = wrapped_module(module)
    return None


def _checkpoints_itself(layer: nn.Module) -> bool:
    return layer.training and bool(vars(layer).get("gradient_checkpointing"))


def _is_reentrant(layer: nn.Module) -> bool:
    checkpoint = compat.checkpoint_function(layer)  # a `partial` of torch's, with the user's options
    return getattr(checkpoint, "keywords", {}).get("use_reentrant", True)


def compile_changes(layer: nn.Module, compiler: Compiler) -> Changes:
    """Make the layer run as after `layer.compile()`. What the user has compiled keeps its own backend.

    A re-entrant checkpoint stays in its layer, and would run uncompiled, so there the layer's children are compiled.
    """
    if is_compiled(layer):
        return {}
    layer = unwrapped(layer)
    modules = list(layer.children()) if _checkpoints_itself(layer) and _is_reentrant(layer) else [layer]
    changes: Changes = {}
    for module in modules:
        if not is_compiled(module):
            changes.update(module_compile_changes(module, compiler))
    return changes


def _call_directly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _checkpoint_changes(layer: nn.Module, shard: Shard) -> Changes:
    """Make each checkpoint function in the layer remember the shard."""
    changes: Changes = {}
    for module in submodules(layer):
        for name in _CHECKPOINT_FUNCTIONS:
            if name in vars(module):
                changes[module, name] = partial(_checkpoint_on_shard, vars(module)[name], shard)
    return changes


def _checkpoint_on_shard(
    checkpoint: Callable[..., Any], shard: Shard, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return checkpoint(partial(call_on_shard, shard, function), *args, **kwargs)


def call_on_shard(shard: Shard, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` as part of the shard's layer, whether that is running now or is being recomputed."""
    if running_shard.value is shard:
        return function(*args, **kwargs)
    with shard.tower_pass.recomputing(shard):
        return function(*args, **kwargs)


@contextmanager
def layer_reentered(layer: nn.Module, shard: Shard, patches: Patches, compiler: Compiler | None) -> Iterator[None]:
    """Set again all that was set for the layer in the forward pass."""
    changes = compat.routed_configs(submodules(layer))
    if compiler is not None:
        changes.update(compile_changes(layer, compiler))
    if torch.is_grad_enabled():  # checkpoints may be nested
        changes.update(_checkpoint_changes(layer, shard))
    with inside_call(None), running_shard.set_to(shard), shadowed(changes), patches.applied():
        yield


class MixerForward:
    """The override of a token mixer's `forward`. It finds the shard for a recomputation that arrives without one."""

    def __init__(self, layer_state: LayerState) -> None:
        self.layer_state = layer_state

    def __call__(self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if probe_attention.value is not None:
            return original(*args, **kwargs)
        shard = running_shard.value
        if shard is not None:
            shard.records_graph = torch.is_grad_enabled()
            cache_uses = shard.cache_uses
            was_in_mixer = shard.in_mixer
            shard.in_mixer = True
            output = original(*args, **kwargs)
            shard.in_mixer = was_in_mixer
            if shard.tower_pass.builds_cache and shard.cache_uses == cache_uses:
                shard.tower_pass.note_uncached(module)
            return output

        for argument in (*args, *kwargs.values()):
            shard = shard_behind(argument)
            if shard is not None:
                return call_on_shard(shard, original, *args, **kwargs)
        if current_call() is None and self.layer_state.last_graph_is_split and in_backward():
            raise SpcoreError(
                f"{type(module).__name__} is recomputed by a kind of checkpoint that spcore cannot follow. "
                "Use the model's own gradient checkpointing, or torch's checkpoint_wrapper."
            )
        return original(*args, **kwargs)
