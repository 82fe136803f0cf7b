"""Finds plugins through entry points, in a fixed order, and keeps each one's failure to itself."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
    """An installed or registered plugin.

    Attributes:
        name: The distribution's.
        entry: The entry point's name.
        version: Empty for one that was registered in this process.
        target: The module or object that has the hooks.
        hooks: The names of those that it implements.
        error: Why it did not load.
    """

    name: str
    entry: str
    version: str = ""
    summary: str = ""
    target: object = field(default=None, repr=False)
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


class _Installed(NamedTuple):
    entry_point: importlib_metadata.EntryPoint
    plugin: Plugin


class Registry:
    """The plugins of this process, working and broken."""

    def __init__(self) -> None:
        self.plugins: list[Plugin] = []
        self._manager = pluggy.PluginManager("spcore")
        self._manager.add_hookspecs(hookspecs)

    @property
    def broken(self) -> list[Plugin]:
        return [plugin for plugin in self.plugins if plugin.error]

    def discover(self) -> None:
        """Load the installed plugins. One that fails is listed with its error, and the others still load."""
        # The file system's order differs between nodes, and ranks must agree on who answers first.
        found = sorted(self._installed(), key=lambda each: (each.plugin.entry, each.plugin.name))
        found = self._allowed(found)
        for entry_point, plugin in found:
            self.plugins.append(plugin)
            namesakes = [other.plugin.name for other in found if other.plugin.entry == plugin.entry]
            try:
                if len(namesakes) > 1:
                    owners = " and ".join(namesakes)
                    raise PluginError(f"duplicate plugin name {plugin.entry!r} in {owners}; uninstall one of them")
                _check_core_version(entry_point)
                self._add(plugin, entry_point.load())
            except (Exception, SystemExit) as error:
                plugin.error = str(error) if isinstance(error, PluginError) else f"{type(error).__name__}: {error}"
                log.warning("plugin_broken", plugin=plugin.name, error=plugin.error)

    def _allowed(self, found: list[_Installed]) -> list[_Installed]:
        """Those that the environment's allow list names, if it has one. A name that is not installed is an error."""
        if ALLOW_LIST not in os.environ:
            return found
        names = [name.strip() for name in os.environ[ALLOW_LIST].split(",") if name.strip()]
        for name in names:
            if not any(each.plugin.is_called(name) for each in found):
                self.plugins.append(Plugin(name, name, error=f"named in {ALLOW_LIST} but not installed"))
        return [each for each in found if any(each.plugin.is_called(name) for name in names)]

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

        def order(implementation: pluggy.HookImpl) -> tuple[bool, bool, bool, str]:
            is_installed = bool(by_entry[implementation.plugin_name].version)
            return not implementation.tryfirst, implementation.trylast, is_installed, implementation.plugin_name

        for implementation in sorted(implementations, key=order):
            plugin = by_entry[implementation.plugin_name]
            if only is not None and plugin is not only:
                continue
            names = [*implementation.argnames, *implementation.kwargnames]
            try:
                answer = implementation.function(**{name: arguments[name] for name in names if name in arguments})
                if isinstance(answer, Iterator):  # a generator's errors are its plugin's too
                    answer = list(answer)
            except SpcoreError:
                raise
            except Exception as error:
                raise PluginError(
                    f"Plugin {plugin.name} failed in {hook}: {type(error).__name__}: {error}. "
                    f"Upgrade or uninstall it, or leave it out of {ALLOW_LIST}."
                ) from error
            if answer is not None:
                yield plugin, answer

    def _installed(self) -> Iterator[_Installed]:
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
                    plugin = Plugin(name, entry.name, metadata["Version"], metadata.get("Summary") or "")
                    yield _Installed(entry, plugin)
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
            implementations = [each for caller in callers for each in caller.get_hookimpls() if each.plugin is target]
            if any(each.wrapper or each.hookwrapper for each in implementations):
                raise PluginError("spcore's hooks cannot be wrapped; remove `wrapper=True`")
        except (pluggy.PluginValidationError, PluginError, ValueError) as error:
            if self._manager.has_plugin(plugin.entry):
                self._manager.unregister(name=plugin.entry)
            raise PluginError(" ".join(str(error).split())) from error
        plugin.target = target
        plugin.hooks = tuple(sorted(caller.name for caller in callers))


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
