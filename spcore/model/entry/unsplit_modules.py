"""Reports the models, layers and attention modules outside the split towers, if a split call runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from spcore.compat import transformers as compat
from spcore.compat.tables import is_whole_patch_embedding
from spcore.model.discovery.detect import Detection
from spcore.model.discovery.towers import Named
from spcore.model.patching.modules import unwrapped
from spcore.model.patching.overrides import Override
from spcore.model.split.call import current_call


@dataclass(frozen=True)
class _ReportingForward:
    what: str
    why: str

    def __call__(self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = current_call()
        if call is not None and call.split:
            call.parallel.whole.note(self.what, self.why)
        return original(*args, **kwargs)


def watch_unsplit_modules(root: nn.Module, found: Detection) -> Iterator[Override]:
    claimed_layers: set[nn.Module] = set()
    for tower in found.towers:
        layers = found.layers(tower)
        claimed_layers.update(layer for _, layer in layers)
        if tower.split == "sample":  # it reports for itself
            claimed_layers.add(tower.module)
        elif tower.replicated and layers:
            name, first_layer = layers[0]
            why = f"Its plugin, {tower.plugin}, does not split it. {tower.note}".rstrip()
            report = _ReportingForward(f"`{name.removesuffix('.0')}`", why)
            yield Override(unwrapped(first_layer), "forward", report)
    for name, module in _unclaimed_mixers(root, "", claimed_layers):
        report = _ReportingForward(
            f"`{name}` ({type(module).__name__})", "It is not part of a tower that a plugin splits."
        )
        yield Override(module, "forward", report)
    for name, module in root.named_modules():
        if is_whole_patch_embedding(module):
            why = "Its tower splits the patches only from the first layer to the last."
            yield Override(module, "forward", _ReportingForward(f"`{name}` ({type(module).__name__})", why))


def _unclaimed_mixers(module: nn.Module, name: str, claimed_layers: set[nn.Module]) -> Iterator[Named]:
    """The outermost modules that mix tokens and hold none of the claimed layers."""
    if module in claimed_layers:
        return
    mixes_tokens = (
        isinstance(module, PreTrainedModel) or compat.is_layer(module) or compat.calls_attention_interface(type(module))
    )
    if mixes_tokens and claimed_layers.isdisjoint(module.modules()):
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from _unclaimed_mixers(child, f"{name}.{child_name}" if name else child_name, claimed_layers)
