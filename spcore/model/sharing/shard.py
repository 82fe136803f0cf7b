"""A layer's shard in a shared pass: this rank's nodes, in place of its tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from spcore.attention.mask import Mask
from spcore.distributed import runs
from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError
from spcore.kit.lazy import Lazy, Sharded, assemble, enter_shard
from spcore.kit.running_pass import RunningPass
from spcore.kit.selected import Selected
from spcore.kit.shard import Shard, running_shard
from spcore.model.sharing.comparing import CannotShare
from spcore.model.sharing.fingerprints import PerToken
from spcore.model.sharing.repeated import Repeated
from spcore.model.sharing.tree import Tree


class TooLateToUnshare(SpcoreError):
    """For what shows only once a layer has begun. Before that, its pass catches this, and goes on unshared."""

    cause = ""


def refuse(cause: str) -> NoReturn:
    error = TooLateToUnshare(
        f"{cause}. So the batch's rows cannot share their prefixes: pass share_prefixes=False to parallelize, or put "
        "it in a trainer's sequence_parallel_options."
    )
    error.cause = cause
    raise error


class Sharing:
    """A tree, and which rank holds which of its nodes.

    Attributes:
        layout: Of the nodes.
        first_tokens: The same shards in the batch's token numbers. It leaves out the tokens that are not computed.
        public_layout: What a plugin gets for `layout`.
    """

    def __init__(self, tree: Tree, layout: Layout, token_shape: tuple[int, ...], masks: dict[Mask, Mask]) -> None:
        self.tree = tree
        self.layout = layout
        self.token_shape = token_shape
        owned = [runs.from_numbers(tree.firsts[runs.numbers(nodes)]) for nodes in layout.runs]
        self.first_tokens = Layout(layout.group, owned)
        self.public_layout = _CountsAlone(layout)
        self._masks = masks

    def mask_of_nodes(self, mask: Mask) -> Mask | None:
        """None if the mask tells the tokens of some node apart."""
        if mask not in self._masks:
            if not self.tree.fits(mask):
                return None
            self._masks[mask] = self.tree.mask_of_nodes(mask)
        return self._masks[mask]

    def repeated(self, source: Sharded, token_shape: tuple[int, ...]) -> Tensor:
        """From the nodes' values to the tokens'. If there are fewer of both, consecutive ones have been merged."""
        merge = self.layout.total // source.token_layout.total
        rows = (self.tree.nodes[::merge] // merge).reshape(token_shape)
        return Repeated.of(source.selection().with_rows(rows))

    def own_rows(self, tensor: object) -> Tensor | None:
        """This rank's nodes `[n, ...]`, if the tensor is made of the nodes' values and nothing has read it."""
        if not isinstance(tensor, Selected) or not tensor.is_split:
            return None
        selection = tensor.selection()
        is_ours = selection.layout is self.layout and selection.rows.shape == self.token_shape
        return selection.local if is_ours and np.array_equal(selection.rows.ravel(), self.tree.nodes) else None

    def take(self, whole: Tensor, dim: int = 0, *, is_hidden: bool = False) -> Tensor:
        """`Shard.split`: for each of this rank's nodes, the entry of its first token."""
        has_batch = len(self.token_shape) == 2
        local = self.own_rows(whole) if dim == 0 else None
        if local is None and isinstance(whole, Lazy) and dim == 0:
            local = whole.on(self.first_tokens, self.token_shape)
        if local is None:
            flat = assemble(whole).flatten(dim, dim + len(self.token_shape) - 1)
            if is_hidden:  # replicated code gets its true gradient
                firsts = runs.index(runs.from_numbers(self.tree.firsts), whole.device)
                local = enter_shard(flat.index_select(0, firsts), self.layout)
            else:  # one row may serve the whole batch
                local = flat.index_select(dim, self.first_tokens.tokens(whole.device) % flat.shape[dim])
        return local.unsqueeze(dim) if has_batch else local


class SharedShard(Shard):
    """It keeps its `sharing` for a recomputation, even if the pass has since given that up.

    Attributes:
        is_uniform: Tells whether the tokens of each node have the same entry in a tensor. A collective.
    """

    def __init__(
        self,
        tower_pass: RunningPass[Shard],
        index: int,
        given_mask: Mask | None,
        sharing: Sharing,
        is_uniform: Callable[[PerToken], bool],
    ) -> None:
        super().__init__(tower_pass, index, given_mask)
        self.sharing = sharing
        self.is_uniform = is_uniform

    @property
    def layout(self) -> Layout:
        return self.sharing.public_layout

    def split(self, whole: Tensor, dim: int = 0) -> Tensor:
        if running_shard.value is self:
            refuse("A module or a patch splits a tensor of its own, which may differ between rows")
        try:
            is_uniform = self.is_uniform(PerToken(whole, dim))
        except CannotShare as error:
            refuse(str(error).rstrip("."))
        if not is_uniform:
            refuse(f"The layers get a tensor of shape {list(whole.shape)} from a plugin, and it differs between rows")
        return self.sharing.take(whole, dim)

    def split_if_tokens(self, tensor: Tensor) -> Tensor:
        if self.sharing.own_rows(tensor) is not None:
            return self.split(tensor)
        return super().split_if_tokens(tensor)

    def gather(self, local: Tensor) -> Tensor:
        sharing = self.sharing
        nodes = local.squeeze(0) if len(sharing.token_shape) == 2 else local
        return sharing.repeated(Sharded.of(nodes, sharing.layout, (sharing.layout.total,)), sharing.token_shape)


class _CountsAlone(Layout):
    """Code that is written for the batch's tokens would take the nodes for them, so all but counting is refused."""

    def __init__(self, of_nodes: Layout) -> None:
        vars(self).update(vars(of_nodes))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("A plugin or a module goes by the batch's tokens, through the shard's layout")

    tokens = split = gather = fetch = tokens_to_columns = columns_to_tokens = _refuse
    runs = property(_refuse)

    def sum(self, tensor: Tensor) -> Tensor:
        """Inside a layer, this would be a statistic that counts a shared token once."""
        shard = running_shard.value
        if shard is not None and shard.in_layer:
            self._refuse()
        return super().sum(tensor)
