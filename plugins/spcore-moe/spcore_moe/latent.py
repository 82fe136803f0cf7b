"""Offers DeepSeek-V3's keys and values to the engine in their compressed form.

The engine then applies `kv_b_proj`'s weight wherever it needs them, in place of calling the module. That is the same
thing only while the module is a bare linear layer.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import spcore

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class LatentWrap(spcore.Wrap):
    """Settles, once a pass, which projections are bare on every rank: one rank's hook changes what all must send."""

    def split(self, shard: spcore.Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        forward = shard.forward
        if LatentWrap not in forward.memo:
            projections = [m.kv_b_proj for m in forward.tower.module.modules() if "kv_b_proj" in m._modules]
            device = arguments["position_embeddings"][0].device
            objections = torch.tensor([not _is_bare(p) for p in projections], dtype=torch.int32, device=device)
            # A decoding step's layout has one rank, but its cache knows the whole group.
            counts = (shard.cache.stack(objections).sum(0) if shard.cache else shard.layout.sum(objections)).tolist()
            forward.memo[LatentWrap] = {p for p, count in zip(projections, counts, strict=True) if not count}
        return super().split(shard, arguments)


def _is_bare(projection: nn.Module) -> bool:
    """False for adapters, quantised layers, offloading, and weights that are sharded apart from their layer."""
    return (
        type(projection) is nn.Linear
        and projection.bias is None
        and "forward" not in vars(projection)
        and not any(getattr(projection, hooks) for hooks in _HOOKS)
    )


def keep_compressed(original: Callable[..., Any], self: Any, kv_nope: Tensor, k_rot: Tensor) -> tuple[Any, Any]:
    """In place of `expand_kv`. The attention function takes a `Latent` for the keys, and then no values."""
    projection = self.kv_b_proj
    bare = projection in spcore.current_shard().forward.memo.get(LatentWrap, ())
    # Checked here because FSDP2 swaps its shard for a plain weight only while the layer runs.
    if not bare or type(projection.weight) not in (nn.Parameter, Tensor):
        return original(self, kv_nope, k_rot)
    expand = partial(_expand, heads=self.num_heads, key_size=self.qk_nope_head_dim)
    return spcore.Latent(torch.cat([kv_nope[0, 0], k_rot[0, 0]], dim=-1), expand, (projection.weight,)), None


def _expand(latent: Tensor, weight: Tensor, *, heads: int, key_size: int) -> tuple[Tensor, Tensor]:
    """`[tokens, rank + rotary size]` -> `k [tokens, heads, key_size + rotary size]` and `v [tokens, heads, Dv]`."""
    rank = weight.shape[1]
    expanded = F.linear(latent[:, :rank], weight).unflatten(1, (heads, -1))
    rotated = latent[:, None, rank:].expand(-1, heads, -1)
    return torch.cat([expanded[..., :key_size], rotated], dim=-1), expanded[..., key_size:]
