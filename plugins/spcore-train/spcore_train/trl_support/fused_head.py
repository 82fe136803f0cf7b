"""TRL's per-token statistics, each rank computing those of its own tokens.

TRL's trainers ask the model for them with `fused_lm_head=True`. TRL's own answer is exact on a parallel model, but
every rank would run the head on all tokens.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

import spcore

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.utils import ModelOutput

_IGNORED = -100
# (logits [n, vocabulary], their log-softmax, targets [n]) -> [n]
_STATISTICS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "log_probs": lambda logits, logprobs, targets: logprobs.gather(1, targets[:, None])[:, 0],
    "entropy": lambda logits, logprobs, targets: -(logprobs.exp() * logprobs).sum(-1),
    "mean_logits": lambda logits, logprobs, targets: logits.mean(-1),
    "is_top1": lambda logits, logprobs, targets: (logits.argmax(-1) == targets).to(logprobs.dtype),
}


def split_fused_head(module: PreTrainedModel, settings: Mapping[str, Any]) -> None:
    """Answer TRL from outside spcore's own override of `forward`. What is not known here stays TRL's."""
    outputs = settings["outputs"]
    temperature = settings["temperature"]
    are_known = bool(outputs) and set(outputs) <= set(_STATISTICS)
    if not are_known or not temperature or settings["cast_lm_head_to_fp32"]:
        return
    names = tuple(dict.fromkeys(("log_probs", *outputs)))  # the loss needs the first

    # Kept on the module, so that a deep copy calls its own; one entry for each trainer that has had the model.
    originals = vars(module).setdefault("_forwards_with_trl_head", [])
    index = len(originals)
    originals.append(module.forward)

    def forward(self: PreTrainedModel, *args: Any, **kwargs: Any) -> ModelOutput:
        original = self._forwards_with_trl_head[index]
        scores_other_tokens = kwargs.get("support_ids") is not None or kwargs.get("score_ids") is not None
        if not kwargs.get("fused_lm_head") or scores_other_tokens:
            return original(*args, **kwargs)
        return _fused_output(self, original, names, temperature, args, kwargs)

    # Not `functools.wraps`: accelerate would follow `__wrapped__`, and strip this function and spcore's override.
    forward.__signature__ = inspect.signature(type(module).forward)  # type: ignore[attr-defined]
    module.forward = MethodType(forward, module)


def _fused_output(
    model: PreTrainedModel,
    forward: Callable[..., ModelOutput],
    names: tuple[str, ...],
    temperature: float,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> ModelOutput:
    """What TRL's own `forward` returns: the loss, and the statistics with these names, each `[batch, targets]`."""
    from trl.trainer.utils import FusedCausalLMOutput

    # These are for TRL's function. Without them, the model only computes logits.
    del kwargs["fused_lm_head"]
    labels = kwargs.pop("labels", None)
    shift_labels = kwargs.pop("shift_labels", None)
    item_count = kwargs.pop("num_items_in_batch", None)
    aux_weight = kwargs.pop("router_aux_loss_coef", None)

    if shift_labels is None:
        targets = F.pad(labels[:, 1:], (0, 1), value=_IGNORED)
        length = targets.shape[1] - 1  # the last token predicts nothing
    else:
        targets = shift_labels
        length = targets.shape[1]
    flat_targets = targets.clamp_min(0).flatten()

    def reduce_chunk(logits: Tensor, tokens: Tensor) -> Tensor:
        logits = logits.float() / temperature
        logprobs = logits.log_softmax(-1)
        return torch.stack([_STATISTICS[name](logits, logprobs, flat_targets[tokens]) for name in names], dim=-1)

    with spcore.reduce_logits(model, reduce_chunk, targets=flat_targets):
        output = forward(*args, **{**kwargs, "use_cache": False})
    is_scored = targets[:, :length] != _IGNORED
    stacked = output.logits[:, :length].masked_fill(~is_scored[..., None], 0)  # [batch, length, statistics]
    values = dict(zip(names, stacked.unbind(-1), strict=True))
    if "is_top1" in values:
        values["is_top1"] = values["is_top1"].bool()

    if item_count is None:
        item_count = is_scored.sum().clamp_min(1)
    loss = -values["log_probs"].sum() / item_count

    aux_loss = None
    config = model.config.get_text_config()
    if kwargs.get("output_router_logits", getattr(config, "output_router_logits", False)):
        if aux_weight is None:
            aux_weight = getattr(config, "router_aux_loss_coef", 0.0)
        aux_loss = _balancing_loss(output, config, kwargs.get("attention_mask"), loss)
        loss = loss + aux_weight * aux_loss
    return FusedCausalLMOutput(loss=loss, **values, label_mask=is_scored, aux_loss=aux_loss)


def _balancing_loss(
    output: ModelOutput, config: PreTrainedConfig, attention_mask: Tensor | None, like: Tensor
) -> Tensor:
    """TRL uses Mixtral's for every model."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    logits = output.get("router_logits")
    if not logits:
        return like.new_zeros(())
    return load_balancing_loss_func(logits, logits[0].shape[-1], config.num_experts_per_tok, attention_mask)
