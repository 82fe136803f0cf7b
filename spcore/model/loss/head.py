"""Runs a causal LM's head on the shard, and keeps its logits lazy when the caller does not need them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from spcore.compat import transformers as compat
from spcore.compat.conventions import has_own_decoder_inputs
from spcore.compat.torch import own_modules
from spcore.kit.lazy import Sharded, assemble
from spcore.model.loss.cross_entropy import causal_lm_loss
from spcore.model.loss.logits import LazyLogits
from spcore.model.loss.seq2seq import Seq2SeqLogits
from spcore.model.loss.shared import SharedLogits
from spcore.model.patching.arguments import parameter_names
from spcore.model.patching.overrides import Changes, ModuleProxy
from spcore.model.sharing.obstacles import random_draws
from spcore.model.sharing.repeated import Repeated, is_repeated
from spcore.model.split.call import Call
from spcore.model.split.state import Reduce
from spcore.nested import map_tensors

_FEW_TOKENS = 8  # for each rank; fewer are cheaper to compute everywhere than to gather


def head_name(module: nn.Module) -> str | None:
    """The name of the child that gives this model's logits over the vocabulary."""
    if not isinstance(module, PreTrainedModel):
        return None
    head = module.get_output_embeddings()
    if head is None:
        return None
    return next((name for name, child in own_modules(module).items() if child is head), None)


def is_encoder_decoder(model: nn.Module) -> bool:
    """Neither test is enough: a decoder may keep its whole model's config, and a wrapper may take either kind."""
    says_so = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return says_so and has_own_decoder_inputs(parameter_names(type(model)))


def inner_language_model(module: nn.Module) -> nn.Module | None:
    """The child that holds this model's head. Some multimodal models wrap a whole causal LM, and not its decoder."""
    if not isinstance(module, GenerationMixin) or not compat.is_own_function(type(module).forward):
        return None
    return next((child for child in own_modules(module).values() if child is not None and head_name(child)), None)


def scores_inner_logits(call: Call, model: nn.Module, arguments: Mapping[str, Any]) -> bool:
    """Whether a model around an `inner_language_model` takes the loss of this call from lazy logits."""
    is_known = compat.only_scores_inner_logits(model)
    return is_known and arguments.get("labels") is not None and _wants_lazy_logits(call, model, arguments)


def _wants_lazy_logits(call: Call, model: nn.Module, arguments: Mapping[str, Any]) -> bool:
    return _drops_logits(call, model, arguments) or call.parallel.reducer is not None


def head_changes(call: Call, model: PreTrainedModel, name: str, arguments: Mapping[str, Any]) -> Changes:
    """A proxy for the head; and, if its logits stay lazy, a loss function that can take them."""
    head = own_modules(model)[name]
    if isinstance(head, nn.ModuleList):  # one for each codebook, whose logits the model joins
        return {(model, name): [ModuleProxy(each, partial(_run_head, call, None)) for each in head]}
    lazy = _wants_lazy_logits(call, model, arguments) or _is_scored_outside(call, arguments)
    lazy_class = Seq2SeqLogits if getattr(model.config, "is_encoder_decoder", False) else LazyLogits
    changes: Changes = {(model, name): ModuleProxy(head, partial(_run_head, call, lazy_class if lazy else None))}
    if lazy and arguments.get("labels") is not None:
        changes.update(loss_changes(call, model))
    return changes


def loss_changes(call: Call, model: PreTrainedModel) -> Changes:
    """A loss function that can take lazy logits."""
    if compat.has_stock_loss(model):
        return compat.loss_changes(model, partial(causal_lm_loss, model.loss_function))
    return compat.loss_changes(model, partial(_loss_from_whole_logits, call, model.loss_function))


def _is_scored_outside(call: Call, arguments: Mapping[str, Any]) -> bool:
    return call.nesting.takes_lazy_logits and arguments.get("labels") is None


def _drops_logits(call: Call, model: nn.Module, arguments: Mapping[str, Any]) -> bool:
    """Whether the caller gets `logits=None`."""
    wanted = arguments.get("labels") is None or call.parallel.options.keep_logits
    return call.split and call.filled is None and not wanted and isinstance(model, GenerationMixin)


def _run_head(call: Call, lazy: type[LazyLogits] | None, head: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    """`lazy` is the class of the logits, unless they are to be computed at once."""
    if call.is_on_shard:
        return head(*args, **kwargs)
    call.ran_head = True
    group = call.parallel.group
    takes_hidden_alone = len(args) == 1 and not kwargs
    tokens = math.prod(args[0].shape[:-1]) if takes_hidden_alone else 0
    if not isinstance(getattr(head, "out_features", None), int):  # lazy logits must know their shape
        lazy = None
    if tokens == 0 or (lazy is None and tokens < _FEW_TOKENS * group.size):
        return head(*map_tensors(args, assemble), **kwargs)
    if is_repeated(args[0]) and lazy is not Seq2SeqLogits and random_draws(head) is None:
        nodes = args[0].selection().rows
        of_nodes = _logits_of(call, lazy, head, args[0].source)
        if isinstance(of_nodes, LazyLogits):
            return SharedLogits.repeating(of_nodes, nodes)
        return Repeated.of(of_nodes.selection().with_rows(nodes))
    return _logits_of(call, lazy, head, Sharded.evenly(args[0], group))


def _logits_of(call: Call, lazy: type[LazyLogits] | None, head: nn.Module, hidden: Sharded) -> LazyLogits | Sharded:
    with call.around_tokenwise(head, hidden.local):
        if lazy is not None:
            return lazy.of(hidden, head, call.graph)
        with call.randomness.own():
            return hidden.with_local(head(hidden.local))


def _loss_from_whole_logits(call: Call, loss_function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    why = "The model's `loss_function` is not transformers' causal LM loss, so it gets all the logits."
    call.parallel.whole.note("the loss", f"{why} spcore.reduce_logits computes a loss on the shard.")
    args, kwargs = map_tensors((args, kwargs), lambda t: t.whole() if isinstance(t, LazyLogits) else t)
    return loss_function(*args, **kwargs)


def finish_logits(call: Call, model: nn.Module, output: Any, arguments: Mapping[str, Any]) -> Any:
    """Put None, or what the caller's reducer makes of them, in the place of the logits."""
    if _is_scored_outside(call, arguments):
        return output
    if call.split and not call.ran_head and arguments.get("labels") is not None:
        why = f"{type(model).__name__}.forward computes it without calling the head, as a fused loss does."
        remedy = "Leave that patch out: spcore's loss is chunked and split. So is Liger's, without class weights."
        call.parallel.whole.note("the loss", f"{why} {remedy}")
    reducer = call.parallel.reducer
    if reducer is not None:
        logits = _find_logits(output, by_shape_too=True)
        if logits is not None:
            return _with_replaced(output, logits, _reduce(logits, reducer))
    elif _drops_logits(call, model, arguments):
        logits = _find_logits(output, by_shape_too=False)
        if logits is not None and logits is not output:  # a model that returns nothing else keeps them
            return _with_replaced(output, logits, None)
    return output


def _find_logits(output: object, *, by_shape_too: bool) -> Tensor | None:
    """By name, or else as the first lazy logits; with `by_shape_too`, failing that, as the first 3-D tensor.

    In a tuple, any number of losses may come first, and a subclass may return something else altogether.
    """
    if isinstance(output, Mapping):
        return output.get("logits")
    items = output if isinstance(output, tuple | list) else [output]
    candidates: list[Tensor] = [item for item in items if isinstance(item, LazyLogits)]
    if not candidates and by_shape_too:
        candidates = [item for item in items if isinstance(item, Tensor) and item.ndim == 3]
    return candidates[0] if candidates else None


def _with_replaced(output: Any, old: Tensor, new: Tensor | None) -> Any:
    return map_tensors(output, lambda tensor: new if tensor is old else tensor)


def _reduce(logits: Tensor, reducer: Reduce) -> Tensor:
    if isinstance(logits, SharedLogits) and logits.assembled is None:
        return logits.reduced(reducer)
    if isinstance(logits, LazyLogits) and logits.assembled is None:
        return logits.hidden.with_local(logits.reduce(reducer))
    flat = logits.flatten(0, -2)
    return reducer(flat, torch.arange(len(flat), device=flat.device)).unflatten(0, logits.shape[:-1])
