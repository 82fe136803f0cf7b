"""Lazy logits of a batch with shared prefixes. The head runs on the nodes, and a node's tokens may differ in target."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spcore.distributed import runs
from spcore.distributed.layout import Layout
from spcore.distributed.selection import Selection, upload
from spcore.kit.selected import Selected
from spcore.model.loss.logits import LazyLogits, refuse_gradient
from spcore.model.patching.replay import checkpoint_chunks
from spcore.model.split.state import Reduce
from spcore.model.wrappers.gathering import as_one_call


@dataclass(frozen=True)
class ByTarget:
    """A `Reduce` whose value for a token follows from the token's logits and its entry in `targets`."""

    function: Reduce
    targets: Tensor

    def __call__(self, logits: Tensor, tokens: Tensor) -> Tensor:
        return self.function(logits, tokens)


class Pairs(NamedTuple):
    """The distinct (node, target) pairs, in the order of their nodes. Each is on the rank that holds its node.

    Attributes:
        layout: Of the pairs.
        of_tokens: For each token of the batch, its pair.
        rows: For each of this rank's pairs, its node's row in the shard.
        tokens: For each of those, one of its tokens.
        counts: For each of those, how many tokens it stands for: none, if it is the dummy of a rank without pairs.
    """

    layout: Layout
    of_tokens: np.ndarray
    rows: np.ndarray
    tokens: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, nodes: np.ndarray, targets: np.ndarray, node_layout: Layout) -> Pairs:
        _, kinds = np.unique(targets, return_inverse=True)
        numbers = nodes * (kinds.max() + 1) + kinds
        _, tokens, of_tokens, counts = np.unique(numbers, return_index=True, return_inverse=True, return_counts=True)
        pair_nodes = nodes[tokens]
        owned = []
        for their_nodes in node_layout.runs:
            bounds = np.searchsorted(pair_nodes, np.array(their_nodes, dtype=np.int64).reshape(-1, 2))
            owned.append(runs.union((start, stop) for start, stop in bounds.tolist()))
        layout = Layout(node_layout.group, owned)
        mine = runs.numbers(owned[layout.rank])
        if len(mine) == 0:
            zero = np.zeros(1, dtype=np.int64)
            return cls(layout, of_tokens, rows=zero, tokens=zero, counts=zero)
        rows = np.searchsorted(runs.numbers(node_layout.runs[layout.rank]), pair_nodes[mine])
        return cls(layout, of_tokens, rows, tokens[mine], counts[mine])


class SharedLogits(LazyLogits):
    """Its `hidden` has a row for each node.

    Attributes:
        nodes: For each token, its row there. Its shape is that of the tokens.
    """

    nodes: np.ndarray

    @classmethod
    def repeating(cls, of_nodes: LazyLogits, nodes: np.ndarray) -> SharedLogits:
        hidden = of_nodes.hidden
        logits = cls.make((*nodes.shape, of_nodes.shape[-1]), of_nodes.dtype, hidden.local, refuse_gradient)
        logits.hidden = hidden
        logits.head = of_nodes.head
        logits.operations = of_nodes.operations
        logits.graph = of_nodes.graph
        logits.nodes = nodes
        return logits

    def pairs(self, targets: Tensor | None) -> Pairs:
        """Without a target for each token, every token is a pair of its own."""
        nodes = self.nodes.ravel()
        if targets is None or targets.numel() != len(nodes):
            return Pairs.of(nodes, np.arange(len(nodes)), self.hidden.token_layout)
        return Pairs.of(nodes, targets.cpu().numpy().ravel(), self.hidden.token_layout)

    def reduced(self, function: Reduce) -> Tensor:
        """`function`'s values for all tokens, as a lazy tensor."""
        pairs = self.pairs(function.targets if isinstance(function, ByTarget) else None)
        values = as_one_call(self.head, self.hidden.local, partial(self.reduce_pairs, function, pairs))
        self.graph.note(values)
        return Selected.of(Selection(values, pairs.layout, pairs.of_tokens.reshape(self.nodes.shape)))

    def reduce_pairs(self, function: Reduce, pairs: Pairs, local: Tensor) -> Tensor:
        """As `reduce_gathered`, with a value for each of this rank's pairs."""
        compute = self.computation()

        def reduce_chunk(hidden: Tensor, places: Tensor, tokens: Tensor) -> Tensor:
            logits = compute(hidden)
            return function(logits if len(places) == len(hidden) else logits.index_select(0, places), tokens)

        count = self.count_chunks(max(pairs.layout.counts))
        # A rank with fewer pairs than chunks repeats some, since not every head takes an empty input.
        indices = np.arange(max(len(pairs.rows), count)) % len(pairs.rows)
        rows, places, tokens = [], [], []
        for chunk in np.array_split(indices, count):
            chunk_rows, chunk_places = np.unique(pairs.rows[chunk], return_inverse=True)
            rows.append(chunk_rows)
            places.append(upload(chunk_places, local))
            tokens.append(upload(pairs.tokens[chunk], local))
        hidden_chunks = local.index_select(0, upload(np.concatenate(rows), local)).split([len(each) for each in rows])
        values = checkpoint_chunks(reduce_chunk, zip(hidden_chunks, places, tokens, strict=True), self.head.modules())
        return torch.cat(values)[: len(pairs.rows)].clone()  # not a view, which a wrapper's hooks could miss

    def _assemble(self) -> Tensor:
        local = self.computation()(self.hidden.local)
        self.graph.note(local)
        return Selection(local, self.hidden.token_layout, self.nodes).whole()

    def _shortcut(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        of_nodes = super()._shortcut(function, args, kwargs)
        return NotImplemented if of_nodes is NotImplemented else SharedLogits.repeating(of_nodes, self.nodes)
