"""Runs attention on a layout: plans the exchange, chooses the kernel, and keeps both for the next layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from spcore.attention.config import AttentionConfig
from spcore.attention.exchange import hybrid
from spcore.attention.exchange.ring import Expand, Ring
from spcore.attention.kernels.contract import Kernel
from spcore.attention.kernels.rates import Rates
from spcore.attention.mask import Mask
from spcore.attention.planning.planner import Plan, Planner
from spcore.distributed.group import Group
from spcore.distributed.layout import Layout
from spcore.distributed.selective import hidden_from_checkpoint

# Chooses the kernel for a kind of layer. Two that compare equal must choose alike.
SelectKernel = Callable[[AttentionConfig, torch.device], Kernel]

# By group, not by engine: a rank may have dropped an engine that its peers have kept.
_rates: WeakKeyDictionary[Group, dict[Any, Any]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Latent:
    """Keys and values in a compressed form: `expand(values[some rows], *weights)` gives those rows' `(k, v)`.

    `expand` must be a pure, token-wise function of its arguments.
    """

    values: Tensor
    expand: Expand
    weights: tuple[Tensor, ...] = ()


class Engine:
    def __init__(
        self, group: Group, select_kernel: SelectKernel, strategy: str = "auto", ulysses_size: int | None = None
    ) -> None:
        self.group = group
        self._select_kernel = select_kernel
        self.planner = Planner(group, strategy, ulysses_size)
        self._kernels: dict[tuple[AttentionConfig, torch.device], Kernel] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Engine:
        return self  # it holds only caches

    def kernel(self, config: AttentionConfig, device: torch.device) -> Kernel:
        if (config, device) not in self._kernels:
            with hidden_from_checkpoint():  # a backend may try its ops out
                self._kernels[config, device] = self._select_kernel(config, device)
        return self._kernels[config, device]

    def attend(
        self,
        q: Tensor,
        keys: tuple[Tensor, Tensor] | Latent,
        layout: Layout,
        mask: Mask,
        config: AttentionConfig,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Plan]:
        """`q [rows, H, D]` with `k [rows, G, D]` and `v [rows, G, Dv]` -> `[rows, H, Dv]`, and the plan used."""
        latent = keys if isinstance(keys, Latent) else None
        latent_size = 0 if latent is None else latent.values.shape[1:].numel()
        kernel = self.kernel(config, q.device)
        rates = None if q.is_cpu else self._shared_rates(kernel, config, q.device)
        plan = self.planner.plan(layout, mask, config, on_host=q.is_cpu, latent_size=latent_size, rates=rates)
        payload: tuple[Tensor, ...]
        weights: tuple[Tensor, ...] = ()
        if not isinstance(keys, Latent):
            payload = keys
        elif plan.estimate.latent:
            payload, weights = (keys.values,), keys.weights
        else:
            payload = keys.expand(keys.values, *keys.weights)
        expand = latent.expand if latent is not None and plan.estimate.latent else None
        ring = Ring(self.group, plan.peers, plan.schedule, mask, config, kernel, expand)
        dummy = len(q) - layout.counts[layout.rank]
        if dummy:
            q, payload = q[:0], tuple(tensor[:0] for tensor in payload)
        with hidden_from_checkpoint(but_attention=True):
            if plan.gather is not None:
                payload = plan.gather(*payload)
            out = hybrid.attend(ring, plan.exchange, q, payload, weights, sinks)
        return F.pad(out, (0, 0, 0, 0, 0, dummy)) if dummy else out, plan

    def _shared_rates(self, kernel: Kernel, config: AttentionConfig, device: torch.device) -> Rates | None:
        """The first rank's. An op may fail its trial on one rank alone, and ranks with different plans would hang.

        A collective, the first time that the group meets a kind of layer.
        """
        known = _rates.setdefault(self.group, {})
        kind = (self._select_kernel, device.type, config.dtype, config.head_size, config.value_size, config.needs)
        if kind not in known:
            with hidden_from_checkpoint():
                known[kind] = self.group.all_gather_objects(getattr(kernel, "rates", None))[0]
        return known[kind] if isinstance(known[kind], Rates) else None
