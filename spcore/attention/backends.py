"""Chooses the kernel for a config and a device."""

from __future__ import annotations

import torch

from spcore.attention.config import AttentionConfig
from spcore.attention.indexer import Indexer, NoIndexer
from spcore.attention.kernel import Kernel
from spcore.attention.portable import portable_kernel
from spcore.attention.sparse import sparse_kernel
from spcore.errors import PluginError, SpcoreError
from spcore.registry import Plugin, get_registry

PORTABLE = "portable"


def find_backend(name: str | None) -> Plugin | None:
    """The kernel plugin that `backend=name` forces; None if it forces none, or the portable kernel."""
    if name is None or name == PORTABLE:
        return None
    plugins = get_registry().plugins
    plugin = next((plugin for plugin in plugins if plugin.is_called(str(name))), None)
    if plugin is not None and plugin.error:
        raise PluginError(f"The backend {plugin.name} did not load: {plugin.error}. Reinstall it, or choose another.")
    if plugin is None or "spcore_kernel" not in plugin.hooks:
        choices = [PORTABLE, *(plugin.entry for plugin in plugins if "spcore_kernel" in plugin.hooks)]
        raise PluginError(f"There is no backend called {name!r}. Install its plugin, or choose from {choices}.")
    return plugin


def select_indexer(config: AttentionConfig, device: torch.device, backend: str | None = None) -> Indexer:
    """Even a forced backend may decline an indexer, since the model's plugin has its own."""
    if backend != PORTABLE:
        for _, answer in get_registry().answers(
            "spcore_kernel", only=find_backend(backend), config=config, device=device
        ):
            if hasattr(answer, "top_keys"):  # a backend that overlooks `config.needs` answers with an attention kernel
                return answer
    return NoIndexer()


def select_kernel(config: AttentionConfig, device: torch.device, backend: str | None = None) -> Kernel:
    if config.indexer:
        return select_indexer(config, device, backend)  # type: ignore[return-value]
    if backend != PORTABLE:
        forced = find_backend(backend)
        for plugin, kernel in get_registry().answers("spcore_kernel", only=forced, config=config, device=device):
            if not all(hasattr(kernel, name) for name in ("name", "forward", "backward")):
                raise PluginError(
                    f"Plugin {plugin.name} answered spcore_kernel with {kernel!r}; return a Kernel or None."
                )
            return kernel
        if forced is not None:
            raise SpcoreError(
                f"The backend {forced.name} declines {config} on {device}. "
                "Leave `backend` out to fall back on the portable kernel."
            )
    return sparse_kernel if "sparse" in config.needs else portable_kernel
