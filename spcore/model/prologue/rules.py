"""Which operations a lazy tensor answers without being assembled, and for whom.

The rules assume that every rank makes the same call, with the same indices and constants. That holds for transformers'
own code and for the training wrappers. A hook or a plugin may do what it likes, and so gets the whole tensor.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spcore.kit import lazy
from spcore.kit.shard import running_shard
from spcore.model.prologue import computing, features, patch_tables, rearranging
from spcore.model.split.call import current_call
from spcore.nested import list_tensors

_TRUSTED = ("transformers.", "accelerate.", "torch.distributed.")
_ON_THE_WAY = ("torch.", "spcore.model.prologue.", "spcore.model.patching.overrides")

_REARRANGING: dict[Callable[..., Any], list[Any]] = {
    patch_tables.reshape: [Tensor.reshape, Tensor.view],  # it tries `rearranging.reshape` first
    patch_tables.flatten: [Tensor.flatten],
    patch_tables.permute: [Tensor.permute],
    rearranging.get_item: [Tensor.__getitem__],
    rearranging.set_item: [Tensor.__setitem__],
    rearranging.masked_scatter: [Tensor.masked_scatter],
    rearranging.split: [torch.split],
    rearranging.cat: [torch.cat],
    rearranging.clone: [Tensor.clone],
    rearranging.new_zeros: [Tensor.new_zeros],
    features.unsqueeze: [Tensor.unsqueeze],
    features.expand: [Tensor.expand],
    features.contiguous: [Tensor.contiguous],
}
_COMPUTING: dict[Callable[..., Any], list[Any]] = {
    computing.cast: [Tensor.to, Tensor.type, Tensor.float],
    computing.arithmetic: [Tensor.add, Tensor.mul, Tensor.div, torch.maximum],
    computing.where: [torch.where],
    computing.pointwise: [Tensor.__pow__, torch.sqrt, Tensor.clamp],
    computing.repeat: [Tensor.repeat],
    computing.scale_in_place: [Tensor.mul_],
    computing.stack: [torch.stack],
    computing.mean: [torch.mean, Tensor.mean],
    computing.dropout: [F.dropout],
    computing.total: [Tensor.sum],
    computing.along_features: [F.softmax],
    computing.top_k: [torch.topk],
    computing.register_hook: [Tensor.register_hook],
    patch_tables.linear: [F.linear],
    patch_tables.convolution: [F.conv2d, F.conv3d],
    patch_tables.layer_norm: [F.layer_norm],
    patch_tables.activation: [F.gelu, F.silu, F.relu, torch.sigmoid, torch.tanh, torch.rsqrt, Tensor.pow],
}


def install_rules() -> None:
    for function, rule in _all_rules():
        lazy.rules[function] = partial(_apply, rule, inspect.signature(rule))


def _all_rules() -> Iterator[tuple[Any, Callable[..., Any]]]:
    for rule, functions in _REARRANGING.items():
        yield from ((function, rule) for function in functions)
    for rule, functions in _COMPUTING.items():
        yield from ((function, partial(rule, function)) for function in functions)


def _apply(rule: Callable[..., Any], signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> Any:
    if not is_called_by_library() or _may_be_in_custom_function(args) or _may_reach_a_hook():
        return NotImplemented
    try:
        signature.bind(*args, **kwargs)
    except TypeError:  # an option that the rule does not know, such as `out`
        return NotImplemented
    return rule(*args, **kwargs)


def is_called_by_library() -> bool:
    """Whether the nearest caller, beyond torch and spcore's own way here, is one of the libraries above."""
    frame = inspect.currentframe()
    while frame is not None:
        home = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name != "__torch_function__":  # a lazy tensor's, or a mode's
            if home.startswith(_TRUSTED):
                return True
            if not home.startswith(_ON_THE_WAY):
                return False
        frame = frame.f_back
    return False


def _may_reach_a_hook() -> bool:
    """A hook outside the layers gets whole tensors. What lies between a decoder's layers comes to none."""
    call, shard = current_call(), running_shard.value
    is_between_layers = shard is not None and shard.forward.tower.kind == "text"
    return call is not None and call.has_prologue_hooks and not is_between_layers


def _may_be_in_custom_function(args: tuple[Any, ...]) -> bool:
    """A custom autograd function runs without gradients. If it returned a lazy tensor, its `backward` were skipped."""
    if torch.is_grad_enabled():
        return False
    call = current_call()
    if call is not None and call.tracks_gradients:
        return True
    # In a call without gradients, a parameter still requires one.
    return any(
        tensor.requires_grad and (call is None or not isinstance(tensor, nn.Parameter)) for tensor in list_tensors(args)
    )
