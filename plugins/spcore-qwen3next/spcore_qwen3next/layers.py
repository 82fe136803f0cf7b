"""The gated delta net keeps its own `forward`. Only the two functions in it that mix tokens are wrapped."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import spcore
from spcore import Forward, Shard, SpcoreError, UnsupportedModelError, Wrap
from spcore_qwen3next.convolution import Halos
from spcore_qwen3next.rule import Documents, run_rule


@dataclass
class _Visit:
    """One call of a delta net. It reaches the two functions in the keyword arguments that `forward` passes on."""

    shard: Shard
    module: Any
    wrapped: set[str] = field(default_factory=set)

    @property
    def documents(self) -> list[int]:
        """Their lengths among this call's tokens."""
        forward = self.shard.forward
        return (forward.documents - forward.past).tolist()

    @property
    def home(self) -> str:
        """The module of transformers that defines the delta net."""
        return next(cls.__module__ for cls in type(self.module).__mro__ if cls.__module__.startswith("transformers."))

    @property
    def kept(self) -> dict[str, Tensor] | None:
        return None if self.shard.cache is None else self.shard.cache.state


class DeltaWrap(Wrap):
    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> None:
        """Stock's fused convolution takes the documents from `seq_idx`, so it must agree with the core's."""
        numbers = arguments.get("seq_idx")
        if numbers is None or DeltaWrap in forward.memo:
            return
        starts = numbers.diff(dim=-1, prepend=numbers[..., :1] - 1).expand(forward.shape[0], -1).flatten().nonzero()
        if not np.isin(starts.cpu().numpy(), np.r_[0, np.cumsum(forward.documents - forward.past)]).all():
            raise SpcoreError(
                "seq_idx marks documents that neither position_ids nor cu_seq_lens_q marks. "
                "Restart position_ids at each document."
            )
        forward.memo[DeltaWrap] = True


def delta_net(original: Callable[..., Tensor], module: Any, *args: Any, **kwargs: Any) -> Tensor:
    visit = _Visit(spcore.current_shard(), module)
    out = original(module, *args, **kwargs, spcore_visit=visit)
    if missed := {"convolution", "delta rule"} - visit.wrapped:
        raise UnsupportedModelError(
            f"{type(module).__name__} ran its {' and '.join(sorted(missed))} without transformers' own function, so it "
            "saw one shard alone. Load the model without use_kernels, or undo the patch that replaced it."
        )
    return out


@torch.compiler.disable
def convolution(
    original: Callable[..., Tensor], hidden_states: Tensor, weight: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """`[1, channels, n]` in and out."""
    visit = kwargs.pop("spcore_visit", None)
    if visit is None:
        return original(hidden_states, weight, *args, **kwargs)
    visit.wrapped.add("convolution")
    kwargs.pop("seq_idx", None)  # the halos keep the documents apart
    memo, key = visit.shard.forward.memo, (Halos, weight.shape[-1] - 1, hidden_states.device)
    if key not in memo:
        memo[key] = Halos(visit.shard.layout, visit.documents, *key[1:])
    out = memo[key].convolve(lambda inputs: original(inputs, weight, *args, **kwargs), hidden_states[0].T, visit.kept)
    return out.T[None]


@torch.compiler.disable
def delta_rule(
    original: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **kwargs: Any
) -> Any:
    """`[1, n, heads, ...]` in and out."""
    visit = kwargs.pop("spcore_visit", None)
    if visit is None:
        return original(query, key, value, g=g, beta=beta, **kwargs)
    visit.wrapped.add("delta rule")
    memo = visit.shard.forward.memo
    if (Documents, query.device) not in memo:
        memo[Documents, query.device] = Documents(visit.documents, query.device)
    documents = memo[Documents, query.device]
    if visit.shard.forward.past and documents.lengths[0] == 1:
        original = sys.modules[visit.home].torch_recurrent_gated_delta_rule
    rule = partial(original, use_qk_l2norm_in_kernel=kwargs["use_qk_l2norm_in_kernel"])
    copies = key.shape[2] // visit.module.num_k_heads  # 5.17 has repeated the key heads already; one copy travels
    inputs = query[0, :, ::copies], key[0, :, ::copies], value[0], g[0], beta[0]
    return run_rule(rule, visit.shard.layout, documents, inputs, visit.kept)[None], None
