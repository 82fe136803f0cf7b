"""What runs whole on every rank. Each such part gets one warning, and a line in `explain`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from spcore.compat import transformers as compat
from spcore.distributed.group import Group
from spcore.log import get_logger
from spcore.model.discovery.detect import Detection
from spcore.model.patching.overrides import Override, unwrapped
from spcore.model.scope import scope

log = get_logger("spcore.model")


@dataclass(frozen=True)
class WholePart:
    what: str
    why: str


class WholeParts:
    def __init__(self, group: Group) -> None:
        self.parts: list[WholePart] = []
        self._has_peers = group.size > 1
        launched = os.environ.get("WORLD_SIZE", "1")
        if group.process_group is None and group.size == 1 and launched != "1":
            why = (
                f"{launched} ranks were launched, but there was no process group when parallelize was called. "
                "Call spcore.init() first."
            )
            self._add(WholePart("the model", why))

    @torch.compiler.disable
    def note(self, what: str, why: str) -> None:
        if self._has_peers:
            self._add(WholePart(what, why))

    def _add(self, part: WholePart) -> None:
        if part not in self.parts:
            self.parts.append(part)
            log.warning("runs_whole", what=part.what, why=part.why)


@dataclass(frozen=True)
class _Unsplit:
    """The override of the `forward` of a module that no split tower covers."""

    part: WholePart

    def __call__(self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if scope.call is not None and scope.call.split:
            scope.call.parallel.whole.note(self.part.what, self.part.why)
        return original(*args, **kwargs)


def watch_unsplit_modules(root: nn.Module, found: Detection) -> Iterator[Override]:
    """The overrides that report the models, layers and attention modules outside the split towers, when they run."""
    split: set[nn.Module] = set()
    for tower in found.towers:
        layers = found.layers(tower)
        split.update(layer for _, layer in layers)
        if tower.replicated and layers:
            name, first = layers[0]
            part = WholePart(f"`{name.removesuffix('.0')}`", f"Its plugin, {tower.plugin}, does not split it.")
            yield Override(unwrapped(first), "forward", _Unsplit(part))
    for name, module in _uncovered(root, "", split):
        part = WholePart(f"`{name}` ({type(module).__name__})", "It is not part of a tower that a plugin splits.")
        yield Override(module, "forward", _Unsplit(part))


def _uncovered(module: nn.Module, name: str, covered: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    if module in covered:
        return
    mixes = (
        isinstance(module, PreTrainedModel) or compat.is_layer(module) or compat.calls_attention_interface(type(module))
    )
    if mixes and covered.isdisjoint(module.modules()):
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from _uncovered(child, f"{name}.{child_name}".lstrip("."), covered)
