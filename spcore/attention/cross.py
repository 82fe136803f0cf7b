"""Runs cross-attention: plans each set of keys, chooses its kernel, and joins them in one softmax."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spcore.attention.cache.decoding import pack_result
from spcore.attention.config import AttentionConfig
from spcore.attention.engine import Engine
from spcore.attention.exchange import crossing
from spcore.attention.exchange.ring import Ring
from spcore.attention.kernels.contract import unit_stride, without_autocast
from spcore.attention.kernels.dropout import derive_seed
from spcore.attention.kernels.merge import wide
from spcore.attention.mask import Mask
from spcore.distributed.layout import Layout
from spcore.distributed.selective import hidden_from_checkpoint

_changed = lru_cache(maxsize=256)(replace)  # validating a config is a noticeable part of a decoding step


class Source(NamedTuple):
    """This rank's share of a set of keys: `k [rows, kv_heads, head_size]` and `v [rows, kv_heads, value_size]`.

    Rows beyond its tokens in `layout` are ignored. `mask` gives each query its range of these keys.
    """

    k: Tensor
    v: Tensor
    layout: Layout
    mask: Mask


def attend_across(
    engine: Engine, q: Tensor, layout: Layout, sources: Sequence[Source], config: AttentionConfig, seed: int
) -> tuple[Tensor, int]:
    """Attention of this rank's `q [layout.rows, heads, head_size]` to all the sources. A differentiable collective.

    Also returns about how many bytes a rank sends for it, in both passes together.
    """
    legs = [
        _leg(engine, layout, source, config, q.device, derive_seed(seed, number) if config.dropout else 0)
        for number, source in enumerate(sources)
    ]
    keys = [(unit_stride(source.k), unit_stride(source.v)) for source in sources]
    with hidden_from_checkpoint(but_attention=True):
        out = crossing.attend(legs, unit_stride(q), keys)
    return out, round(sum(leg.sent_bytes for leg in legs))


def results_on_own_keys(
    engine: Engine, q: Tensor, layout: Layout, source: Source, config: AttentionConfig, seed: int
) -> Tensor:
    """For queries that every rank holds: their packed results over this rank's keys alone. Nothing travels."""
    leg = _leg(engine, layout, source, config, q.device, seed)
    with without_autocast(q):
        out, lse = leg.forward(unit_stride(q), unit_stride(source.k), unit_stride(source.v))
    leg.ring.failure.raise_now()
    return pack_result(out, lse.to(wide(q.dtype)))


def config_under(config: AttentionConfig, mask: Mask) -> AttentionConfig:
    """The same kind of layer, with what the kernel has to know of this mask."""
    changes: dict[str, Any] = {"window": None, "bias": mask.bias is not None, **mask.nearest_config}
    return _changed(config, **changes)


def _leg(
    engine: Engine, queries: Layout, source: Source, config: AttentionConfig, device: torch.device, seed: int
) -> crossing.Leg:
    config = config_under(config, source.mask)
    plan = engine.planner.crossing(source.mask, queries, source.layout, config)
    peers = range(engine.group.size)
    ring = Ring(engine.group, peers, plan.schedule, source.mask, config, engine.kernel(config, device), seed=seed)
    return crossing.Leg(ring, plan.visit, plan.sent_bytes(config))
