"""The gated delta net keeps its own `forward`. Only the two functions in it that mix tokens are wrapped."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import spcore
from spcore import Forward, Shard, SpcoreError, UnsupportedModelError, Wrap
from spcore_qwen3next.rule import DeltaRule

_CONVOLUTION = "convolution"
_DELTA_RULE = "delta rule"


@dataclass
class _Call:
    """One call of a delta net. It reaches the two functions in the keyword arguments that `forward` passes on.

    Attributes:
        wrapped: Which of the two have run so far.
    """

    shard: Shard
    module: nn.Module
    wrapped: set[str] = field(default_factory=set)


class DeltaWrap(Wrap):
    """Splits the arguments as the default does, and checks `seq_idx` once a pass."""

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> None:
        seq_idx = arguments.get("seq_idx")
        if seq_idx is not None and DeltaWrap not in forward.memo:
            _check_documents_agree(forward, seq_idx)
            forward.memo[DeltaWrap] = True


def _check_documents_agree(forward: Forward, seq_idx: Tensor) -> None:
    """Stock's fused convolution takes the documents from `seq_idx`, so it must mark none that spcore does not know."""
    changes = seq_idx.diff(dim=-1, prepend=seq_idx[..., :1] - 1)  # not zero at the first token of a document
    starts = changes.expand(forward.shape[0], -1).flatten().nonzero()
    known_starts = np.concatenate([[0], np.cumsum(forward.documents - forward.past)])
    if not np.isin(starts.cpu().numpy(), known_starts).all():
        raise SpcoreError(
            "seq_idx marks documents that neither position_ids nor cu_seq_lens_q marks. "
            "Restart position_ids at each document."
        )


def delta_net(original: Callable[..., Tensor], module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Around the delta net's `forward`: makes sure that both of its token mixers were reached."""
    call = _Call(spcore.current_shard(), module)
    out = original(module, *args, **kwargs, spcore_call=call)
    missed = {_CONVOLUTION, _DELTA_RULE} - call.wrapped
    if missed:
        raise UnsupportedModelError(
            f"{type(module).__name__} ran its {' and '.join(sorted(missed))} without transformers' own function, so it "
            "saw one shard alone. Load the model without use_kernels, or undo the patch that replaced it."
        )
    return out


@torch.compiler.disable
def convolution(
    original: Callable[..., Tensor], hidden_states: Tensor, weight: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Around `causal_conv1d_fn`: `[1, channels, n]` in and out."""
    call = kwargs.pop("spcore_call", None)
    if call is None:
        return original(hidden_states, weight, *args, **kwargs)
    call.wrapped.add(_CONVOLUTION)
    kwargs.pop("seq_idx", None)  # the halos keep the documents apart

    def convolve(sequence: Tensor) -> Tensor:
        return original(sequence, weight, *args, **kwargs)

    out = spcore.causal_convolution(call.shard, convolve, hidden_states[0].T, halo=weight.shape[-1] - 1)
    return out.T[None]


@torch.compiler.disable
def delta_rule(
    original: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Around `torch_chunk_gated_delta_rule`: `[1, n, heads, ...]` in and out. The state stays in spcore's cache."""
    call = kwargs.pop("spcore_call", None)
    if call is None:
        return original(query, key, value, g=g, beta=beta, **kwargs)
    call.wrapped.add(_DELTA_RULE)

    # The layer is given no cache, so it cannot tell a decoding step, for which stock has a rule of its own.
    forward = call.shard.forward
    is_decoding_step = forward.past > 0 and forward.shape[1] == forward.past + 1
    function = _modeling(call.module).torch_recurrent_gated_delta_rule if is_decoding_step else original
    rule = DeltaRule(partial(function, use_qk_l2norm_in_kernel=kwargs["use_qk_l2norm_in_kernel"]))

    copies = key.shape[2] // call.module.num_k_heads  # 5.17 has repeated the key heads already; one copy travels
    inputs = [query[0, :, ::copies], key[0, :, ::copies], value[0], g[0], beta[0]]
    out = spcore.recurrent_scan(call.shard, rule.scan, inputs, scan_packed=rule.scan_packed)
    return out[None], None


def _modeling(module: nn.Module) -> ModuleType:
    """The file of transformers that defines this delta net, or its base class."""
    stock_class = next(cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers."))
    return sys.modules[stock_class.__module__]
