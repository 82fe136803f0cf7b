"""FlashAttention 3 and 4, from their own packages or from the kernel that a model's config names.

torch can put them in the place of its own op, but only for the whole process. So they are called directly, through
the two functions that take and give a log-sum-exp.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import logging
import re
import sys
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from spcore import Rates
from spcore_cuda.calls import Call
from spcore_cuda.cudnn_share import RATES
from spcore_cuda.draws import Draws
from spcore_cuda.ragged import FlashKernel

log = logging.getLogger("spcore.cuda")


class _LaterFlash(FlashKernel):
    """What versions 3 and 4 have in common. Neither has dropout, so neither is chosen for it.

    Attributes:
        interface: The module that has the functions.
        majors: The compute capabilities that the version is made for.
        forward_function: The name by which a module is known to be of this version.
    """

    interface: ModuleType
    majors: range
    forward_function: str
    rates = Rates(RATES.dense_flops)  # assumed to be cuDNN's, which uses the same instructions

    @staticmethod
    def _ragged(call: Call) -> dict[str, object]:
        max_queries, max_keys = call.bounds
        offsets = {"cu_seqlens_q": call.q_offsets, "cu_seqlens_k": call.k_offsets}
        return {**offsets, "max_seqlen_q": max_queries, "max_seqlen_k": max_keys}


class Flash3Kernel(_LaterFlash):
    name = "flash3"
    majors = range(9, 10)
    forward_function = "_flash_attn_forward"

    def attend(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float, draws: Draws) -> tuple[Tensor, Tensor]:
        options = {"softmax_scale": scale, "causal": call.is_causal, **call.window(unlimited=-1)}
        # With 0 splits, the op decides whether to spread a few queries' keys over the GPU.
        splits = 1 if torch.are_deterministic_algorithms_enabled() else 0
        out, lse, *_ = self.interface._flash_attn_forward(q, k, v, **self._ragged(call), **options, num_splits=splits)
        return out, lse

    def differentiate(
        self, inputs: list[Tensor], lse: Tensor, call: Call, scale: float, draws: Draws
    ) -> tuple[Tensor, ...]:
        _, q, k, v, _ = inputs
        grads = {name: like.new_empty(like.shape) for name, like in (("dq", q), ("dk", k), ("dv", v))}
        self.interface._flash_attn_backward(
            *inputs,
            lse,
            **self._ragged(call),
            **grads,
            softmax_scale=scale,
            is_causal=call.is_causal,
            **call.window(unlimited=-1),
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )
        return tuple(grads.values())


class Flash4Kernel(_LaterFlash):
    name = "flash4"
    majors = range(9, 13)
    forward_function = "_flash_attn_fwd"

    def attend(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float, draws: Draws) -> tuple[Tensor, Tensor]:
        options = {"softmax_scale": scale, "causal": call.is_causal, **call.window(unlimited=None)}
        out, lse, *_ = self.interface._flash_attn_fwd(q, k, v, **self._ragged(call), **options, return_lse=True)
        return out, lse

    def differentiate(
        self, inputs: list[Tensor], lse: Tensor, call: Call, scale: float, draws: Draws
    ) -> tuple[Tensor, ...]:
        grad, q, k, v, out = inputs
        options = {"softmax_scale": scale, "causal": call.is_causal, **call.window(unlimited=None)}
        deterministic = torch.are_deterministic_algorithms_enabled()
        return self.interface._flash_attn_bwd(
            q, k, v, out, grad, lse, **self._ragged(call), **options, deterministic=deterministic
        )


_PACKAGES = ("flash_attn_interface", "flash_attn.cute.interface")  # where both fit the GPU, the older is preferred
_NAMED = re.compile(r"flash[-_](attention_|attn)[34]")  # as in flash_attention_3 and kernels-community/flash-attn3


def later_versions(implementation: str, major: int) -> Iterator[type[FlashKernel]]:
    """Those that are made for this compute capability: the one that the model names first, then the installed."""
    interfaces = [_named(implementation)] + [_installed(package) for package in _PACKAGES]
    for interface in interfaces:
        if interface is None:
            continue
        for kind in (Flash3Kernel, Flash4Kernel):
            if hasattr(interface, kind.forward_function) and major in kind.majors:
                yield _bound(kind, interface)


@functools.cache
def _bound(kind: type[_LaterFlash], interface: ModuleType) -> type[FlashKernel]:
    """A subclass of `kind` that calls `interface`. There is one for each pair, since trials are remembered by class."""
    return type(kind.__name__, (kind,), {"interface": interface})


def _named(implementation: str) -> ModuleType | None:
    """transformers has loaded the kernel along with the model, from its package or from the hub."""
    if not _NAMED.search(implementation):
        return None
    from transformers.modeling_flash_attention_utils import lazy_import_flash_attention

    try:
        functions, _ = lazy_import_flash_attention(implementation)
        ragged_function = functions[1]
    except Exception as error:  # loading a compiled extension may raise anything
        log.warning("%s does not load, so another kernel takes its place: %s", implementation, error)
        return None
    return sys.modules.get(ragged_function.__module__)


@functools.cache
def _installed(name: str) -> ModuleType | None:
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        return None
    try:
        return importlib.import_module(name)
    except Exception as error:  # version 2's package has version 4's name, but not always its parts
        log.info("%s does not load: %s", name, error)
        return None
