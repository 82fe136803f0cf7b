"""Runs the token-wise modules around a tower's layers on the shard: its final norm, its merger, the projector."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from spcore.distributed.group import Group
from spcore.kit.family import Tower
from spcore.kit.lazy import Sharded, assemble
from spcore.kit.selected import as_sharded, is_split
from spcore.kit.stacked import Stacked
from spcore.model.split.call import Call, current_call


def share_tokens(tower: Tower, hidden: Tensor, group: Group) -> Tensor:
    """A token-wise module's input before the first layer: split, if it is clear which dimensions count the tokens."""
    if tower.stream_dim is None or hidden.ndim <= 3:
        return Sharded.evenly(hidden, group)
    return as_sharded(hidden) if is_split(hidden) and len(hidden.token_shape) == 2 else assemble(hidden)


def run_tokenwise(call: Call, module: nn.Module, hidden: Sharded, merge: int) -> Sharded:
    """The module gives a token for each token, or else one for each `merge` consecutive tokens."""
    layout, token_shape = hidden.token_layout, hidden.token_shape
    local = hidden.local
    if layout.counts[layout.rank] == 0:  # the dummy token has to last through merging
        local = local.repeat_interleave(merge, 0)
    has_batch = len(token_shape) > 1
    given = local[None] if has_batch else local
    with call.around_tokenwise(module, given, merge, token_dim=-local.ndim), call.randomness.on_shard(layout):
        result: Tensor = module(given)
    if has_batch:
        result = result.squeeze(0)
    if len(result) == len(local):
        return hidden.with_local(result[: layout.rows])
    merged_shape = (*token_shape[:-1], token_shape[-1] // merge)
    return Sharded.of(result, layout.merged(merge), merged_shape)


def run_on_streams(call: Call, module: nn.Module, hidden: Stacked) -> Sharded | Stacked:
    """The module takes `[streams, batch, length, features]`, and may fold the streams into one."""
    source = hidden.source
    given = source.local.movedim(1, 0).unsqueeze(1)
    with call.around_tokenwise(module, given), call.randomness.on_shard(source.token_layout):
        result: Tensor = module(given)
    if result.ndim < given.ndim:
        return source.with_local(result.squeeze(0))
    return Stacked.of(source.with_local(result.squeeze(1).movedim(0, 1)))


def run_projector(module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The override of a token-wise projector's `forward`: each rank projects a share of the tokens."""
    call = current_call()
    takes_features_alone = len(args) == 1 and not kwargs
    if call is None or not call.split or call.is_on_shard or not takes_features_alone or args[0].numel() == 0:
        return original(*args, **kwargs)
    features = Sharded.evenly(args[0], call.parallel.group)
    given = features.local[None]
    with call.around_tokenwise(module, given, forward=original), call.randomness.own():
        projected = original(given).squeeze(0)
    return features.with_local(projected).whole()
