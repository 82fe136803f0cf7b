"""TRL's per-token statistics, each rank computing those of its own tokens.

TRL's trainers ask the model for them with `fused_lm_head=True`. TRL's own answer is exact on a parallel model, but
every rank would run the head on all tokens.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import spcore

_IGNORED = -100
_STATISTICS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "log_probs": lambda logits, logprobs, targets: logprobs.gather(1, targets[:, None])[:, 0],
    "entropy": lambda logits, logprobs, targets: -(logprobs.exp() * logprobs).sum(-1),
    "mean_logits": lambda logits, logprobs, targets: logits.mean(-1),
    "is_top1": lambda logits, logprobs, targets: (logits.argmax(-1) == targets).to(logprobs.dtype),
}
_TRL_ARGUMENTS = ("fused_lm_head", "labels", "shift_labels", "num_items_in_batch", "router_aux_loss_coef")


def split_fused_head(module: Any, settings: Mapping[str, Any]) -> None:
    """Answer TRL from outside spcore's own override of `forward`. What is not known here stays TRL's."""
    outputs, temperature = settings["outputs"], settings["temperature"]
    if not outputs or not temperature or set(outputs) - set(_STATISTICS) or settings["cast_lm_head_to_fp32"]:
        return

    # Kept on the module, so that a deep copy calls its own; one entry for each trainer that has had the model.
    inner = vars(module).setdefault("_forwards_with_trl_head", [])
    index = len(inner)
    inner.append(module.forward)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        original = self._forwards_with_trl_head[index]
        if not kwargs.get("fused_lm_head") or any(
            kwargs.get(name) is not None for name in ("support_ids", "score_ids")
        ):
            return original(*args, **kwargs)
        return _statistics(self, original, tuple(dict.fromkeys(("log_probs", *outputs))), temperature, args, kwargs)

    # Not `functools.wraps`: accelerate would follow `__wrapped__`, and strip this function and spcore's override.
    forward.__signature__ = inspect.signature(type(module).forward)  # type: ignore[attr-defined]
    module.forward = MethodType(forward, module)


def _statistics(
    model: Any,
    forward: Callable[..., Any],
    names: tuple[str, ...],
    temperature: float,
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    from trl.trainer.utils import FusedCausalLMOutput

    _, labels, shift_labels, items, aux_weight = (kwargs.pop(name, None) for name in _TRL_ARGUMENTS)
    targets = F.pad(labels[:, 1:], (0, 1), value=_IGNORED) if shift_labels is None else shift_labels
    flat = targets.clamp_min(0).flatten()

    def tile(logits: Tensor, tokens: Tensor) -> Tensor:
        logits = logits.float() / temperature
        logprobs = logits.log_softmax(-1)
        return torch.stack([_STATISTICS[name](logits, logprobs, flat[tokens]) for name in names], dim=-1)

    with spcore.reduce_logits(model, tile):
        output = forward(*args, **{**kwargs, "use_cache": False})
    length = targets.shape[1] - (shift_labels is None)
    mask = targets[:, :length] != _IGNORED
    values = dict(zip(names, output.logits[:, :length].masked_fill(~mask[..., None], 0).unbind(-1), strict=True))
    if "is_top1" in values:
        values["is_top1"] = values["is_top1"].bool()
    loss = -values["log_probs"].sum() / (mask.sum().clamp_min(1) if items is None else items)
    aux_loss, config = None, model.config.get_text_config()
    if kwargs.get("output_router_logits", getattr(config, "output_router_logits", False)):
        aux_loss = _balancing_loss(output, config, kwargs.get("attention_mask"), loss)
        loss = loss + (getattr(config, "router_aux_loss_coef", 0.0) if aux_weight is None else aux_weight) * aux_loss
    return FusedCausalLMOutput(loss=loss, **values, label_mask=mask, aux_loss=aux_loss)


def _balancing_loss(output: Any, config: Any, attention_mask: Tensor | None, like: Tensor) -> Tensor:
    """TRL uses Mixtral's for every model."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    logits = output.get("router_logits")
    if not logits:
        return like.new_zeros(())
    return load_balancing_loss_func(logits, logits[0].shape[-1], config.num_experts_per_tok, attention_mask)
