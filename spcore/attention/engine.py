"""Runs attention on a layout: plans the exchange, chooses the kernel, and keeps both for the next layer."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from spcore.attention.config import AttentionConfig
from spcore.attention.exchange import hybrid
from spcore.attention.exchange.ring import Expand, Ring
from spcore.attention.kernels.contract import Kernel
from spcore.attention.kernels.dropout import draw_seed
from spcore.attention.kernels.rates import Rates
from spcore.attention.mask import Mask
from spcore.attention.planning.planner import Plan, Planner
from spcore.distributed.group import Group
from spcore.distributed.layout import Layout
from spcore.distributed.selective import hidden_from_checkpoint

# Chooses the kernel for a kind of layer. Two that compare equal must choose alike.
SelectKernel = Callable[[AttentionConfig, torch.device], Kernel]

# By group, not by engine: a rank may have dropped an engine that its peers have kept.
_known_rates: WeakKeyDictionary[Group, dict[Hashable, object]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Latent:
    """Keys and values in a compressed form, as in multi-head latent attention. Pass it in place of `(k, v)`.

    If that is cheaper, the latent travels between the ranks, and each receiver expands it. A split cache stores it
    as it is. Gradients reach both `values` and `weights`.

    Attributes:
        values: This rank's latent, `[tokens, ...]`.
        expand: `expand(values, *weights)` gives `(k, v)`, as `[tokens, kv_heads, head_size]` and
            `[tokens, kv_heads, value_size]`. It may be called on any rank's tokens, and more than once, so it must be
            a pure, token-wise function of its arguments.
        weights: The tensors that `expand` uses besides the latent, equal on all ranks. It must not take a trained
            tensor from anywhere else.
    """

    values: Tensor
    expand: Expand
    weights: tuple[Tensor, ...] = ()


class Engine:
    """Attention over a group's tokens. All the layers of a model share one, and with it their plans and kernels."""

    def __init__(
        self, group: Group, select_kernel: SelectKernel, strategy: str = "auto", ulysses_size: int | None = None
    ) -> None:
        self.group = group
        self.planner = Planner(group, strategy, ulysses_size)
        self._select_kernel = select_kernel
        self._kernels: dict[tuple[AttentionConfig, torch.device], Kernel] = {}

    def __deepcopy__(self, memo: dict[int, object]) -> Engine:
        return self  # it holds only caches

    def kernel(self, config: AttentionConfig, device: torch.device) -> Kernel:
        """The kernel for this kind of layer, chosen on first use."""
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
        *,
        seed: int | None = None,
    ) -> tuple[Tensor, Plan]:
        """Attention of this rank's queries to all ranks' keys. A differentiable collective.

        Args:
            q: `[layout.rows, heads, head_size]`.
            keys: `k` as `[layout.rows, kv_heads, head_size]` and `v` as `[layout.rows, kv_heads, value_size]`, or a
                latent that expands to them.
            layout: which rank holds which tokens.
            mask: over all ranks' tokens.
            config: the kind of layer.
            sinks: `[heads]`, if the config has them.
            seed: of the config's dropout. By default, each rank draws one. If the ranks give the same, the portable
                kernel's draws do not depend on the layout or the plan.

        Returns:
            The output `[layout.rows, heads, value_size]`, and the plan that was used.
        """
        kernel = self.kernel(config, q.device)
        rates = None if q.is_cpu else self._shared_rates(kernel, config, q.device)
        latent_size = keys.values.shape[1:].numel() if isinstance(keys, Latent) else 0
        plan = self.planner.plan(layout, mask, config, on_cpu=q.is_cpu, latent_size=latent_size, rates=rates)

        # The payload is what travels between the ranks.
        payload: tuple[Tensor, ...]
        weights: tuple[Tensor, ...] = ()
        expand = None
        if not isinstance(keys, Latent):
            payload = keys
        elif plan.estimate.latent:
            payload = (keys.values,)
            weights = keys.weights
            expand = keys.expand
        else:
            payload = keys.expand(keys.values, *keys.weights)

        dummy_rows = len(q) - layout.counts[layout.rank]
        if dummy_rows:  # this rank has no tokens
            q = q[:0]
            payload = tuple(tensor[:0] for tensor in payload)
        if seed is None:
            seed = draw_seed() if config.dropout else 0
        ring = Ring(self.group, plan.peers, plan.schedule, mask, config, kernel, expand, seed)
        with hidden_from_checkpoint(but_attention=True):
            if plan.gather is not None:
                payload = plan.gather(*payload)
            out = hybrid.attend(ring, plan.exchange, q, payload, weights, sinks)
        if dummy_rows:
            out = F.pad(out, (0, 0, 0, 0, 0, dummy_rows))
        return out, plan

    def _shared_rates(self, kernel: Kernel, config: AttentionConfig, device: torch.device) -> Rates | None:
        """The rates of the first rank's kernel. A collective, the first time that the group meets a kind of layer.

        An op may fail its self-test on one rank alone, and ranks with different plans would hang.
        """
        known = _known_rates.setdefault(self.group, {})
        kind = (self._select_kernel, device.type, config.dtype, config.head_size, config.value_size, config.needs)
        if kind not in known:
            with hidden_from_checkpoint():
                known[kind] = self.group.all_gather_objects(getattr(kernel, "rates", None))[0]
        rates = known[kind]
        return rates if isinstance(rates, Rates) else None
