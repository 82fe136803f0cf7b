"""Sequence parallelism for unmodified Hugging Face models, in one call.

Names are imported on first use, so that a plugin can declare itself, and be listed, without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spcore._version import __version__ as __version__

if TYPE_CHECKING:
    from spcore.api.attention import distributed_attention as distributed_attention
    from spcore.api.attention import gather_tokens as gather_tokens
    from spcore.api.attention import split_tokens as split_tokens
    from spcore.api.autosp import auto_wrap_model_for_sp as auto_wrap_model_for_sp
    from spcore.api.autosp import detect_model_sp_info as detect_model_sp_info
    from spcore.api.explain import explain as explain
    from spcore.api.logprobs import reduce_logits as reduce_logits
    from spcore.api.logprobs import token_logprobs as token_logprobs
    from spcore.api.parallelize import keep_logits as keep_logits
    from spcore.api.parallelize import no_sync as no_sync
    from spcore.api.parallelize import parallelize as parallelize
    from spcore.api.parallelize import restore as restore
    from spcore.api.parallelize import unsplit as unsplit
    from spcore.attention.config import AttentionConfig as AttentionConfig
    from spcore.attention.engine import Latent as Latent
    from spcore.attention.kernels.batches import TileBatch as TileBatch
    from spcore.attention.kernels.contract import Kernel as Kernel
    from spcore.attention.kernels.contract import Work as Work
    from spcore.attention.kernels.portable import portable_kernel as portable_kernel
    from spcore.attention.kernels.rates import Rates as Rates
    from spcore.attention.mask import Mask as Mask
    from spcore.attention.tiles import Tile as Tile
    from spcore.distributed.layout import Layout as Layout
    from spcore.distributed.startup import init as init
    from spcore.errors import PluginError as PluginError
    from spcore.errors import RankMismatchError as RankMismatchError
    from spcore.errors import SpcoreError as SpcoreError
    from spcore.errors import UnsupportedModelError as UnsupportedModelError
    from spcore.host.hookspecs import hookimpl as hookimpl
    from spcore.host.registry import register_plugin as register_plugin
    from spcore.host.registry import unregister_plugin as unregister_plugin
    from spcore.kit.cache import LayerCache as LayerCache
    from spcore.kit.family import Example as Example
    from spcore.kit.family import Family as Family
    from spcore.kit.family import Projector as Projector
    from spcore.kit.family import Tower as Tower
    from spcore.kit.patch import Patch as Patch
    from spcore.kit.patch import PatchTable as PatchTable
    from spcore.kit.patch import Template as Template
    from spcore.kit.shard import Shard as Shard
    from spcore.kit.wrap import Forward as Forward
    from spcore.kit.wrap import Wrap as Wrap
    from spcore.model.discovery.detect import Detection as Detection
    from spcore.model.discovery.detect import detect as detect
    from spcore.model.scope import current_shard as current_shard

_MODULES = {
    "attention.kernels.batches": "TileBatch",
    "attention.config": "AttentionConfig",
    "attention.engine": "Latent",
    "attention.kernels.contract": "Kernel Work",
    "attention.mask": "Mask",
    "attention.kernels.portable": "portable_kernel",
    "attention.kernels.rates": "Rates",
    "api.attention": "distributed_attention gather_tokens split_tokens",
    "attention.tiles": "Tile",
    "distributed.layout": "Layout",
    "distributed.startup": "init",
    "errors": "PluginError RankMismatchError SpcoreError UnsupportedModelError",
    "kit.family": "Example Family Projector Tower",
    "host.hookspecs": "hookimpl",
    "api.parallelize": "keep_logits no_sync parallelize restore unsplit",
    "api.autosp": "auto_wrap_model_for_sp detect_model_sp_info",
    "kit.cache": "LayerCache",
    "model.discovery.detect": "Detection detect",
    "api.explain": "explain",
    "api.logprobs": "reduce_logits token_logprobs",
    "model.scope": "current_shard",
    "kit.shard": "Shard",
    "kit.wrap": "Forward Wrap",
    "kit.patch": "Patch PatchTable Template",
    "host.registry": "register_plugin unregister_plugin",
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
