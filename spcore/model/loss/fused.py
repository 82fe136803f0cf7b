"""Runs Liger's fused loss on the shard, and combines the ranks' results.

A `forward` of Liger's never calls the head. It hands the hidden states and the head's weight to one function, which is
patched here for the length of a call. So the shifting of labels, and all else around that function, stay Liger's own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spcore.compat import liger
from spcore.distributed.layout import Layout
from spcore.kit.lazy import Flattened, Sharded, assemble, is_shard
from spcore.kit.shard import running_shard
from spcore.model.patching.modules import unwrapped
from spcore.model.split.call import Call, current_call
from spcore.nested import map_tensors


def patch_fused_loss(call: Call) -> None:
    """Before each split call, since Liger may be imported and applied at any time."""
    if not liger.has_fused_loss():
        return
    parallel = call.parallel
    call.parameters.update(liger.LOSS_OPTIONS)
    parallel.patches.add_function(liger.FUSED_LOSS, _run_fused_loss)
    if liger.is_outermost_forward(unwrapped(parallel.root)):
        why = "Liger has replaced the model's `forward` since parallelize, and spcore's with it."
        parallel.whole.note("the loss", f"{why} Call spcore.restore, then parallelize again.")


def _run_fused_loss(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = current_call()
    if call is None or call.is_on_shard or running_shard.value is not None:  # the tokens may be this rank's own
        return original(*args, **kwargs)
    arguments = liger.separable_arguments(original, args, kwargs)
    if arguments is None or not _has_a_target_for_each_token(arguments["input"], arguments["target"]):
        args, kwargs = map_tensors((args, kwargs), assemble)
        return original(*args, **kwargs)
    call.ran_head = True
    return _loss_on_shard(call, original, arguments)


def _has_a_target_for_each_token(hidden: Tensor, targets: Tensor) -> bool:
    return hidden.ndim == 2 and len(hidden) > 0 and targets.shape == hidden.shape[:1]


def _loss_on_shard(call: Call, fused_loss: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """`input` is `[tokens, features]`, and `target` is `[tokens]`, both for the whole batch."""
    whole, targets, ignore_index = arguments["input"], arguments["target"], arguments["ignore_index"]
    if isinstance(whole, Flattened) and is_shard(whole.source):
        whole = whole.source
    hidden = Sharded.evenly(whole, call.parallel.group)
    layout = hidden.token_layout
    local_targets = layout.split(targets)
    if layout.counts[layout.rank] == 0:  # the dummy token
        local_targets = torch.full_like(local_targets, ignore_index)
    local = fused_loss(**{**arguments, "input": hidden.local, "target": local_targets})

    scored = (local_targets != ignore_index).sum()
    all_scored = (targets != ignore_index).sum()
    result = _combine(local, layout, arguments["reduction"], scored, all_scored)
    call.graph.note(result if isinstance(result, Tensor) else result.loss)
    return result


def _combine(local: Any, layout: Layout, reduction: str, scored: Tensor, all_scored: Tensor) -> Any:
    """The whole batch's result: a loss, or a dataclass with the loss and the statistics that were asked for."""

    def combine_losses(loss: Tensor) -> Tensor:
        if reduction == "none":
            return layout.gather(loss)
        if reduction == "sum":
            return layout.sum(loss)
        return layout.sum(loss * (scored / all_scored.clamp_min(1)).to(loss.dtype))  # Liger's mean of no targets is 0

    if isinstance(local, Tensor):
        return combine_losses(local)
    combined = {"loss": combine_losses(local.loss)}
    if local.z_loss is not None:  # only for logging: Liger drops its gradient
        combined["z_loss"] = combine_losses(local.z_loss.detach())
    if local.token_accuracy is not None:
        accuracy = local.token_accuracy.detach()
        if reduction == "none":
            combined["token_accuracy"] = layout.gather(accuracy)
        else:  # a mean under "sum" too, and NaN on a rank without targets
            combined["token_accuracy"] = layout.sum(accuracy.nan_to_num() * scored) / all_scored
    if getattr(local, "predicted_tokens", None) is not None:  # older versions have none
        combined["predicted_tokens"] = layout.gather(local.predicted_tokens)
    return replace(local, **combined)
