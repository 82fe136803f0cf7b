"""spcore computes attention itself, so a function that the user has put in its place is never called.

That is exact only if the function is plain attention, which a probe on made-up tokens has to show.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import masking_utils

from spcore.compat import transformers as compat
from spcore.errors import UnsupportedModelError
from spcore.kit.family import Tower
from spcore.log import get_logger
from spcore.model.discovery.towers import label_of, layers_of, mixers
from spcore.model.guard import sandbox
from spcore.model.patching.patches import without_switch

log = get_logger("spcore.model")
_LENGTH = 261
# The spread of the scores, and the error allowed. Wide scores show a clamp or a cap; half precision cannot take them.
_TRIALS = {torch.float32: ((1.0, 1e-4), (1000.0, 1e-2)), torch.bfloat16: ((1.0, 0.03), (16.0, 0.1))}


class AttentionFunctions(NamedTuple):
    """What the stock model would call. Either may be None."""

    attend: Any
    build_mask: Any


def replaced_functions(tower: Tower) -> AttentionFunctions | None:
    """The tower's attention function and mask function, if either is not transformers' own."""
    layers = layers_of(tower)
    first_mixers = mixers(tower, layers[0]) if len(layers) else []
    mixer_class = type(first_mixers[0]) if first_mixers else None
    implementation = compat.implementation_of(getattr(tower.module, "config", None))
    attend, build_mask = compat.attention_functions(implementation, mixer_class)
    functions = AttentionFunctions(without_switch(attend), build_mask)  # a plugin's patch is not the user's function
    return None if all(compat.is_own_function(function) for function in functions) else functions


def check(tower: Tower, device: torch.device, proved_plain: list[AttentionFunctions]) -> None:
    """Refuse the tower's attention function unless it is transformers' own, or does the same. No collective.

    Functions that pass are added to `proved_plain`, and not probed again.
    """
    functions = replaced_functions(tower)
    if functions is None or functions in proved_plain:
        return
    function_name = getattr(functions.attend, "__qualname__", functions.attend)
    label = f'{function_name} (attn_implementation="{compat.implementation_of(tower.module.config)}")'
    for layer in layers_of(tower):
        for module in mixers(tower, layer):
            if not compat.calls_attention_interface(type(module)):
                continue
            fault = _probe(module, functions, device)
            if fault is not None:
                raise UnsupportedModelError(
                    f"The attention function {label} is not plain attention: {fault}. spcore would never call it. "
                    'Use model.set_attn_implementation("sdpa"), or write it as a backend (`spcore new-plugin`).'
                )
    proved_plain.append(functions)
    message = f"{label} gives plain attention on a probe, so spcore's attention takes its place. It is not called."
    log.warning("attention_replaced", tower=label_of(tower), message=message)


def _probe(module: nn.Module, functions: AttentionFunctions, device: torch.device) -> str | None:
    """How the function differs from plain attention, if it does."""
    errors = []
    for dtype, trials in _TRIALS.items():  # a fused op may take only the second
        try:
            with sandbox.quiet(device), torch.enable_grad(), torch.autocast(device.type, enabled=False):
                for spread, allowed in trials:
                    error = _largest_error(module, functions, device, dtype, spread)
                    if not error < allowed:
                        return f"with scores of about {spread:g}, its result or gradients differ by {error:.2g}"
            return None
        except Exception as failure:
            if sandbox.is_machine_failure(failure):
                raise
            errors.append(failure)
    return f"on made-up tokens it fails with {type(errors[0]).__name__}: {errors[0]}"


def _largest_error(
    module: nn.Module, functions: AttentionFunctions, device: torch.device, dtype: torch.dtype, spread: float
) -> float:
    """Among the function's output and its three gradients, relative to plain attention's."""
    kv_heads, size = 2, getattr(module, "head_dim", 64)
    heads = kv_heads * getattr(module, "num_key_value_groups", 1)
    causal = bool(getattr(module, "is_causal", True))
    generator = torch.Generator().manual_seed(0)

    def draw(heads: int) -> Tensor:
        values = torch.randn(1, heads, _LENGTH, size, generator=generator, device="cpu")
        return values.to(device, dtype).requires_grad_()

    q, k, v, grad = draw(heads), draw(kv_heads), draw(kv_heads), draw(heads)
    scale = spread / math.sqrt(size)
    mask = None
    if functions.build_mask is not None:
        mask = functions.build_mask(
            batch_size=1,
            q_length=_LENGTH,
            kv_length=_LENGTH,
            mask_function=masking_utils.causal_mask_function if causal else masking_utils.bidirectional_mask_function,
            attention_mask=None,
            allow_is_causal_skip=causal,
            dtype=dtype,
            config=compat.real_config(getattr(module, "config", None)),
            device=device,
        )

    def with_gradients(out: Tensor) -> list[Tensor]:
        return [tensor.float() for tensor in (out, *torch.autograd.grad(out, (q, k, v), grad.to(out.dtype)))]

    actual = with_gradients(functions.attend(module, q, k, v, mask, dropout=0.0, scaling=scale)[0].transpose(1, 2))
    expected = with_gradients(_plain(q, k, v, scale, causal))
    return max(float((a - e).norm() / e.norm()) for a, e in zip(actual, expected, strict=True))


def _plain(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    k, v = (tensor.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    scores = q.float() @ k.mT * scale
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1) @ v
