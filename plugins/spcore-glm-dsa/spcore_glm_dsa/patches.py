"""The patches for a tower. Its sparse layers are known by their parts, so no model type is named here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spcore import Patch, Tower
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


def function_patches(tower: Tower) -> list[Patch]:
    """For the functions of transformers that a sparse attention module and its indexer call."""
    modeling = modeling_of(tower.module)
    return [
        Patch(f"{modeling.__name__}.{name}", replacement)
        for name, replacement in _FUNCTIONS.items()
        if hasattr(modeling, name)
    ]


def sparse_patches(tower: Tower) -> list[Patch]:
    found = function_patches(tower)
    attentions = _sparse_attentions(tower)
    indexers = [module.indexer for module in attentions if module.indexer is not None]
    for modules, forward in ((attentions, layers.forward), (indexers, indexer.forward)):
        found += [Patch((cls, "forward"), forward) for cls in dict.fromkeys(map(stock_class, modules))]
    return found


def _sparse_attentions(tower: Tower) -> list[layers.Attention]:
    return [module for module in tower.module.modules() if hasattr(module, "expand_kv") and hasattr(module, "indexer")]
