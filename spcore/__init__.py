"""Sequence parallelism for unmodified Hugging Face models, in one call.

Names are imported on first use, so that a plugin can declare itself, and be listed, without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from spcore.attention.batches import TileBatch as TileBatch
    from spcore.attention.config import AttentionConfig as AttentionConfig
    from spcore.attention.engine import Latent as Latent
    from spcore.attention.kernel import Kernel as Kernel
    from spcore.attention.kernel import Work as Work
    from spcore.attention.mask import Mask as Mask
    from spcore.attention.portable import portable_kernel as portable_kernel
    from spcore.attention.rates import Rates as Rates
    from spcore.attention.standalone import distributed_attention as distributed_attention
    from spcore.attention.standalone import gather_tokens as gather_tokens
    from spcore.attention.standalone import split_tokens as split_tokens
    from spcore.attention.tiles import Tile as Tile
    from spcore.distributed.layout import Layout as Layout
    from spcore.distributed.startup import init as init
    from spcore.errors import PluginError as PluginError
    from spcore.errors import RankMismatchError as RankMismatchError
    from spcore.errors import SpcoreError as SpcoreError
    from spcore.errors import UnsupportedModelError as UnsupportedModelError
    from spcore.family import Example as Example
    from spcore.family import Family as Family
    from spcore.family import Projector as Projector
    from spcore.family import Tower as Tower
    from spcore.hookspecs import hookimpl as hookimpl
    from spcore.model.api import keep_logits as keep_logits
    from spcore.model.api import no_sync as no_sync
    from spcore.model.api import parallelize as parallelize
    from spcore.model.api import restore as restore
    from spcore.model.api import unsplit as unsplit
    from spcore.model.autosp import auto_wrap_model_for_sp as auto_wrap_model_for_sp
    from spcore.model.autosp import detect_model_sp_info as detect_model_sp_info
    from spcore.model.cached import LayerCache as LayerCache
    from spcore.model.detect import Detection as Detection
    from spcore.model.detect import detect as detect
    from spcore.model.explain import explain as explain
    from spcore.model.logprobs import reduce_logits as reduce_logits
    from spcore.model.logprobs import token_logprobs as token_logprobs
    from spcore.model.scope import current_shard as current_shard
    from spcore.model.shard import Shard as Shard
    from spcore.model.wrap import Forward as Forward
    from spcore.model.wrap import Wrap as Wrap
    from spcore.patch import Patch as Patch
    from spcore.patch import PatchTable as PatchTable
    from spcore.patch import Template as Template
    from spcore.registry import register_plugin as register_plugin
    from spcore.registry import unregister_plugin as unregister_plugin

_MODULES = {
    "attention.batches": "TileBatch",
    "attention.config": "AttentionConfig",
    "attention.engine": "Latent",
    "attention.kernel": "Kernel Work",
    "attention.mask": "Mask",
    "attention.portable": "portable_kernel",
    "attention.rates": "Rates",
    "attention.standalone": "distributed_attention gather_tokens split_tokens",
    "attention.tiles": "Tile",
    "distributed.layout": "Layout",
    "distributed.startup": "init",
    "errors": "PluginError RankMismatchError SpcoreError UnsupportedModelError",
    "family": "Example Family Projector Tower",
    "hookspecs": "hookimpl",
    "model.api": "keep_logits no_sync parallelize restore unsplit",
    "model.autosp": "auto_wrap_model_for_sp detect_model_sp_info",
    "model.cached": "LayerCache",
    "model.detect": "Detection detect",
    "model.explain": "explain",
    "model.logprobs": "reduce_logits token_logprobs",
    "model.scope": "current_shard",
    "model.shard": "Shard",
    "model.wrap": "Forward Wrap",
    "patch": "Patch PatchTable Template",
    "registry": "register_plugin unregister_plugin",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("spcore.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'spcore' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"spcore.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
