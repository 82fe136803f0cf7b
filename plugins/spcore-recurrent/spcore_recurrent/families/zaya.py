"""Zaya: ordinary attention, whose queries and keys are convolved, and half of whose values come one token late."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.zaya.modeling_zaya import ZayaCCAProjection

import spcore
from spcore import Patch, Shard, Tower

_Project = Callable[..., tuple[Tensor, ...]]


class LayerWrap(spcore.Wrap):
    """A layer gets its two masks in a dict. The shard has attention's, so only the convolution's is left."""

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        masks = {**arguments["attention_mask"], "causal": None}
        return super().split(shard, {**arguments, "attention_mask": masks})


def patches(tower: Tower) -> list[Patch]:
    return [Patch((ZayaCCAProjection, "forward"), _project, stand_in=_project_each_token)]


def _project(original: _Project, module: Any, hidden_states: Tensor, *others: Any) -> tuple[Tensor, ...]:
    """The stock projection, on the shard with its halos: `[1, n, hidden]` -> `q, k, v [1, n, heads, size]`."""
    _, padding = others  # after the cache, whose name depends on transformers' version
    if padding is not None:
        hidden_states = hidden_states * padding[..., None].to(hidden_states.dtype)
    # One more channel tells tokens from the zeros that precede a document.
    marked = F.pad(hidden_states[0], (0, 1), value=1)
    halo = max(module.conv_kernel_size, 1)
    joined = spcore.causal_convolution(spcore.current_shard(), partial(_convolve, original, module), marked, halo=halo)
    heads = [module.num_attention_heads, module.num_key_value_heads, module.num_key_value_heads]
    return joined.unflatten(1, (sum(heads), -1))[None].split(heads, dim=2)


def _convolve(original: _Project, module: Any, marked: Tensor) -> Tensor:
    """`[1, hidden + 1, length]` -> `[1, channels of q, k and v, length]`."""
    hidden_states, is_token = marked[:, :-1].mT, marked[:, -1:]

    def zero_before_documents(convolution: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """Stock pads after its linear layers, so their biases must not reach those places."""
        (padded,) = inputs
        return padded * F.pad(is_token, (module.conv_kernel_size, 0)).to(padded.dtype)

    with module.conv_qk_depthwise.register_forward_pre_hook(zero_before_documents):
        projected = original(module, hidden_states, None, None)
    return torch.cat(projected, dim=2).flatten(2).mT


def _project_each_token(original: _Project, module: Any, hidden_states: Tensor, *others: Any) -> tuple[Tensor, ...]:
    """For the guard: each token is a batch row of its own."""
    return tuple(tensor.transpose(0, 1) for tensor in original(module, hidden_states.transpose(0, 1), None, None))
