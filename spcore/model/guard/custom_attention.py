"""spcore computes attention itself, so a function that the user has put in its place is never called.

That is exact only if the function is plain attention, which a probe on made-up tokens has to show.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import masking_utils

from spcore.compat import transformers as compat
from spcore.errors import UnsupportedModelError
from spcore.log import get_logger
from spcore.model.discovery.detect import mixers
from spcore.model.guard import sandbox

if TYPE_CHECKING:
    from spcore.model.split.state import SplitTower

log = get_logger("spcore.model")
_LENGTH = 261
# The spread of the scores, and the error allowed. Wide scores show a clamp or a cap; half precision cannot take them.
_TRIALS = {torch.float32: ((1.0, 1e-4), (1000.0, 1e-2)), torch.bfloat16: ((1.0, 0.03), (16.0, 0.1))}


def replaced_functions(tower: SplitTower) -> tuple[Callable[..., Any], ...]:
    """The tower's attention function and mask function, if either is not transformers' own."""
    config = getattr(tower.spec.module, "config", None)
    first = next((layer for layer in tower.layers), None)
    modules = [module for _, module in mixers(tower.spec, first)] if first is not None else []
    functions = compat.attention_functions(compat.implementation_of(config), type(modules[0]) if modules else None)
    return () if all(map(compat.is_own_function, functions)) else functions


def check(tower: SplitTower, device: torch.device) -> None:
    """Refuse the tower's attention function unless it is transformers' own, or does the same. No collective."""
    functions = replaced_functions(tower)
    if not functions or functions in tower.plain_functions:
        return
    attend, build_mask = functions
    name = compat.implementation_of(tower.spec.module.config)
    label = f'{getattr(attend, "__qualname__", attend)} (attn_implementation="{name}")'
    for layer in tower.layers:
        for _, module in mixers(tower.spec, layer):
            is_called = compat.calls_attention_interface(type(module))
            if is_called and (fault := _probe(module, attend, build_mask, device)):
                raise UnsupportedModelError(
                    f"The attention function {label} is not plain attention: {fault}. spcore would never call it. "
                    'Use model.set_attn_implementation("sdpa"), or write it as a backend (`spcore new-plugin`).'
                )
    tower.plain_functions.append(functions)
    message = f"{label} gives plain attention on a probe, so spcore's attention takes its place. It is not called."
    log.warning("attention_replaced", tower=tower.label, message=message)


def _probe(module: nn.Module, attend: Any, build_mask: Any, device: torch.device) -> str | None:
    """How the function differs from plain attention, if it does."""
    errors = []
    for dtype, trials in _TRIALS.items():  # a fused op may take only the second
        try:
            with sandbox.quiet(device), torch.enable_grad(), torch.autocast(device.type, enabled=False):
                for spread, allowed in trials:
                    error = _error(module, attend, build_mask, device, dtype, spread)
                    if not error < allowed:
                        return f"with scores of about {spread:g}, its result or gradients differ by {error:.2g}"
            return None
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as failure:
            errors.append(failure)
    return f"on made-up tokens it fails with {type(errors[0]).__name__}: {errors[0]}"


def _error(module: Any, attend: Any, build_mask: Any, device: torch.device, dtype: torch.dtype, spread: float) -> float:
    groups, size = getattr(module, "num_key_value_groups", 1), getattr(module, "head_dim", 64)
    causal, generator = bool(getattr(module, "is_causal", True)), torch.Generator().manual_seed(0)
    q, k, v, grad = (
        torch.randn(1, heads, _LENGTH, size, generator=generator, device="cpu").to(device, dtype).requires_grad_()
        for heads in (2 * groups, 2, 2, 2 * groups)
    )
    scale = spread / math.sqrt(size)
    mask = build_mask and build_mask(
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
    actual = attend(module, q, k, v, mask, dropout=0.0, scaling=scale)[0].transpose(1, 2)
    expected = _plain(q, k, v, scale, causal)
    results = [(out, *torch.autograd.grad(out, (q, k, v), grad.to(out.dtype))) for out in (actual, expected)]
    return max(float((a.float() - b.float()).norm() / b.float().norm()) for a, b in zip(*results, strict=True))


def _plain(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    k, v = (tensor.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    scores = q.float() @ k.mT * scale
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1) @ v
