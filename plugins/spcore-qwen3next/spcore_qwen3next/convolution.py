"""The causal convolution: each stretch of a rank's tokens is preceded by the few tokens that it reaches back to."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from spcore import Layout


class Halos:
    """How to lay a shard out as one sequence, with `reach` more tokens wherever it skips ahead or a document starts."""

    def __init__(self, layout: Layout, documents: Sequence[int], reach: int, device: torch.device) -> None:
        self.layout, self.reach, self.device = layout, reach, device
        self.edges = np.r_[0, np.cumsum(documents)]
        self.wanted = [self._before(np.array([start for start, _ in runs], dtype=np.int64)) for runs in layout.runs]
        tokens = layout.tokens(torch.device("cpu")).numpy()
        fresh = np.r_[True, np.diff(tokens) != 1] | np.isin(tokens, self.edges)
        places = np.arange(len(tokens)) + reach * fresh.cumsum()
        sources = np.empty(places[-1] + 1, dtype=np.int64)
        sources[places] = np.arange(len(tokens))
        halos = self._sources(tokens[fresh], self._document(tokens[fresh]), self.wanted[layout.rank])
        sources[places[fresh, None] + np.arange(-reach, 0)] = len(tokens) + halos
        self.sources, self.places = (
            torch.from_numpy(index).to(device, non_blocking=True) for index in (sources, places)
        )

    def convolve(self, convolve: Callable[[Tensor], Tensor], local: Tensor, kept: dict[str, Tensor] | None) -> Tensor:
        """Apply `convolve`, which maps `[1, channels, length]`, to the shard `[n, channels]`.

        With a cache, the documents are the batch rows, and `kept` carries their last inputs between calls.
        """
        if kept and "convolution" in kept:
            opening = kept["convolution"].flatten(0, 1).to(local.dtype)
        else:
            opening = local.new_zeros((len(self.edges) - 1) * self.reach, local.shape[1])
        sequence = torch.cat([local, self._fetch(local, self.wanted), opening]).index_select(0, self.sources)
        if kept is not None:
            ends, documents = self.edges[1:], np.arange(len(self.edges) - 1)
            wanted = self._before(ends, documents)
            known = torch.cat([self._fetch(local.detach(), [wanted] * self.layout.size), opening])
            last = torch.from_numpy(self._sources(ends, documents, wanted)).to(self.device, non_blocking=True)
            kept["convolution"] = known[last]
        return convolve(sequence.T[None])[0].T.index_select(0, self.places)

    def _document(self, tokens: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, tokens, side="right") - 1

    def _before(self, tokens: np.ndarray, documents: np.ndarray | None = None) -> np.ndarray:
        """The sorted tokens that are within reach before these, in the same document."""
        starts = self.edges[self._document(tokens) if documents is None else documents]
        earlier = tokens[:, None] + np.arange(-self.reach, 0)
        return np.unique(earlier[earlier >= starts[:, None]])

    def _sources(self, tokens: np.ndarray, documents: np.ndarray, fetched: np.ndarray) -> np.ndarray:
        """`[tokens, reach]`: where the inputs before each token are, among the fetched and then the opening ones."""
        earlier = tokens[:, None] + np.arange(-self.reach, 0)
        offsets = earlier - self.edges[documents, None]
        opening = len(fetched) + (documents[:, None] + 1) * self.reach + offsets
        return np.where(offsets < 0, opening, np.searchsorted(fetched, earlier))

    def _fetch(self, local: Tensor, wanted: Sequence[np.ndarray]) -> Tensor:
        return self.layout.fetch(local, [_runs(tokens) for tokens in wanted])


def _runs(tokens: np.ndarray) -> tuple[tuple[int, int], ...]:
    stretches = np.split(tokens, np.flatnonzero(np.diff(tokens) != 1) + 1)
    return tuple((int(stretch[0]), int(stretch[-1]) + 1) for stretch in stretches if len(stretch))
