"""Recurrent models that share no function with others, and so are known by name."""

from __future__ import annotations

import spcore

FAMILY = spcore.Family({})
examples: dict[str, spcore.Example] = {}


def wrap(tower: spcore.Tower) -> spcore.Wrap | None:
    return None


def patches(tower: spcore.Tower) -> list[spcore.Patch]:
    return []
