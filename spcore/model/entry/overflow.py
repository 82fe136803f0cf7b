"""Layers that ask whether any of their hidden states has overflowed in float16 get the answer for all ranks' tokens.

If one has, they clamp them all to a little less than the largest number. So that would change the large values on the
other ranks too, and stop their gradients.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spcore.compat.transformers import CHECKPOINT_FUNCTION
from spcore.distributed.layout import Layout
from spcore.distributed.selective import hidden_from_checkpoint
from spcore.kit.shard import Shard, running_shard
from spcore.model.discovery.clamps import FINITENESS_TESTS, clamping_code
from spcore.model.hf.attention import probe_attention
from spcore.model.hf.placeholder import shard_behind
from spcore.model.patching.modules import unwrapped
from spcore.model.patching.overrides import Override, shadowed
from spcore.model.split.tower import SplitTower

# Kept for a checkpoint's recomputation, which must not communicate here: it may end earlier on some ranks.
_answers: WeakKeyDictionary[Shard, list[Tensor]] = WeakKeyDictionary()


def share_overflows(towers: Sequence[SplitTower]) -> Iterator[Override]:
    """An override for each such layer."""
    for layer in dict.fromkeys(unwrapped(layer) for tower in towers for layer in tower.layers):
        if clamping_code(layer):
            yield Override(layer, "forward", _layer_forward)


def _layer_forward(layer: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    values = (*args, *kwargs.values())
    hidden = next(value for value in values if isinstance(value, Tensor))
    if hidden.dtype != torch.float16 or probe_attention.value is not None:
        return original(*args, **kwargs)
    shard = running_shard.value or next(filter(None, map(shard_behind, values)), None)
    if shard is None or not shard.in_layer or shard.layout.size == 1:
        return original(*args, **kwargs)
    return _call_on_shard(shard, layer, original, *args, **kwargs)


@torch.compiler.disable
def _call_on_shard(shard: Shard, layer: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def asking(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _AskingAllRanks(shard.tower_pass.layout, clamping_code(layer), _answers.setdefault(shard, [])):
            return function(*args, **kwargs)

    own_checkpoint = vars(layer).get(CHECKPOINT_FUNCTION)
    if own_checkpoint is None:
        return asking(original, *args, **kwargs)

    # Newer versions of transformers checkpoint inside `forward`, so their recomputation does not come through here.
    def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return own_checkpoint(partial(asking, function), *args, **kwargs)

    with shadowed({(layer, CHECKPOINT_FUNCTION): checkpoint}):
        return asking(original, *args, **kwargs)


class _AskingAllRanks(TorchFunctionMode):
    """Inside, `isinf(x).any()` and `isfinite(x).all()` are collectives, but only in the layer's own `code`.

    A hook may ask the same on one rank alone.
    """

    def __init__(self, layout: Layout, code: frozenset[CodeType], answers: list[Tensor]) -> None:
        super().__init__()
        self._layout = layout
        self._code = code
        self._answers = answers
        self._asked = 0
        self._tested: Tensor | None = None  # the result of the last test

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if name in FINITENESS_TESTS:
            frame = inspect.currentframe()
            caller = frame and frame.f_back
            del frame  # it would refer to itself
            self._tested = result if caller and caller.f_code in self._code else None
        elif name in ("any", "all") and args and args[0] is self._tested and result.ndim == 0:
            return self._answer(result, for_all=name == "all")
        return result

    def _answer(self, own: Tensor, *, for_all: bool) -> Tensor:
        if self._asked == len(self._answers):
            has_tokens = self._layout.counts[self._layout.rank] > 0
            with hidden_from_checkpoint():
                found = ~own if for_all else own
                finders = self._layout.sum((found & has_tokens).float().reshape(1))[0]
                self._answers.append(finders == 0 if for_all else finders > 0)
        self._asked += 1
        return self._answers[self._asked - 1]
