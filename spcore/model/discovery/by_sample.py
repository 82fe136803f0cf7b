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
        holds_split_layers = not split_layers.isdisjoint(tower.module.modules())
        if tower.kind == "text" and holds_split_layers:
            tower = replace(tower, by_sample=False)  # it is the model's main stack, and stands beside nothing
        if tower.by_sample and not tower.replicated:
            try:
                find_wrap(tower)
            except UnsupportedModelError as refusal:
                tower = replace(tower, replicated=True, note=str(refusal))
        if tower.by_sample and holds_split_layers:
            tower = replace(tower, by_sample=False)  # its stock `forward` would take another tower with it
        settled.append(tower)
    return tuple(tower for tower in settled if tower.layers or _stands_apart(tower, settled))


def _stands_apart(without_layers: Tower, towers: Sequence[Tower]) -> bool:
    """A claim on a module as a whole yields to layers that are split by token, inside it or around it."""
    inside = set(without_layers.module.modules())
    split = [layers_of(tower) for tower in towers if not tower.replicated]
    return without_layers.by_sample and all(inside.isdisjoint(layers.modules()) for layers in split)


def _must_be_split(tower: Tower) -> bool:
    return not tower.replicated and not tower.by_sample
