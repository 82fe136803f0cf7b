"""Hidden states with a dimension of residual streams. They are split and joined as `[batch, length, streams, size]`."""

from __future__ import annotations

from torch import Tensor

from spcore.errors import UnsupportedModelError
from spcore.kit.family import Tower
from spcore.kit.lazy import Sharded, assemble
from spcore.kit.shard import Shard
from spcore.kit.stacked import Stacked, is_stacked
from spcore.model.discovery.towers import label_of


def token_shape_of(tower: Tower, hidden: Tensor) -> tuple[int, ...]:
    """The dimensions of a layer's hidden states that count tokens."""
    shape = tuple(hidden.shape)
    if tower.stream_dim is None and len(shape) in (2, 3):
        return shape[:-1]
    if tower.stream_dim == 0 and len(shape) == 4:
        return shape[1:3]
    if tower.stream_dim == 2 and len(shape) == 4:
        return shape[:2]
    raise UnsupportedModelError(
        f"The layers of {label_of(tower)} take hidden states of shape {list(shape)}. spcore splits sequences, "
        "[batch, length, features] or [length, features], and no grids. If a dimension holds residual streams, a "
        f"plugin has to replace the Tower's stream_dim={tower.stream_dim}: with 2 for [batch, length, streams, "
        "features], or 0 for [streams, batch, length, features]."
    )


def tokens_first(tower: Tower, hidden: Tensor) -> Tensor:
    """The whole hidden states, with any streams after the tokens."""
    if tower.stream_dim != 0:
        return hidden
    return hidden.source if is_stacked(hidden) else assemble(hidden).movedim(0, 2)


def as_the_layer_takes(tower: Tower, local: Tensor) -> Tensor:
    """Undoes `tokens_first` on the shard. Between two layers, that copies nothing."""
    return local.movedim(2, 0).contiguous() if tower.stream_dim == 0 else local


def has_streams(shard: Shard, local: Tensor) -> bool:
    """Whether a layer's result has the form of the hidden states of a tower with streams."""
    tower = shard.forward.tower
    if tower.stream_dim is None or local.ndim != 4:
        return False
    return token_shape_of(tower, local) == (1, shard.layout.rows)


def gather_streams(shard: Shard, local: Tensor) -> Tensor:
    """`Shard.gather` for a result that `has_streams`."""
    layout, token_shape = shard.layout, shard.tower_pass.token_shape
    batch_dim = 1 if shard.forward.tower.stream_dim == 0 else 0
    tokens = local.squeeze(batch_dim)
    if layout.size == 1:
        return tokens.unflatten(batch_dim, token_shape)
    if batch_dim == 0:
        return Sharded.of(tokens, layout, token_shape)
    return Stacked.of(Sharded.of(tokens.movedim(0, 1), layout, token_shape))
