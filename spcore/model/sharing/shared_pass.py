"""A pass through a tower whose layers compute each node of the batch's tree, in place of each token.

The first layer's arguments decide the tree. If a later layer's tell the tokens of a node apart, the pass goes on
unshared from there. Either way the model's own code sees only whole batches.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spcore.attention.config import AttentionConfig
from spcore.attention.mask import Mask
from spcore.distributed.layout import Layout
from spcore.kit.attention_inputs import Keys
from spcore.kit.lazy import Sharded, assemble, is_shard
from spcore.kit.shard import Shard
from spcore.model.discovery.towers import mixers
from spcore.model.sharing import obstacles
from spcore.model.sharing.comparing import CannotShare, Comparer
from spcore.model.sharing.fingerprints import PerToken
from spcore.model.sharing.shard import SharedShard, Sharing, TooLateToUnshare, refuse
from spcore.model.sharing.tree import Tree, is_only_ranges
from spcore.model.split.layer_masks import mask_names
from spcore.model.split.tokenwise import run_tokenwise
from spcore.model.split.tower_pass import TowerPass
from spcore.nested import list_tensors

_NOT_RANGES = "Its mask is more than a range of keys for each query: it has a bias, such as ALiBi, or gaps in a row."
_HOOK = "A hook or a `forward` of your own, in its layers or on the head, may have to see each row's own tokens."


class _SplitByToken(Exception):
    """The plugin's `Wrap.split` needs the batch's own tokens. The message says why."""


class SharedPass(TowerPass):
    """While it has a `sharing`, its `layout` is that of the nodes. Without one, it is a plain pass."""

    sharing: Sharing | None = None
    _plugins_objection = ""
    _has_drawn = False
    _comparer: Comparer
    _tree: Tree | None = None  # for the next layout
    _memo_of_nodes: frozenset[object] = frozenset()  # the keys that the plugin's `split` has added to `forward.memo`

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with super().running():
                yield
        finally:
            has_shared = vars(self).pop("_comparer", None) is not None  # it holds whole tensors
        if has_shared and self._parallel.peers.any_rank(self._has_drawn):
            refuse(f"A layer of {self._tower.label} has drawn random numbers, of which each row needs its own")

    # Before each layer: whether to share.

    def run_layer(self, index: int, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().run_layer(index, layer, *args, **kwargs)
        except _SplitByToken as error:  # the layer has not begun
            self._plugins_objection = str(error)
        return super().run_layer(index, layer, *args, **kwargs)

    def _place_tokens(self, arguments: Mapping[str, Any], mask: Mask | None, width: int) -> None:
        cause = ""
        try:
            if not self.started:
                self._tree = self._find_tree(arguments, mask)
            elif self.sharing is not None:
                self._check_tree_holds(self.sharing, arguments, mask)
        except CannotShare as error:
            cause = str(error)
            if self.started:
                self._give_up(arguments, cause)
        super()._place_tokens(arguments, mask, width)
        if cause:
            self._tower.record.note_unshared(cause)

    def _find_tree(self, arguments: Mapping[str, Any], first_mask: Mask | None) -> Tree | None:
        spec = self._tower.spec
        is_text = spec.kind == "text"
        if is_text and len(self.forward.documents) < 2:
            return None
        masks = [*self._masks.to_balance(first_mask), *self._masks_of_modules(arguments, first_mask)]
        comparer = Comparer(self._call, spec, self.token_shape)
        try:
            cause = obstacles.in_tower(self._parallel, self._tower)
            if cause is not None or not all(map(is_only_ranges, masks)):
                raise CannotShare(cause or _NOT_RANGES)
            tensors = comparer.per_token(arguments)
            comparer.check_gradients(tensors)
        except CannotShare:
            if is_text:
                raise
            return None  # most batches repeat no image, so this is not worth a warning
        tree = comparer.find_tree(tensors, masks)
        if tree is None or not tree.can_merge(spec.merge):
            return None
        if self._parallel.peers.any_rank(obstacles.watches_tokens(self._call, self._tower)):
            raise CannotShare(_HOOK)
        cause = obstacles.draws_in_a_probe(self._parallel, self._tower, arguments)
        if cause is not None:
            raise CannotShare(cause)
        self._comparer = comparer
        return tree

    def _masks_of_modules(self, arguments: Mapping[str, Any], first_mask: Mask | None) -> list[Mask]:
        """Where the stock model would have built no mask, attention may look ahead whatever the layer's mask says."""
        names = mask_names(self._tower.spec, arguments)
        has_implied_mask = any(getattr(arguments[name], "implied_causal", None) for name in names)
        if first_mask is not None and not has_implied_mask:
            return []
        modules = [mixer for layer in self._tower.layers for mixer in mixers(self._tower.spec, layer)]
        looks_ahead = arguments.get("is_causal") is False or not all(
            getattr(each, "is_causal", True) for each in modules
        )
        return [self.forward.default_mask(causal=False)] if looks_ahead else []

    def _check_tree_holds(self, sharing: Sharing, arguments: Mapping[str, Any], mask: Mask | None) -> None:
        """What the earlier layers have had or returned is known to fit, so the usual layer reads no tensor here."""
        if self._plugins_objection:
            raise CannotShare(self._plugins_objection)
        if mask is not None and sharing.mask_of_nodes(mask) is None:
            raise CannotShare("A later layer's mask differs between the rows.")
        hidden, *others = self._comparer.per_token(arguments)
        has_changed = sharing.own_rows(hidden.tensor) is None
        if has_changed and not self._comparer.is_uniform(sharing.tree, hidden, remember=False):
            raise CannotShare("Code between its layers makes the rows differ.")
        if not all(self._is_uniform(sharing, each) for each in others):
            raise CannotShare("A later layer gets an argument that differs between the rows.")

    def _is_uniform(self, sharing: Sharing, per_token: PerToken) -> bool:
        return sharing.own_rows(per_token.tensor) is not None or self._comparer.is_uniform(sharing.tree, per_token)

    def _give_up(self, arguments: Mapping[str, Any], cause: str) -> None:
        """The layers from here on get a layout of all the tokens."""
        if any(isinstance(value, Mapping) and list_tensors(value) for value in arguments.values()):
            refuse(f"{cause} The layers of {self._tower.label} have already left each other shared keys")
        self.sharing = self._tree = None
        self.splits.clear()
        for key in self._memo_of_nodes:
            self.forward.memo.pop(key, None)
        self.started = False

    def _choose_layout(self, first_mask: Mask | None, width: int) -> Layout:
        tree = self._tree
        if tree is None:
            return super()._choose_layout(first_mask, width)
        masks = {mask: tree.mask_of_nodes(mask) for mask in self._masks.to_balance(first_mask)}
        layout = self._balanced(list(masks.values()), width)
        self._tower.record.saved_tokens = tree.saved
        self._call.has_shared = True
        self.sharing = Sharing(tree, layout, self.token_shape, masks)
        return layout

    # A layer's way, while the pass shares.

    def _new_shard(self, index: int, mask: Mask | None) -> Shard:
        if self.sharing is None:
            return super()._new_shard(index, mask)
        return SharedShard(self, index, mask, self.sharing, partial(self._is_uniform, self.sharing))

    def _split_arguments(
        self, shard: Shard, arguments: dict[str, Any], hidden_name: str, masks: list[str]
    ) -> dict[str, Any]:
        if self.sharing is None:
            return super()._split_arguments(shard, arguments, hidden_name, masks)
        known = set(self.forward.memo)
        try:
            return super()._split_arguments(shard, arguments, hidden_name, masks)
        except TooLateToUnshare as error:
            raise _SplitByToken(f"{error.cause}.") from None
        finally:
            self._memo_of_nodes |= self.forward.memo.keys() - known

    def _split_hidden(self, shard: Shard, hidden: Tensor) -> Tensor:
        if self.sharing is None:
            return super()._split_hidden(shard, hidden)
        return self.sharing.take(hidden, is_hidden=True)

    def _call_layer(self, shard: Shard, layer: nn.Module, arguments: dict[str, Any], positional: int) -> Any:
        if self.sharing is None:
            return super()._call_layer(shard, layer, arguments, positional)
        before = self._call.randomness.states()
        output = super()._call_layer(shard, layer, arguments, positional)
        self._has_drawn |= not all(map(torch.equal, before, self._call.randomness.states()))
        return output

    def _join(self, shard: Shard, local: Tensor) -> Tensor:
        joined = super()._join(shard, local)
        if self.sharing is not None and is_shard(joined) and joined.token_layout is self.layout:  # as router logits are
            return self.sharing.repeated(joined, self.sharing.tree.nodes.shape)
        return joined

    def _run_tokenwise(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        sharing = self.sharing
        if sharing is None or self._call.is_on_shard or len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            return super()._run_tokenwise(module, *args, **kwargs)
        (hidden,) = args
        merge = self._tower.spec.merge
        local = sharing.own_rows(hidden)
        if local is None:  # the model has changed it since the last layer, so any of its tokens may differ
            if merge > 1 or hidden.shape[:-1] != self.token_shape:
                return module(assemble(hidden))
            return run_tokenwise(self._call, module, Sharded.evenly(hidden, self._parallel.group), merge)
        *batch, length = self.token_shape
        nodes = Sharded.of(local, self.layout, (*[1] * len(batch), self.layout.total))
        result = run_tokenwise(self._call, module, nodes, merge)
        merged = self.layout.total // result.token_layout.total
        source = Sharded.of(result.local, result.token_layout, (result.token_layout.total,))
        return sharing.repeated(source, (*batch, length // merged))

    # What a shard asks, also in a recomputation.

    def _layout_of(self, shard: Shard) -> Layout:
        return shard.sharing.layout if isinstance(shard, SharedShard) else super()._layout_of(shard)

    def attend(
        self, shard: Shard, q: Tensor, keys: Keys, mask: Mask, config: AttentionConfig, sinks: Tensor | None
    ) -> Tensor:
        if isinstance(shard, SharedShard):
            mask_of_nodes = shard.sharing.mask_of_nodes(mask)
            if mask_of_nodes is None:
                refuse(f"Layer {shard.index} of {self._tower.label} makes a mask that may differ between rows")
            mask = mask_of_nodes
        return super().attend(shard, q, keys, mask, config, sinks)
