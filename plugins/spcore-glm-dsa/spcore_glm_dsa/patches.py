"""The patches for a tower. Its sparse layers are known by their parts, so no model type is named here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from spcore import Patch, Tower, UnsupportedModelError
from spcore_glm_dsa import indexer, interface, layers, masks
from spcore_glm_dsa.pooled import selecting
from spcore_glm_dsa.stock import modeling_of, stock_class

# Each is patched if the modeling file has it. That of transformers 5.17 has none.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "create_compression_mask": masks.refuse_dense_mask,
    "prepare_indexer_keys": indexer.keep_keys,
    "select_indexer_tokens": indexer.select_tokens,
    "prepare_compression_groups": selecting.prepare_groups,
    "select_compression_indices": selecting.select_groups,
    "build_attention_mask_from_topk": interface.no_dense_mask,
}


def sparse_patches(tower: Tower) -> list[Patch]:
    """For attention to a compressed latent, and its indexers."""
    # The class is asked, since a wrapper, such as that of checkpointing, hands on the attributes of what it holds.
    attentions = [module for module in tower.module.modules() if hasattr(type(module), "expand_kv")]
    classes = dict.fromkeys(stock_class(module) for module in attentions if hasattr(module, "indexer"))
    return indexer_patches(tower) + [Patch((cls, "forward"), layers.forward) for cls in classes]


def indexer_patches(tower: Tower) -> list[Patch]:
    """For the indexers, and the functions of transformers that make and use their indices."""
    modeling = modeling_of(tower.module)
    found = [
        Patch(f"{modeling.__name__}.{name}", replacement)
        for name, replacement in _FUNCTIONS.items()
        if hasattr(modeling, name)
    ]
    indexers = [module for path, module in tower.module.named_modules() if path.endswith(".indexer")]
    return found + [Patch((cls, "forward"), indexer.forward) for cls in dict.fromkeys(map(_indexer_class, indexers))]


def _indexer_class(wrapped: nn.Module) -> type:
    """The stock class of an indexer, which may lie inside wrappers."""
    for module in wrapped.modules():
        cls = stock_class(module)
        if cls.__module__.startswith("transformers.models.") and cls.__name__.endswith("Indexer"):
            return cls
    raise UnsupportedModelError(
        f"{type(wrapped).__name__} is not one of transformers' indexers, so it would choose from one shard's keys "
        "alone. Undo the change that put it there."
    )
