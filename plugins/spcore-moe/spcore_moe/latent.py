"""Offers DeepSeek-V3's keys and values to the engine in their compressed form.

The engine then applies `kv_b_proj`'s weight wherever it needs them, in place of calling the module. That is the same
thing only while the module is a bare linear layer, or one that transformers' tensor parallelism has sharded.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate

import spcore

if TYPE_CHECKING:
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class LatentWrap(spcore.Wrap):
    """Settles, once a pass, which projections are bare on every rank: one rank's hook changes what all must send."""

    def split(self, shard: spcore.Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        memo = shard.forward.memo
        if LatentWrap not in memo:
            cos, _ = arguments["position_embeddings"]
            memo[LatentWrap] = _bare_on_all_ranks(shard, cos.device)
        return super().split(shard, arguments)


def _bare_on_all_ranks(shard: spcore.Shard, device: torch.device) -> set[nn.Module]:
    """Those of the tower's `kv_b_proj` that no rank has changed. A collective."""
    modules = shard.forward.tower.module.modules()
    projections = [module.kv_b_proj for module in modules if "kv_b_proj" in module._modules]
    is_changed = torch.tensor(
        [not _is_bare(projection) for projection in projections], dtype=torch.int32, device=device
    )
    # A decoding step's layout has one rank, but its cache knows the whole group.
    cache = shard.cache
    changes = shard.layout.sum(is_changed) if cache is None else cache.stack(is_changed).sum(0)
    return {projection for projection, count in zip(projections, changes.tolist(), strict=True) if count == 0}


def _is_bare(projection: nn.Module) -> bool:
    """False for adapters, quantised layers, offloading, and weights that are sharded apart from their layer."""
    return (
        type(projection) is nn.Linear
        and projection.bias is None
        and ("forward" not in vars(projection) or _is_tensor_parallel(projection))
        and not any(getattr(projection, hooks) for hooks in _HOOKS)
    )


def _is_tensor_parallel(projection: nn.Module) -> bool:
    home = getattr(vars(projection).get("forward"), "__globals__", {}).get("__name__")
    return home == "transformers.distributed.tensor_parallel"


def keep_compressed(
    original: Callable[..., tuple[Tensor, Tensor]], self: DeepseekV3Attention, kv_nope: Tensor, k_rot: Tensor
) -> tuple[Tensor, Tensor] | tuple[spcore.Latent, None]:
    """In place of `expand_kv`. The attention function takes a `Latent` for the keys, and then no values."""
    projection = self.kv_b_proj
    bare = projection in spcore.current_shard().forward.memo.get(LatentWrap, ())
    if not bare:
        return original(self, kv_nope, k_rot)
    # Checked here because FSDP2 swaps its shard for the weight only while the layer runs.
    weight = projection.weight
    if _is_tensor_parallel(projection) and isinstance(weight, DTensor) and weight.device_mesh.ndim == 1:
        mesh = weight.device_mesh
        # Called on the identity, the module gives the matrix of this rank's heads.
        weight = projection(torch.eye(projection.in_features, dtype=kv_nope.dtype, device=kv_nope.device)).T
        if len(weight) < projection.out_features:  # the latent's gradient is the sum of all heads'
            kv_nope = DTensor.from_local(kv_nope, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
    elif type(weight) not in (nn.Parameter, Tensor):
        return original(self, kv_nope, k_rot)
    heads = len(weight) // (self.qk_nope_head_dim + self.v_head_dim)
    expand = partial(_expand, heads=heads, key_size=self.qk_nope_head_dim)
    latent = torch.cat([kv_nope[0, 0], k_rot[0, 0]], dim=-1)  # [n, rank + rotary size]
    return spcore.Latent(latent, expand, (weight,)), None


def _expand(latent: Tensor, weight: Tensor, *, heads: int, key_size: int) -> tuple[Tensor, Tensor]:
    """`[tokens, rank + rotary size]` -> `k [tokens, heads, key_size + rotary size]` and `v [tokens, heads, Dv]`."""
    rank = weight.shape[1]
    expanded = F.linear(latent[:, :rank], weight).unflatten(1, (heads, -1))
    rotated = latent[:, None, rank:].expand(-1, heads, -1)
    return torch.cat([expanded[..., :key_size], rotated], dim=-1), expanded[..., key_size:]
