"""Which tokens the indexer pools into one key. All of it is NumPy on the host, and equal on every rank."""

from __future__ import annotations

import numpy as np

from spcore import Shard


class Groups:
    """Each document's real tokens, `size` at a time. Tokens have the mask's numbers, which count cached ones too.

    Only complete groups are numbered, document after document. What is left over is a document's unfinished group.

    Attributes:
        size: The tokens in a group.
        first: For each document, the number of its first group. A last entry has the number of all groups.
        document: For each group, its document.
        members: `[groups, size]`, their tokens.
    """

    def __init__(self, is_real: np.ndarray, document_lengths: np.ndarray, size: int) -> None:
        self.size = size
        self._is_real = is_real
        self._edges = np.append(0, document_lengths.cumsum())
        self._real_tokens = np.append(np.flatnonzero(is_real), -1)  # the last entry serves empty slots
        self._real_before = np.append(0, is_real.cumsum())
        self._real_before_document = self._real_before[self._edges]

        complete = np.diff(self._real_before_document) // size
        self.first = np.append(0, complete.cumsum())
        self.document = np.repeat(np.arange(len(complete)), complete)
        place_in_document = np.arange(self.first[-1]) - self.first[self.document]
        starts = self._real_before_document[self.document] + place_in_document * size
        self.members = self._real_tokens[starts[:, None] + np.arange(size)]

    @classmethod
    def of(cls, shard: Shard, size: int) -> Groups:
        """The one that all layers of this pass share."""
        memo = shard.forward.memo
        if (cls, size) not in memo:
            memo[cls, size] = cls(shard.mask.widths > 0, shard.forward.documents, size)
        return memo[cls, size]

    def seen_by(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each query's document, and how many of its groups are complete at that query."""
        documents, real_so_far = self._locate(queries)
        return documents, real_so_far // self.size

    def unfinished_at(self, queries: np.ndarray) -> np.ndarray:
        """`[queries, size - 1]`: the tokens after each query's last complete group, up to itself, and then -1."""
        return self._unfinished(*self._locate(queries))

    def unfinished_at_ends(self) -> np.ndarray:
        """`[documents, size - 1]`: the tokens after each document's last complete group, and then -1."""
        real_counts = np.diff(self._real_before_document)
        return self._unfinished(np.arange(len(real_counts)), real_counts)

    def _locate(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each query's document, and how many real tokens it sees there. Padding sees none."""
        documents = np.searchsorted(self._edges, queries, side="right") - 1
        real_so_far = self._real_before[queries + 1] - self._real_before_document[documents]
        return documents, np.where(self._is_real[queries], real_so_far, 0)

    def _unfinished(self, documents: np.ndarray, real_so_far: np.ndarray) -> np.ndarray:
        left_over = real_so_far % self.size
        starts = self._real_before_document[documents] + real_so_far - left_over
        slots = np.arange(self.size - 1)
        return self._real_tokens[np.where(slots < left_over[:, None], starts[:, None] + slots, -1)]
