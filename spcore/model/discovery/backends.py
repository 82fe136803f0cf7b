"""Chooses the kernel for a config and a device."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.contract import Kernel
from spcore.attention.kernels.distant import DistantKernel, unbiased_configs
from spcore.attention.kernels.indexer import Indexer, NoIndexer
from spcore.attention.kernels.portable import portable_kernel
from spcore.attention.kernels.sparse import sparse_kernel
from spcore.errors import PluginError, SpcoreError
from spcore.host import catalog
from spcore.host.registry import ALLOW_LIST, Plugin, get_registry
from spcore.log import get_logger

PORTABLE = "portable"
log = get_logger("spcore.backends")
_warned: set[str] = set()  # types of device


@dataclass(frozen=True)
class Backends:
    """The engine's way to a kernel: it asks the backend plugins in order, or only the one that is `forced`."""

    forced: str | None = None

    def __post_init__(self) -> None:
        find_backend(self.forced)

    def __call__(self, config: AttentionConfig, device: torch.device) -> Kernel:
        return select_kernel(config, device, self.forced)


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
        kernel = _ask(config, device, forced)
        if kernel is None and config.learned_bias == "by_distance" and config.softcap is None:
            own, wider = (_ask(unbiased, device, forced) for unbiased in unbiased_configs(config))
            if own is not None and wider is not None:
                kernel = DistantKernel(own, wider, portable_kernel)
        if kernel is not None:
            return kernel
        if forced is not None:
            raise SpcoreError(
                f"The backend {forced.name} declines {config} on {device}. "
                "Leave `backend` out to fall back on the portable kernel."
            )
        if device.type not in ("cpu", "meta") and device.type not in _warned:
            _warned.add(device.type)
            problem = (
                f"Attention on {device.type} runs on the portable kernel, often ten times slower than a fused one."
            )
            log.warning("portable_kernel", message=f"{problem} {_remedy(config, device)}")
    return sparse_kernel if "sparse" in config.needs else portable_kernel


def _ask(config: AttentionConfig, device: torch.device, forced: Plugin | None) -> Kernel | None:
    """The first backend's answer."""
    for plugin, kernel in get_registry().answers("spcore_kernel", only=forced, config=config, device=device):
        if not all(hasattr(kernel, name) for name in ("name", "forward", "backward")):
            raise PluginError(f"Plugin {plugin.name} answered spcore_kernel with {kernel!r}; return a Kernel or None.")
        return kernel
    return None


def _remedy(config: AttentionConfig, device: torch.device) -> str:
    """Why no backend took the layer, and what the user can do."""
    name = catalog.BACKENDS.get(device.type)
    if name is None:
        return "Install a backend plugin for this device, or write one (`spcore new-plugin --backend`)."
    plugin = next((plugin for plugin in get_registry().plugins if plugin.is_called(name)), None)
    if plugin is None:
        return f"Install {name}, and if {ALLOW_LIST} is set, add it there."
    if plugin.error:
        return f"Reinstall {name}, which did not load: {plugin.error}."
    needs = f" with {' and '.join(sorted(config.needs))}" if config.needs else ""
    return (
        f"{name} declines {config.dtype} heads of size {config.head_size}{needs}; "
        "`spcore plugins --probe` says whether it is usable here."
    )
