"""Runs a causal LM's head on the shard, and keeps its logits lazy when the caller does not need them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from spcore.compat import transformers as compat
from spcore.compat.torch import own_modules
from spcore.kit.lazy import Sharded, map_tensors
from spcore.model.guard import guard
from spcore.model.loss.cross_entropy import causal_lm_loss
from spcore.model.loss.logits import LazyLogits, Reduce
from spcore.model.patching.overrides import StandIn

if TYPE_CHECKING:
    from spcore.model.entry.entry import Call

_FEW_ROWS = 8  # for each rank; fewer are cheaper to compute everywhere than to gather


def head_name(module: nn.Module) -> str | None:
    """The name of the child that gives this model's logits over the vocabulary."""
    head = module.get_output_embeddings() if isinstance(module, PreTrainedModel) else None
    return next((name for name, child in own_modules(module).items() if child is head is not None), None)


def head_changes(call: Call, module: Any, name: str, arguments: Mapping[str, Any]) -> dict[tuple[object, str], Any]:
    """For `shadowed`: the stand-ins for the head and the loss."""
    lazy = _drops_logits(call, module, arguments) or call.parallel.reducer is not None
    head = own_modules(module)[name]
    changes: dict[tuple[object, str], Any] = {}
    if isinstance(head, nn.ModuleList):  # one for each codebook, whose logits the model joins
        changes[module, name] = [StandIn(each, partial(_run, call, False)) for each in head]
        return changes
    changes[module, name] = StandIn(head, partial(_run, call, lazy))
    if lazy and arguments.get("labels") is not None:
        loss = causal_lm_loss if compat.has_stock_loss(module) else partial(_with_whole_logits, call)
        changes.update(compat.loss_changes(module, partial(loss, module.loss_function)))
    return changes


def _drops_logits(call: Call, module: nn.Module, arguments: Mapping[str, Any]) -> bool:
    wanted = arguments.get("labels") is None or call.parallel.options.keep_logits
    return call.split and call.filled is None and not wanted and isinstance(module, GenerationMixin)


def _with_whole_logits(call: Call, loss_function: Any, /, *args: Any, **kwargs: Any) -> Any:
    why = "The model's `loss_function` is not transformers' causal LM loss, so it gets all the logits."
    call.parallel.whole.note("the loss", f"{why} spcore.reduce_logits computes a loss on the shard.")
    args, kwargs = map_tensors((args, kwargs), lambda t: t.whole() if isinstance(t, LazyLogits) else t)
    return loss_function(*args, **kwargs)


def _run(call: Call, lazy: bool, head: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    group, call.ran_head = call.parallel.group, True
    rows = math.prod(args[0].shape[:-1]) if len(args) == 1 and not kwargs else 0
    lazy = lazy and isinstance(getattr(head, "out_features", None), int)
    if rows == 0 or (not lazy and rows < _FEW_ROWS * group.size):
        return head(*map_tensors(args, call.assemble), **kwargs)
    hidden = Sharded.evenly(args[0], group)
    with guard.tokenwise(call.parallel, head, hidden.local):
        if lazy:
            return LazyLogits.of(hidden, head, call.graph)
        with call.randomness.own():
            return Sharded.of(head(hidden.local), hidden.tokens, hidden.leading)


def finish_logits(call: Call, module: nn.Module, output: Any, arguments: Mapping[str, Any]) -> Any:
    """Put None, or what the caller's reducer makes of them, in the place of the logits."""
    reducer = call.parallel.reducer
    if call.split and not call.ran_head and arguments.get("labels") is not None:
        why = f"{type(module).__name__}.forward computes it without calling the head, as a fused loss does."
        call.parallel.whole.note("the loss", f"{why} Leave that patch out: spcore's loss is tiled and split.")
    if reducer is None and not _drops_logits(call, module, arguments):
        return output
    logits = _find_logits(output, reducing=reducer is not None)
    if logits is None or (reducer is None and logits is output):
        return output
    kept = None if reducer is None else _reduce(logits, reducer)
    return map_tensors(output, lambda tensor: kept if tensor is logits else tensor)


def _find_logits(output: Any, *, reducing: bool) -> Tensor | None:
    """In a tuple, any number of losses may come first, and a subclass may return something else altogether."""
    if isinstance(output, Mapping):
        return output.get("logits")
    tensors = [item for item in (output if isinstance(output, tuple | list) else [output]) if isinstance(item, Tensor)]
    lazy = next((tensor for tensor in tensors if isinstance(tensor, LazyLogits)), None)
    return next((tensor for tensor in tensors if tensor.ndim == 3), None) if lazy is None and reducing else lazy


def _reduce(logits: Tensor, reducer: Reduce) -> Tensor:
    if isinstance(logits, LazyLogits) and logits.assembled is None:
        return Sharded.of(logits.reduce(reducer), logits.hidden.tokens, logits.hidden.leading)
    flat = logits.flatten(0, -2)
    return reducer(flat, torch.arange(len(flat), device=flat.device)).unflatten(0, logits.shape[:-1])
