"""A layout's runs of tokens, cut at the documents' edges."""

from __future__ import annotations

from itertools import groupby, pairwise

import numpy as np
import torch

from spcore.distributed import runs
from spcore.distributed.layout import Layout
from spcore.kit.mixers.state import new_document_lengths
from spcore.kit.mixers.whole_documents import Documents
from spcore.kit.shard import Shard


class Segments:
    """A segment is a stretch of one document on one rank. It is *linked* if a state has to enter it or leave it.

    All layers of a pass share this. Linked segments are numbered in the order of their tokens.

    Attributes:
        layout: Which rank holds which linked segments, as if each were one token.
        documents: The document of each linked segment.
        is_first: Whether each linked segment starts its document.
        parts: This rank's shard, in order: each part is a linked segment's number, or some whole documents.
        sizes: The number of tokens in each part.
    """

    def __init__(self, tokens: Layout, lengths: np.ndarray, device: torch.device, *, cached: bool) -> None:
        document_edges = np.concatenate([[0], np.cumsum(lengths)])
        run_starts, run_owners = np.array(
            sorted((start, rank) for rank, owned in enumerate(tokens.runs) for start, _ in owned)
        ).T
        edges = np.union1d(document_edges, run_starts)
        starts, sizes = edges[:-1], np.diff(edges)
        documents = np.searchsorted(document_edges, starts, side="right") - 1
        owners = run_owners[np.searchsorted(run_starts, starts, side="right") - 1]

        is_linked = (sizes < lengths[documents]) | cached  # a cache keeps the state that leaves each document
        owned = [runs.from_numbers(np.flatnonzero(owners[is_linked] == rank)) for rank in range(tokens.size)]
        self.layout = Layout(tokens.group, owned)
        self.documents: list[int] = documents[is_linked].tolist()
        self.is_first = [document != earlier for earlier, document in pairwise([-1, *self.documents])]

        numbers = is_linked.cumsum() - 1
        self.parts: list[int | Documents] = []
        self.sizes: list[int] = []
        for linked, group in groupby(np.flatnonzero(owners == tokens.rank), key=is_linked.__getitem__):
            members = list(group)
            if linked:
                self.parts += numbers[members].tolist()
                self.sizes += sizes[members].tolist()
            else:
                self._add_whole(sizes[members].tolist(), device)
        if not self.parts:  # the dummy token of a rank without any
            self._add_whole([1], device)

    def _add_whole(self, lengths: list[int], device: torch.device) -> None:
        self.parts.append(Documents(lengths, device))
        self.sizes.append(sum(lengths))

    @classmethod
    def of(cls, shard: Shard, device: torch.device) -> Segments:
        """Those of the shard's pass. A checkpoint's recomputation gets the same, although it is given no cache."""
        forward = shard.forward
        key = (cls, device)
        if key not in forward.memo:
            cached = shard.tower_pass.builds_cache
            forward.memo[key] = cls(shard.layout, new_document_lengths(forward), device, cached=cached)
        return forward.memo[key]
