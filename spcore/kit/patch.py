"""Patches as data. The core resolves, applies and undoes them; nothing here imports torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from spcore.kit.family import Tower


@dataclass(frozen=True)
class Patch:
    """A replacement for a function or a method, which acts while a tower runs split.

    Attributes:
        target: `(module_class, "method")`, or the dotted path of a function or of a module class's method. In a path,
            `{model_type}` stands for the tower's folder in `transformers.models`, and a class name may hold `*`.
        replacement: A callable, or `"module:name"` to import it late. It is called as
            `replacement(original, *args, **kwargs)`, where a method's `args` start with the module. The parameters
            that it names must be the target's, which is how a changed signature is noticed. If a subclass or another
            library has changed a module's method, a replacement that does not call `original` is refused.
        device: For backends: apply only when the first tensor argument is on this type of device.
        stand_in: What the guard calls in place of `replacement`, with the same arguments. It mixes no tokens where
            `replacement` would ask for the shard. The guard then tests the code around it, and does not trust that.
        shares_prefixes: Whether the replacement stays exact if a token that several rows share is computed once. It
            does if it mixes tokens only through `Shard.attention`, and uses neither token numbers nor `Shard.cache`.
            A tower with any other patch in its layers runs unshared.
    """

    target: str | tuple[type, str]
    replacement: Callable[..., Any] | str
    _: KW_ONLY
    device: str | None = None
    stand_in: Callable[..., Any] | None = None
    shares_prefixes: bool = False


@dataclass(frozen=True)
class Template:
    """Patches that a group of models shares. Import another plugin's template to reuse it.

    Attributes:
        name: For reports, such as that of `spcore inspect`.
        patches: Each yields to a model's own patch of the same target.
    """

    name: str
    patches: Iterable[Patch]

    def __post_init__(self) -> None:
        object.__setattr__(self, "patches", tuple(self.patches))


@dataclass(frozen=True)
class TemplatePatch(Patch):
    """A patch that came from a template, and so yields to a model's own patch of the same target."""

    template: str = ""


class PatchTable:
    """Templates and patches by model type: `PatchTable({"a": [TEMPLATE], "b": [TEMPLATE, Patch(...)]})`.

    Args:
        models: For each `Tower.model_type`, its templates and its own patches.
    """

    def __init__(self, models: Mapping[str, Iterable[Patch | Template]]) -> None:
        self.models = {model_type: tuple(entries) for model_type, entries in models.items()}

    def patches(self, tower: Tower) -> list[Patch]:
        """The answer to `spcore_patch` for this tower."""
        found: list[Patch] = []
        for entry in self.models.get(tower.model_type, ()):
            if isinstance(entry, Template):
                for patch in entry.patches:
                    options = {name: getattr(patch, name) for name in ("device", "stand_in", "shares_prefixes")}
                    found.append(TemplatePatch(patch.target, patch.replacement, entry.name, **options))
            else:
                found.append(entry)
        return found
