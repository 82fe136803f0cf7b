"""Decides which of the towers that ask for it may be split by sample, or run whole, in the model in hand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from spcore.errors import UnsupportedModelError
from spcore.kit.family import Tower
from spcore.model.discovery.towers import layers_of


def settle_by_sample(towers: Sequence[Tower], find_wrap: Callable[[Tower], object]) -> tuple[Tower, ...]:
    """Some tower of text must be split by token. Without one, the ranks would do no more than data parallelism."""
    if not any(tower.kind == "text" and _must_be_split(tower) for tower in towers):
        towers = [replace(tower, by_sample=False) if tower.kind == "text" else tower for tower in towers]
    if not any(tower.kind == "text" and _must_be_split(tower) for tower in towers):
        towers = [replace(tower, by_sample=False) for tower in towers]

    split_layers = {layers_of(tower) for tower in towers if _must_be_split(tower)}
    settled = []
    for tower in towers:
        if tower.by_sample and not tower.replicated:
            try:
                find_wrap(tower)
            except UnsupportedModelError as refusal:
                tower = replace(tower, replicated=True, note=str(refusal))
        if tower.by_sample and not split_layers.isdisjoint(tower.module.modules()):
            tower = replace(tower, by_sample=False)  # its stock `forward` would take another tower with it
        if tower.layers or tower.by_sample:
            settled.append(tower)
    return tuple(settled)


def _must_be_split(tower: Tower) -> bool:
    return not tower.replicated and not tower.by_sample
