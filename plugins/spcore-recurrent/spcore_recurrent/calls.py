"""One call of a recognised mixer. Not all shared functions get its keywords, so they find the call on their thread."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

import spcore
from spcore import Shard, UnsupportedModelError
from spcore_recurrent.recognition import called_functions, stock_class

_thread = threading.local()


@dataclass
class MixerCall:
    """What the patched functions know of the mixer that calls them.

    Attributes:
        module: The mixer.
        shard: None in the guard's trial, where each function must treat every token by itself.
        reached: The functions that have run so far.
    """

    module: nn.Module
    shard: Shard | None
    reached: set[str] = field(default_factory=set)

    @property
    def modeling(self) -> ModuleType:
        """The file of transformers that defines the mixer."""
        return sys.modules[stock_class(type(self.module)).__module__]

    def refuse_unless_none(self, **arguments: object) -> None:
        """For arguments that no known mixer passes in a call without a cache."""
        for name, value in arguments.items():
            if value is not None:
                raise UnsupportedModelError(
                    f"{type(self.module).__name__} passes `{name}` to a function that mixes tokens, and "
                    "spcore-recurrent does not know it. It needs a plugin of its own (`spcore new-plugin`)."
                )


def running_call() -> MixerCall | None:
    """None outside the recognised mixers, where a function stays as it is."""
    return getattr(_thread, "call", None)


def split_mixer(original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Around a mixer's `forward`: makes sure that each function that mixes its tokens was reached."""
    call = MixerCall(module, spcore.current_shard())
    out = _run(call, original, args, kwargs)
    _check_all_were_reached(call)
    return out


@torch.compiler.disable
def _check_all_were_reached(call: MixerCall) -> None:
    cls = type(call.module)
    missed = called_functions(stock_class(cls)) - call.reached
    if missed:
        raise UnsupportedModelError(
            f"{cls.__name__} ran without transformers' own {' and '.join(sorted(missed))}, so it saw one shard "
            "alone. Load the model without use_kernels, or undo the patch that replaced it."
        )


def try_mixer(original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The stand-in for `split_mixer`. It lets the guard find a mixer that also mixes tokens in some other way."""
    return _run(MixerCall(module, None), original, args, kwargs)


def _run(call: MixerCall, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outer = _enter(call)
    try:
        return original(call.module, *args, **kwargs)
    finally:
        _enter(outer)


@torch.compiler.disable
def _enter(call: MixerCall | None) -> MixerCall | None:
    outer = running_call()
    _thread.call = call
    return outer


def without_mixing(values: Tensor, *others: Tensor) -> Tensor:
    """A stand-in for a recurrence. All are `[batch, length, ...]`, and each of a token's inputs affects its output."""
    for other in others:
        mean = other.flatten(2).mean(2).to(values.dtype)
        values = values + mean.view(*mean.shape, *[1] * (values.ndim - 2))
    return values


def is_decoding_step(shard: Shard) -> bool:
    """The layer is given no cache, so it cannot tell. Stock has a function of its own for one token after a cache."""
    forward = shard.forward
    return forward.past > 0 and forward.shape[1] == forward.past + 1
