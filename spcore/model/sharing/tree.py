"""Finds the tokens that are the same and have the same history. Each set of them is one node of a tree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spcore.attention.branched import BranchedMask
from spcore.attention.mask import Mask

_SEES_NOTHING = 1 << 62  # in place of the distance to an end of a query's range


@dataclass(frozen=True, eq=False)
class Tree:
    """A sequence is a stretch of tokens that no query looks into or out of: a batch row, a document or an image.

    Nodes are numbered in the order of their first tokens. So each sequence adds one run of new nodes.

    Attributes:
        nodes: For each token of the batch, its node.
        firsts: For each node, its first token, which is computed for all.
        starts: For each token, the first of its sequence.
        stops: For each token, the one after the last that its result may depend on. In a causal mask, that is the next.
    """

    nodes: np.ndarray
    firsts: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, fingerprints: np.ndarray, masks: Sequence[Mask]) -> Tree:
        """Tokens are one node if their sequences agree, in `fingerprints` and in ranges of keys, up to their stops."""
        tokens = np.arange(len(fingerprints))
        starts, stops = _dependencies(masks, tokens)
        offsets = tokens - starts
        for mask in masks:
            fingerprints = combine(fingerprints, *_relative_ranges(mask, tokens))

        # A stretch's fingerprint is the sum of its tokens', each bound to its offset. The sums wrap round.
        sums = np.r_[np.uint64(0), combine(fingerprints, offsets).cumsum()]
        histories = combine(sums[stops] - sums[starts], offsets)
        _, first_of_kind, kinds = np.unique(histories, return_index=True, return_inverse=True)
        first_tokens = first_of_kind[kinds]
        is_first = first_tokens == tokens
        nodes = (is_first.cumsum() - 1)[first_tokens]
        return cls(nodes, np.flatnonzero(is_first), starts, stops)

    @property
    def saved(self) -> int:
        """How many tokens need not be computed."""
        return len(self.nodes) - len(self.firsts)

    def is_uniform(self, values: np.ndarray) -> bool:
        """Whether the tokens of each node have the same value."""
        return np.array_equal(values[self.firsts][self.nodes], values)

    def can_merge(self, factor: int) -> bool:
        """Whether each `factor` consecutive tokens are `factor` consecutive nodes, as a merger needs them."""
        if len(self.nodes) % factor:
            return False
        groups = self.nodes.reshape(-1, factor)
        return np.array_equal(groups, groups[:, :1] // factor * factor + np.arange(factor))

    def fits(self, mask: Mask) -> bool:
        """Whether the tokens of each node see the same nodes under this mask."""
        if not is_only_ranges(mask) or len(mask) != len(self.nodes):
            return False
        stays_inside = (self.starts <= mask.lo) & (mask.hi <= self.stops)
        if not (stays_inside | (mask.widths == 0)).all():
            return False
        return all(map(self.is_uniform, _relative_ranges(mask, np.arange(len(mask)))))

    def mask_of_nodes(self, mask: Mask) -> Mask:
        """The same attention among the nodes. The mask must fit. Part `i` has the keys in each query's `i`th branch."""
        edges = self._branch_edges
        lo, hi = mask.lo[self.firsts], mask.hi[self.firsts]
        first_branches = np.searchsorted(edges, self.starts[self.firsts], side="right") - 1
        last_branches = np.searchsorted(edges, self.stops[self.firsts] - 1, side="right") - 1
        parts = []
        for depth in range((last_branches - first_branches).max() + 1):
            branches = np.minimum(first_branches + depth, last_branches)
            branch_starts, branch_stops = edges[branches], edges[branches + 1]
            part_lo, part_hi = np.maximum(lo, branch_starts), np.minimum(hi, branch_stops)
            sees_keys = (part_lo < part_hi) & (first_branches + depth <= last_branches)
            to_nodes = self.nodes[branch_starts] - branch_starts
            parts.append(Mask(np.where(sees_keys, part_lo + to_nodes, 0), np.where(sees_keys, part_hi + to_nodes, 0)))
        return BranchedMask.of(parts)

    @cached_property
    def _branch_edges(self) -> np.ndarray:
        """A branch is a stretch of one sequence whose nodes are consecutive. Their first tokens, and then the total."""
        continues = (np.diff(self.nodes) == 1) & (np.diff(self.starts) == 0)
        return np.flatnonzero(np.r_[True, ~continues, True])


def is_only_ranges(mask: Mask) -> bool:
    """A function of token numbers may tell apart any two tokens."""
    return mask.allow is None and mask.bias is None and mask.learned_bias is None


def _dependencies(masks: Sequence[Mask], tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`Tree.starts` and `Tree.stops`."""
    lo, hi = tokens, tokens + 1
    for mask in masks:
        sees_keys = mask.widths > 0
        lo = np.where(sees_keys, np.minimum(lo, mask.lo), lo)
        hi = np.where(sees_keys, np.maximum(hi, mask.hi), hi)
    none_looks_past = np.maximum.accumulate(hi) == tokens + 1
    none_looks_before = _least_from_here_on(lo) == tokens
    is_start = none_looks_before & np.r_[True, none_looks_past[:-1]]
    starts = np.maximum.accumulate(np.where(is_start, tokens, 0))
    stops = _least_from_here_on(np.where(none_looks_past, tokens + 1, len(tokens)))
    return starts, stops


def _least_from_here_on(values: np.ndarray) -> np.ndarray:
    return np.minimum.accumulate(values[::-1])[::-1]


def _relative_ranges(mask: Mask, tokens: np.ndarray) -> list[np.ndarray]:
    """How far each end of its range is from each query."""
    return [np.where(mask.widths > 0, end - tokens, _SEES_NOTHING) for end in (mask.lo, mask.hi)]


def combine(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """A uint64 hash of each entry's integers, in this order."""
    result = _scrambled(first.astype(np.uint64))
    for values in others:
        result = _scrambled(result + values.astype(np.uint64))
    return result


def _scrambled(values: np.ndarray) -> np.ndarray:
    """One to one, and each bit of the result depends on all bits of the value. The constants are SplitMix64's."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))
