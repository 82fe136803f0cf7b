"""Finds plugins through entry points, in a fixed order, and keeps each one's failure to itself."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import importlib_metadata
import pluggy
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from spcore._version import __version__
from spcore.errors import PluginError, SpcoreError
from spcore.host import hookspecs
from spcore.kit.family import Example
from spcore.log import get_logger

ALLOW_LIST = "SPCORE_PLUGINS"
log = get_logger("spcore.registry")


@dataclass
class Plugin:
    """An installed or registered plugin. `name` is the distribution's, `entry` the entry point's."""

    name: str
    entry: str
    version: str = ""
    summary: str = ""
    target: Any = field(default=None, repr=False)
    hooks: tuple[str, ...] = ()
    error: str | None = None

    @property
    def kind(self) -> str | None:
        if not self.hooks:
            return None
        return "backend" if "spcore_kernel" in self.hooks and "spcore_detect" not in self.hooks else "family"

    @property
    def examples(self) -> Mapping[str, Example]:
        """The model types that the plugin covers, from its `examples` attribute."""
        return getattr(self.target, "examples", {})

    def is_called(self, name: str) -> bool:
        return canonicalize_name(name) in (canonicalize_name(self.name), canonicalize_name(self.entry))


class Registry:
    def __init__(self) -> None:
        self.plugins: list[Plugin] = []
        self._manager = pluggy.PluginManager("spcore")
        self._manager.add_hookspecs(hookspecs)

    @property
    def broken(self) -> list[Plugin]:
        return [plugin for plugin in self.plugins if plugin.error]

    def discover(self) -> None:
        # The file system's order differs between hosts, and ranks must agree on who answers first.
        found = sorted(self._installed(), key=lambda pair: (pair[1].entry, pair[1].name))
        allowed = os.environ.get(ALLOW_LIST)
        if allowed is not None:
            names = [name.strip() for name in allowed.split(",") if name.strip()]
            found = [(entry, plugin) for entry, plugin in found if any(map(plugin.is_called, names))]
            for name in names:
                if not any(plugin.is_called(name) for _, plugin in found):
                    self.plugins.append(Plugin(name, name, error=f"named in {ALLOW_LIST} but not installed"))
        uses = Counter(entry.name for entry, _ in found)
        for entry, plugin in found:
            self.plugins.append(plugin)
            try:
                if uses[entry.name] > 1:
                    owners = " and ".join(other.name for _, other in found if other.entry == entry.name)
                    raise PluginError(f"duplicate plugin name {entry.name!r} in {owners}; uninstall one of them")
                _check_core_version(entry)
                self._add(plugin, entry.load())
            except (Exception, SystemExit) as error:
                plugin.error = str(error) if isinstance(error, PluginError) else f"{type(error).__name__}: {error}"
                log.warning("plugin_broken", plugin=plugin.name, error=plugin.error)

    def register(self, target: object, name: str) -> None:
        if any(plugin.is_called(name) for plugin in self.plugins):
            raise PluginError(f"A plugin called {name!r} is already registered. Choose another name.")
        plugin = Plugin(name, name)
        try:
            self._add(plugin, target)
        except PluginError as error:
            raise PluginError(f"Plugin {name!r} cannot be registered: {error}") from error
        self.plugins.append(plugin)

    def unregister(self, name: str) -> None:
        plugin = next((plugin for plugin in self.plugins if plugin.is_called(name)), None)
        if plugin is None:
            raise PluginError(f"No plugin is called {name!r}. `spcore plugins` lists the installed ones.")
        if plugin.error is None:
            self._manager.unregister(name=plugin.entry)
        self.plugins.remove(plugin)

    def answers(self, hook: str, *, only: Plugin | None = None, **arguments: Any) -> Iterator[tuple[Plugin, Any]]:
        """Ask the plugins one by one, so that an answer or a failure can be put down to its plugin.

        The order is `tryfirst` ones, then those registered in-process, then the installed by name, then `trylast`.
        """
        by_entry = {plugin.entry: plugin for plugin in self.plugins if plugin.error is None}
        implementations = getattr(self._manager.hook, hook).get_hookimpls()
        order = lambda i: (not i.tryfirst, i.trylast, bool(by_entry[i.plugin_name].version), i.plugin_name)  # noqa: E731
        for implementation in sorted(implementations, key=order):
            plugin = by_entry[implementation.plugin_name]
            if only is not None and plugin is not only:
                continue
            names = [*implementation.argnames, *implementation.kwargnames]
            try:
                answer = implementation.function(**{name: arguments[name] for name in names if name in arguments})
                answer = list(answer) if isinstance(answer, Iterator) else answer
            except SpcoreError:
                raise
            except Exception as error:
                raise PluginError(
                    f"Plugin {plugin.name} failed in {hook}: {type(error).__name__}: {error}. "
                    f"Upgrade or uninstall it, or leave it out of {ALLOW_LIST}."
                ) from error
            if answer is not None:
                yield plugin, answer

    def _installed(self) -> Iterator[tuple[importlib_metadata.EntryPoint, Plugin]]:
        """Read one distribution at a time: `entry_points()` fails whole if any package's metadata is damaged."""
        seen = set()
        for dist in importlib_metadata.distributions():
            name = "a plugin with unreadable metadata"
            try:
                if "[spcore]" not in (dist.read_text("entry_points.txt") or ""):
                    continue
                metadata: Any = dist.metadata
                name = metadata["Name"]
                if canonicalize_name(name) in seen:
                    continue  # a copy later on the path, which imports never reach
                seen.add(canonicalize_name(name))
                for entry in dist.entry_points.select(group="spcore"):
                    yield entry, Plugin(name, entry.name, metadata["Version"], metadata.get("Summary") or "")
            except Exception as error:
                self.plugins.append(Plugin(name, name, error=f"its metadata is damaged ({error!r}); reinstall it"))
                log.warning("plugin_broken", plugin=name, error=self.plugins[-1].error)

    def _add(self, plugin: Plugin, target: object) -> None:
        if isinstance(target, type):
            raise PluginError(f"{target.__name__} is a class; give an instance of it, or a module")
        examples = getattr(target, "examples", {})
        if not isinstance(examples, Mapping) or not all(isinstance(item, Example) for item in examples.values()):
            raise PluginError("its `examples` must be a dict from model type to spcore.Example")
        try:
            self._manager.register(target, plugin.entry)
            self._manager.check_pending()
            callers = self._manager.get_hookcallers(target) or []
            if not callers:
                raise PluginError("it implements no hook; mark its functions with @spcore.hookimpl")
            implementations = [i for caller in callers for i in caller.get_hookimpls() if i.plugin is target]
            if any(i.wrapper or i.hookwrapper for i in implementations):
                raise PluginError("spcore's hooks cannot be wrapped; remove `wrapper=True`")
        except (pluggy.PluginValidationError, PluginError, ValueError) as error:
            if self._manager.has_plugin(plugin.entry):
                self._manager.unregister(name=plugin.entry)
            raise PluginError(" ".join(str(error).split())) from error
        plugin.target, plugin.hooks = target, tuple(sorted(caller.name for caller in callers))


def _check_core_version(entry: importlib_metadata.EntryPoint) -> None:
    assert entry.dist is not None
    for requirement in map(Requirement, entry.dist.requires or []):
        applies = canonicalize_name(requirement.name) == "spcore" and requirement.marker is None
        if applies and not requirement.specifier.contains(__version__, prereleases=True):
            raise PluginError(
                f"it needs {requirement}, but spcore {__version__} is installed; install matching versions"
            )


_lock = threading.RLock()
_registry: Registry | None = None


def get_registry() -> Registry:
    """The process's plugins, discovered on first use."""
    global _registry
    with _lock:
        if _registry is None:
            _registry = Registry()  # set first, since a plugin may use the registry while it is imported
            try:
                _registry.discover()
            except BaseException:
                _registry = None  # after Ctrl-C in a notebook, do not carry on with half of the plugins
                raise
        return _registry


def register_plugin(plugin: object, name: str) -> None:
    """Add a plugin (a module, or any object with `@hookimpl` methods) without installing it."""
    get_registry().register(plugin, name)


def unregister_plugin(name: str) -> None:
    """Remove a plugin from this process. Models that are already parallel keep what it gave them."""
    get_registry().unregister(name)
