"""Decoders whose layers mix tokens with a state space, a delta rule or a short convolution.

Most are recognised by the functions that their layers call. The others, in `families`, are known by name.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import spcore
from spcore import Patch, Tower
from spcore_recurrent import _examples, families

if TYPE_CHECKING:
    from torch import nn

examples = {**_examples.examples, **families.examples}


@dataclass(frozen=True, kw_only=True)
class _RecognisedTower(Tower):
    """A claim by what the layers call. The later hooks know their towers by this class."""

    fallback: bool = True
    priority: int = -1
    note: str = "convolutions fetch a halo; recurrences take an all-to-all, or hand their states from rank to rank"


def patches(tower: Tower) -> list[Patch]:
    """The patches that split the shared functions in a tower's layers. Other plugins use it for their own towers."""
    from spcore_recurrent.patching import shared_patches

    return shared_patches(tower)


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | spcore.Projector]:
    from spcore_generic.stacks import find_towers

    from spcore_recurrent.recognition import mixer_classes

    claims = families.FAMILY.detect(model)
    for found in find_towers(model):
        mixers = mixer_classes(found.module.get_submodule(found.layers))
        if mixers and found.kind == "text":
            claim = _RecognisedTower(
                module=found.module, layers=found.layers, attention=mixers, tokenwise=found.tokenwise
            )
            claims.append(claim)
    return claims


@spcore.hookimpl
def spcore_wrap(tower: Tower) -> spcore.Wrap | None:
    if isinstance(tower, _RecognisedTower):
        from spcore_recurrent.wrap import fallback_wrap

        return fallback_wrap(tower)
    return families.wrap(tower) if families.FAMILY.owns(tower) else None


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[Patch] | None:
    if isinstance(tower, _RecognisedTower):
        return patches(tower)
    return families.patches(tower) if families.FAMILY.owns(tower) else None
