"""Makes what a layer returns on a shard fit for the stock code around it."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from spcore.errors import UnsupportedModelError
from spcore.kit.lazy import Sharded
from spcore.kit.shard import Shard
from spcore.model.gradients.origins import own_leaf
from spcore.model.split import streams
from spcore.nested import map_tensors


def with_whole_shape(shard: Shard, local: Tensor, label: str) -> Tensor:
    """A layer's output or capture, with the shape that it would have unsplit. `label` names its tower."""
    tower_pass = shard.tower_pass
    for whole_argument, local_argument in tower_pass.splits.values():
        if local is local_argument:  # the layer only hands it on
            return whole_argument
    if streams.has_streams(shard, local):
        return streams.gather_streams(shard, local)
    layout = tower_pass.layout
    tokens = layout.rows
    if len(tower_pass.token_shape) == 1:
        is_like_hidden = local.shape[:1] == (tokens,)
    else:
        # On a rank with one token, `[1, 1]` is more likely flattened, as the choices of a top-1 router are.
        is_like_hidden = local.shape[:2] == (1, tokens) and (local.ndim > 2 or tokens > 1)
    if is_like_hidden:
        return shard.gather(local)
    if local.shape[:1] == (tokens,):  # flattened, as router logits are
        return Sharded.of(local, layout, (layout.total,))
    raise UnsupportedModelError(
        f"Layer {shard.index} of {label} returns a tensor of shape {list(local.shape)}, which has no "
        "entry for each token, and so would describe one shard alone. A plugin has to combine it."
    )


def trained_on_all_ranks(layer: nn.Module, output: Any) -> Any:
    """The first trained layer's result takes a gradient even on a rank whose tokens have used none of its weights.

    Otherwise that rank would skip the backward pass of the next attention, in which the others wait for it.
    """
    hidden = output[0] if isinstance(output, tuple) else output
    if not isinstance(hidden, Tensor) or hidden.requires_grad:
        return output
    if not any(weight.requires_grad for weight in layer.parameters()):
        return output
    trained = own_leaf(hidden).clone()  # the model may change it in place
    return map_tensors(output, lambda tensor: trained if tensor is hidden else tensor)
