"""Splits the memory that a tower's layers attend to, and works out the mask over it.

A layer projects its own tokens and the memory's with stock code, and hands the keys to the same attention function. So
that their number says which they are, a shard of the memory never has as many rows as the layer's own: if it would, it
gets one more. That holds through casts, norms and checkpoints, which a mark on the tensor would not.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spcore.attention.memory import Memory, memory_mask
from spcore.compat import conventions
from spcore.distributed.group import Group
from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError, UnsupportedModelError
from spcore.kit.lazy import Lazy, assemble, enter_shard
from spcore.kit.selected import as_sharded, is_split
from spcore.kit.shard import Shard
from spcore.model.gradients.graph import CallGraph
from spcore.model.hf.placeholder import is_described, is_joint_mask, plain_placeholder
from spcore.model.split.tower import SplitTower


class SplitMemory(NamedTuple):
    """A memory, after it has been split.

    Attributes:
        local: `[rows, features]`, this rank's tokens.
        layout: Which rank holds which tokens.
        length: The number of tokens in each of its rows.
        rows: For each row of the batch, the one that it reads.
    """

    local: Tensor
    layout: Layout
    length: int
    rows: np.ndarray


class Memories:
    """The memories of one pass. Layers that get the same one share its shard and its mask, and so their plan."""

    def __init__(self, tower: SplitTower, group: Group, graph: CallGraph) -> None:
        self._tower = tower
        self._group = group
        self._graph = graph
        self._made: dict[tuple[object, ...], tuple[object, Any]] = {}  # by the ids of their sources, kept alive

    def split_arguments(self, shard: Shard, arguments: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
        """What the layer gets for its memory and that one's mask, by name. Also sets `shard.memory`."""
        spec = self._tower.spec
        split: dict[str, Any] = {}
        mask = arguments.get(spec.memory_mask)
        if mask is not None:
            split[spec.memory_mask] = plain_placeholder(device, shard)
        else:
            mask = next(filter(is_joint_mask, arguments.values()), None)

        memory = self._find(shard, arguments.get(spec.memory))
        if memory is not None:
            local = self._once("shard", (memory,), lambda: self._unlike_own_tokens(shard, memory.local))
            shard.memory = self._once("mask", (memory, mask), lambda: self._describe(shard, memory, local, mask))
            split[spec.memory] = local
        return split

    def _find(self, shard: Shard, whole: object) -> SplitMemory | None:
        return None if whole is None else self._once("split", (whole,), lambda: self._split(shard, whole))

    def _split(self, shard: Shard, whole: object) -> SplitMemory:
        name, label = self._tower.spec.memory, self._tower.label
        token_shape = shard.tower_pass.token_shape
        if not isinstance(whole, Tensor) or whole.ndim != 3 or len(token_shape) != 2:
            raise UnsupportedModelError(
                f"The layers of {label} attend to `{name}`. spcore splits that only if it, and their hidden states, "
                "are [batch, length, features]. A plugin has to reshape them."
            )
        batch_size = token_shape[0]
        rows, length, features = whole.shape
        fits = rows % batch_size == 0 if conventions.is_image_memory(name) else rows == batch_size
        if not fits or rows * length == 0:
            raise SpcoreError(
                f"{label} has {batch_size} rows of tokens, but `{name}` has shape {list(whole.shape)}. "
                "Pass a row of at least one token for each."
            )

        if is_split(whole) and whole.token_shape == (rows, length):
            whole = as_sharded(whole)
            is_here = whole.token_layout.group is self._group
            layout = whole.token_layout if is_here else Layout.contiguous(self._group, rows * length)
        else:
            layout = Layout.contiguous(self._group, rows * length)
        local = whole.on(layout, (rows, length)) if isinstance(whole, Lazy) else None
        if local is None:
            whole = assemble(whole)
            flat = whole.reshape(-1, features)
            local = layout.split(flat) if self._graph.is_averaged(whole) else enter_shard(flat, layout)
        return SplitMemory(local, layout, rows * length // batch_size, np.arange(batch_size))

    def _unlike_own_tokens(self, shard: Shard, local: Tensor) -> Tensor:
        """`[rows, features]` -> `[1, rows or rows + 1, features]`."""
        if len(local) == shard.layout.rows:
            local = torch.cat([local, local[:1]])
        local = local[None]
        self._graph.note_argument(local)
        return local

    def _describe(self, shard: Shard, memory: SplitMemory, local: Tensor, given: object) -> Memory:
        table = None if given is None else self._as_table(shard, given)
        by_image = conventions.is_image_memory(self._tower.spec.memory)
        mask = memory_mask(table, memory.rows, shard.tower_pass.token_shape[-1], memory.length, in_parts=by_image)
        is_joint = is_joint_mask(given)
        if table is not None and not is_joint and (mask.hi <= mask.lo).any():
            self._check_stock_gives_zeros(shard, table)
        return Memory(memory.layout, local.shape[1], mask, is_masked=table is not None, is_joint=is_joint)

    def _check_stock_gives_zeros(self, shard: Shard, table: Tensor) -> None:
        """For a query that sees no key. Where its mask is added to the scores, it averages the hidden keys instead.

        A plugin's attention may add even a bool mask to a bias, so only the fallback's is known not to.
        """
        if shard.tower_pass.implementation == "eager" or table.is_floating_point() or not self._tower.spec.fallback:
            raise SpcoreError(
                f"The mask hides all of `{self._tower.spec.memory}` from some tokens of {self._tower.label}. The stock "
                "model then attends to the padding, whose values are unspecified. Leave a token of each row unmasked."
            )

    def _as_table(self, shard: Shard, given: object) -> Tensor | None:
        """A mask in the form that `memory_mask` takes."""
        if is_described(given):
            return given.over_memory()
        if not isinstance(given, Tensor):
            raise SpcoreError(f"A {type(given).__name__} cannot be split. Pass a 2-D or 4-D tensor as the mask.")
        if given.ndim == 2:
            return given.bool()[:, None, None]
        is_callers = any(given is value for value in shard.forward.arguments.values())
        if shard.forward.masks and not is_callers:  # it may have been computed from a placeholder
            raise UnsupportedModelError(
                f"{self._tower.label} makes or changes the mask of its cross-attention itself. "
                "A plugin has to patch that."
            )
        return given

    def _once(self, what: str, sources: tuple[object, ...], make: Callable[[], Any]) -> Any:
        key = (what, *map(id, sources))
        if key not in self._made:
            self._made[key] = (sources, make())
        _, made = self._made[key]
        return made
