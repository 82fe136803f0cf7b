"""How a tower's layers get their arguments split: the default, and what a family may override."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from spcore.attention.mask import Mask
from spcore.kit.forward import Forward
from spcore.kit.shard import Shard
from spcore.nested import map_tensors


class Wrap:
    """The answer to `spcore_wrap`: subclass it. The `arguments` of its methods are a layer's, by name.

    Attributes:
        ignored: Names of arguments of the attention function that are known to change nothing.
        whole_results: Positions, in the tuple that a layer returns, of results that are equal on all ranks and have no
            entry for each token, such as a table that it hands on to the next layer. They are returned as they are.
    """

    ignored: frozenset[str] = frozenset()
    whole_results: frozenset[int] = frozenset()

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        """The layer's mask, from its unsplit arguments; None to take the one that transformers passed.

        Return the same object for layers with the same mask. The core keeps packed documents apart in it. This runs
        on every rank before the layer does, so it may also raise a `SpcoreError` to refuse the arguments.
        """
        return None

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        """This rank's arguments, other than the hidden states and the 4-D mask, which the core sees to.

        By default, every tensor that has an entry for each token is split. An argument that the result leaves out
        reaches the layer whole.
        """
        return {name: map_tensors(value, shard.split_if_tokens) for name, value in arguments.items()}
