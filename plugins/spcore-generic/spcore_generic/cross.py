"""Recognises the layers that attend to a second sequence, and fits a Q-Former's to a shard."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from spcore import Patch, Shard, Tower

# The names under which transformers' layers take a memory, and the mask over it.
_MEMORIES = {"encoder_hidden_states": "encoder_attention_mask", "cross_attention_states": "cross_attention_mask"}
_ALL_TOKENS = 1 << 30  # as a `query_length`
_TILE_MASK = "_prepare_cross_attention_mask"


def memory_fields(layers: nn.Module) -> dict[str, Any]:
    """`Tower.memory` and `Tower.memory_mask`, if any of the layers takes a memory."""
    for memory, mask in _MEMORIES.items():
        if any(memory in _parameters(layer) for layer in layers.children()):
            return {"memory": memory, "memory_mask": mask}
    return {}


def _parameters(module: nn.Module) -> tuple[str, ...]:
    """Those of its `forward`, inside any wrapper that checkpoints or compiles it."""
    while type(module).__module__.startswith("torch.") and len(children := list(module.children())) == 1:
        (module,) = children
    return tuple(inspect.signature(type(module).forward).parameters)


def cross_patches(tower: Tower) -> list[Patch]:
    if not tower.memory:
        return []
    modules = tower.module.get_submodule(tower.layers).modules()
    layer_classes = {
        type(module) for module in modules if "query_length" in inspect.signature(module.forward).parameters
    }
    patches = [Patch((cls, "forward"), _queries_and_text) for cls in layer_classes]
    if "query_embeds" in _parameters(tower.module):
        patches.append(Patch((type(tower.module), "forward"), _queries_for_each_row))
    home = inspect.getmodule(type(tower.module))
    if home is not None and hasattr(home, _TILE_MASK):
        patches.append(Patch(f"{home.__name__}.{_TILE_MASK}", _mask_by_tile))
    return patches


def split_query_length(shard: Shard, query_length: int) -> int | Tensor:
    """A Q-Former's layer treats the first `query_length` tokens of a row as queries, and the others as text.

    Where there are both, a shard needs a flag for each token.
    """
    _, length = shard.forward.shape
    if query_length == 0:
        return 0
    if query_length >= length:
        return _ALL_TOKENS
    return (shard.layout.tokens(torch.device("cpu")) % length < query_length)[None]


def _queries_and_text(original: Callable[..., Tensor], layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """With flags for a `query_length`, the stock layer takes every token for a query, and then for text."""
    is_query = kwargs.get("query_length")
    if not isinstance(is_query, Tensor):
        return original(layer, *args, **kwargs)
    as_queries = original(layer, *args, **{**kwargs, "query_length": _ALL_TOKENS})
    as_text = original(layer, *args, **{**kwargs, "query_length": 0})
    return torch.where(is_query.to(as_text.device, non_blocking=True).unsqueeze(-1), as_queries, as_text)


def _queries_for_each_row(original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """One row of learned queries may serve many of the memory. The stock layers broadcast it; a shard has no rows."""
    queries, memory = kwargs.get("query_embeds"), kwargs.get("encoder_hidden_states")
    if isinstance(queries, Tensor) and isinstance(memory, Tensor) and len(queries) == 1:
        kwargs["query_embeds"] = queries.expand(len(memory), -1, -1)
    return original(model, *args, **kwargs)


def _mask_by_tile(
    original: Callable[..., Any], cross_attention_mask: Tensor, num_vision_tokens: int, dtype: Any
) -> Any:
    """An entry for each tile of an image says as much as one for each of its tokens."""
    return original(cross_attention_mask, 1, dtype)
