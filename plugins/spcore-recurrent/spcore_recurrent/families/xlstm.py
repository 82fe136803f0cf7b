"""xLSTM: linear attention with an exponential input gate, a forget gate, and a normaliser."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.xlstm import modeling_xlstm as modeling

import spcore
from spcore import Patch, Tower, UnsupportedModelError
from spcore_recurrent.calls import without_mixing
from spcore_recurrent.families import scaled
from spcore_recurrent.families.caches import hide_split_cache
from spcore_recurrent.pieces import in_pieces

_CHUNKS_IN_A_PIECE = 8
_SUMMARY_WORK = 0.2  # one of the scan's four matrix products, without its loop
_SATURATED = 1e4  # a gate's input that opens or shuts it fully, and fits float16
# The backend's five inputs: in transformers, and in the mlstm_kernels package.
_INPUT_NAMES = (("query", "key", "value", "igate", "fgate"), ("q", "k", "v", "i", "f"))


def patches(tower: Tower) -> list[Patch]:
    backends = {type(module) for name, module in tower.module.named_modules() if name.endswith(".mlstm_backend")}
    return [
        Patch((modeling.xLSTMForCausalLM, "forward"), _in_one_pass),
        Patch((modeling.xLSTMModel, "forward"), _decode),
        *(Patch((backend, "forward"), _split_scan, stand_in=_no_scan) for backend in backends),
    ]


def _in_one_pass(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """In evaluation, the stock model would cut a long input into parts, and run those one after another."""
    config = model.config
    model.config = copy.copy(config)  # other models may share it
    model.config.max_inference_chunksize = sys.maxsize
    try:
        return original(model, *args, **kwargs)
    finally:
        model.config = config


def _decode(original: Callable[..., Any], decoder: Any, *args: Any, **kwargs: Any) -> Any:
    return _in_one_pass(partial(hide_split_cache, original), decoder, *args, **kwargs)


def _split_scan(original: Callable[..., Any], backend: Any, *args: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
    """For the backend's `forward`: `[1, heads, n, ...]` in and out."""
    kernel = backend.config.chunkwise_kernel
    if "siging" in kernel:
        raise UnsupportedModelError(
            f"The kernel {kernel} has a sigmoid input gate, and other states than spcore-recurrent knows. "
            "Run this model inside spcore.unsplit(model)."
        )
    inputs = [tensor[0].transpose(0, 1) for tensor in _inputs_among(backend, args, kwargs)]
    memory = _Memory(original, backend)
    handover = spcore.Handover(_summarize, _advance, work=_SUMMARY_WORK) if memory.differentiates_states else None
    out = spcore.recurrent_scan(spcore.current_shard(), memory.scan, inputs, handover=handover)
    return out.transpose(0, 1)[None], None


def _no_scan(original: Callable[..., Any], backend: Any, *args: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
    q, k, v, input_gate, forget_gate = (tensor.transpose(1, 2) for tensor in _inputs_among(backend, args, kwargs))
    return without_mixing(v, q, k, input_gate, forget_gate).transpose(1, 2), None


def _inputs_among(backend: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    given = {name for name, value in kwargs.items() if value is not None}
    for names in _INPUT_NAMES:
        if not args and given == set(names):
            return [kwargs[name] for name in names]
    raise UnsupportedModelError(
        f"{type(backend).__name__} is called with other arguments than spcore-recurrent knows: {sorted(given)}, and "
        f"{len(args)} by position. Uninstall the xlstm package, so that transformers uses its own layers."
    )


@dataclass(frozen=True)
class _Memory:
    """The model's backend, in the form that `spcore.recurrent_scan` calls.

    The inputs are `q, k [batch, length, H, Dk]`, `v [batch, length, H, Dv]`, and the inputs of the two gates,
    `[batch, length, H]`. A state is float32 `[batch, H, Dk, Dv + 2]`: the matrix C, the normaliser n, and the logarithm
    m of their scale.
    """

    function: Callable[..., Any]
    backend: Any

    @property
    def differentiates_states(self) -> bool:
        """The hand-written backward passes of mlstm_kernels leave n and m out, so they must get whole documents."""
        is_from_transformers = type(self.backend).__module__ == modeling.__name__
        return is_from_transformers or self.backend.config.chunkwise_kernel == "chunkwise--native_autograd"

    def scan(self, inputs: list[Tensor], heads: slice, state: Tensor | None) -> tuple[Tensor, Tensor]:
        if not self.differentiates_states:
            return self._run(inputs, state)
        return in_pieces(self._run, inputs, state, _CHUNKS_IN_A_PIECE * self.backend.config.chunk_size)

    def _run(self, inputs: list[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        _, k, v, _, _ = inputs
        batch_size, length, heads, key_size = k.shape
        is_decoding = length == 1 and self.backend.config.mode == "inference" and not torch.is_grad_enabled()
        if not is_decoding:
            inputs = _whole_chunks(inputs, self.backend.config.chunk_size)
        if state is None:
            state = v.new_zeros(batch_size, heads, key_size, v.shape[3] + 2, dtype=torch.float32)

        heads_first = [tensor.transpose(1, 2).contiguous() for tensor in inputs]
        out, (C, n, m) = self.function(self.backend, *heads_first, *_unpack(state, v.dtype), return_last_states=True)
        state = torch.cat([C, n[..., None], m[..., None].expand(-1, -1, key_size, 1)], dim=3).float()
        return out[:, :, :length].transpose(1, 2).to(v.dtype), state


def _whole_chunks(inputs: list[Tensor], chunk_size: int) -> list[Tensor]:
    """Adds tokens that leave the state as it is. A backend refuses a part of a chunk, or runs it token by token."""
    *qkv, input_gate, forget_gate = inputs
    missing = -input_gate.shape[1] % chunk_size
    if not missing:
        return inputs
    return [
        *(F.pad(tensor, (0, 0, 0, 0, 0, missing)) for tensor in qkv),
        F.pad(input_gate, (0, 0, 0, missing), value=-_SATURATED),
        F.pad(forget_gate, (0, 0, 0, missing), value=_SATURATED),
    ]


def _unpack(state: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """C, n and m, in the dtype that the stock cache would give them. The first two make up for the rounding of m."""
    terms, log_scale = state[..., :-1], state[:, :, :1, -1:]
    rounded = log_scale.to(dtype)
    if dtype != state.dtype:
        terms = terms * torch.exp(log_scale - rounded).detach()
    return [part.to(dtype).contiguous() for part in (terms[..., :-1], terms[..., -1], rounded[..., 0])]


def _summarize(inputs: list[Tensor]) -> Tensor:
    """`[batch, H, Dk, Dv + 3]`: the state left from zero, and the logarithm of an entering one's decay."""
    k, v, input_gate, forget_gate = (tensor.transpose(1, 2).float() for tensor in inputs[1:])
    # Summed from the end, so that the tokens that still count keep their precision in a long segment.
    log_decay_from = F.logsigmoid(forget_gate).flip(2).cumsum(2).flip(2)
    log_weights = input_gate + F.pad(log_decay_from[..., 1:], (0, 1))
    log_scale = log_weights.amax(2, keepdim=True)
    weighted = k * torch.exp(log_weights - log_scale)[..., None]
    with torch.autocast(k.device.type, enabled=False):
        C = weighted.mT @ v
    logarithms = torch.stack([log_scale, log_decay_from[..., :1]], dim=3).expand(*C.shape[:3], 2)
    return torch.cat([C, weighted.sum(2)[..., None], logarithms], dim=3)


def _advance(summary: Tensor, state: Tensor | None) -> Tensor:
    # Even an empty state has a scale, which shows in the result through the backend's `eps`.
    return scaled.advance(summary, torch.zeros_like(summary[..., :-1]) if state is None else state)
