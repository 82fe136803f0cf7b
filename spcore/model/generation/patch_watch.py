"""Finds the patches that may be token mixers without a state, although their tower does not list them as mixers.

A layer is given no cache, so whatever mixes tokens in it has to use `shard.cache`. `MixerForward` holds the listed
mixers to that. Elsewhere, the guard lets code mix tokens only if it has asked for the shard.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spcore.kit.shard import Shard


class PatchWatch:
    """The `patch_interceptor` for one layer of a prompt's pass. It notes what runs outside the listed mixers.

    Attributes:
        suspects: The targets of the patches that took notice of the split there, and left the cache alone.
    """

    def __init__(self, shard: Shard) -> None:
        self.suspects: list[str] = []
        self._shard = shard

    def __call__(self, path: str, patched: Callable[[], Any], stock: Callable[[], Any]) -> Any:
        shard = self._shard
        if shard.in_mixer:
            return patched()
        earlier_suspects = len(self.suspects)
        cache_uses = shard.cache_uses_outside_mixers
        was_mixed = shard.mixed
        shard.mixed = False
        result = patched()

        if shard.cache_uses_outside_mixers > cache_uses:
            del self.suspects[earlier_suspects:]  # it may keep the state of the patches inside it too
        elif shard.mixed:
            self.suspects.append(path)
        shard.mixed = shard.mixed or was_mixed
        return result
