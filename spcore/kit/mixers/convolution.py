"""A causal convolution on a shard. Each run of a rank's tokens is preceded by its halo: the inputs just before it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from spcore.distributed import runs
from spcore.distributed.agreement import describe
from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError
from spcore.kit.mixers.state import CarriedState, new_document_lengths
from spcore.kit.shard import Shard


@torch.compiler.disable
def causal_convolution(shard: Shard, convolve: Callable[[Tensor], Tensor], local: Tensor, *, halo: int) -> Tensor:
    """A causal convolution over the whole sequence, computed for this rank's tokens.

    The rank fetches the `halo` inputs before each run of its tokens, from whichever ranks hold them, and calls
    `convolve` once. Each batch row and packed document starts from zeros. In a call with a cache, the last inputs of
    each row are kept there, and the next call continues from them. Padding is not treated specially: zero it first,
    if the model does.

    This is a differentiable collective: every rank must call it, and use its result, in the same order.

    Args:
        shard: This rank's, from `current_shard`.
        convolve: The model's own function, `[1, channels, length] -> [1, out_channels, length]`. Output `i` may depend
            on the inputs `i - halo .. i`. Outputs beyond `length`, as a padded `nn.Conv1d` gives, are ignored.
        local: The shard's inputs, `[n, channels]`.
        halo: How far back an output reaches: `(kernel_size - 1) * dilation`.

    Returns:
        `[n, out_channels]`.
    """
    layout, forward = shard.layout, shard.forward
    if local.ndim != 2 or len(local) != layout.rows:
        raise SpcoreError(
            f"causal_convolution got inputs of shape {list(local.shape)}. Pass the shard's tokens as [n, channels]."
        )
    if halo < 0:
        raise SpcoreError(f"causal_convolution got halo={halo}. Pass (kernel_size - 1) * dilation.")

    key = (_Halos, halo, local.device)
    if key not in forward.memo:
        forward.memo[key] = _Halos(layout, new_document_lengths(forward), halo, local.device)
    halos: _Halos = forward.memo[key]

    # `initial` holds, for each document, the `halo` inputs before its first token.
    state = CarriedState(shard, "convolution")
    if state.previous is None:
        initial = local.new_zeros(halos.document_count * halo, local.shape[1])
    else:
        initial = state.previous.flatten(0, 1).to(local.dtype)

    sequence = halos.insert(local, initial)
    if state.is_kept:
        state.keep(halos.last_inputs(local.detach(), initial))

    convolved = convolve(sequence.T[None])
    if not isinstance(convolved, Tensor) or convolved.ndim != 3 or len(convolved) != 1:
        returned = describe(convolved, contents=False)
        raise SpcoreError(f"`convolve` returned {returned}. Return one tensor, [1, channels, length].")
    out = convolved[0].T
    if len(out) < len(sequence):
        raise SpcoreError(
            f"`convolve` returned fewer positions than it was given. Pad its input with {halo} zeros on the left."
        )
    return halos.remove(out)


class _Halos:
    """How a shard becomes one sequence, with a halo wherever its tokens skip ahead or a document starts.

    All layers of a pass share it. With a halo of 2, documents that start at tokens 0 and 6, and a rank that holds
    the tokens 4 to 7, the sequence is `2 3 [4 5] i i [6 7]`: 2 and 3 are fetched, and `i` is an initial input.
    """

    def __init__(self, layout: Layout, lengths: np.ndarray, halo: int, device: torch.device) -> None:
        self._layout = layout
        self._device = device
        self._halo = halo
        self._edges = np.concatenate([[0], np.cumsum(lengths)])
        self.document_count = len(lengths)

        # Every rank works out what every rank fetches, so that no request has to be sent.
        fetched = []
        for owned in layout.runs:
            starts = np.array([start for start, _ in owned], dtype=np.int64)
            fetched.append(self._tokens_before(starts, self._documents_of(starts)))
        self._wanted = [runs.from_numbers(tokens) for tokens in fetched]

        tokens = layout.tokens(torch.device("cpu")).numpy()
        skips_ahead = np.concatenate([[True], np.diff(tokens) != 1])
        needs_halo = skips_ahead | np.isin(tokens, self._edges)
        places = np.arange(len(tokens)) + halo * needs_halo.cumsum()

        # For each position of the sequence, its row in `cat([local, fetched, initial])`.
        sources = np.empty(places[-1] + 1, dtype=np.int64)
        sources[places] = np.arange(len(tokens))
        firsts = tokens[needs_halo]
        halo_rows = self._halo_rows(firsts, self._documents_of(firsts), fetched[layout.rank])
        sources[self._window_before(places[needs_halo])] = len(tokens) + halo_rows

        self._sources = self._upload(sources)
        self._places = self._upload(places)

    def insert(self, local: Tensor, initial: Tensor) -> Tensor:
        """`[n, channels]` -> the sequence with its halos, `[length, channels]`."""
        fetched = self._layout.fetch(local, self._wanted)
        return torch.cat([local, fetched, initial]).index_select(0, self._sources)

    def remove(self, sequence: Tensor) -> Tensor:
        """`[length, channels]` -> the shard's own tokens, `[n, channels]`."""
        return sequence.index_select(0, self._places)

    def last_inputs(self, local: Tensor, initial: Tensor) -> Tensor:
        """The halo that would follow each document, `[documents, halo, channels]`, on every rank."""
        wanted, rows = self._ends
        fetched = self._layout.fetch(local, [wanted] * self._layout.size)
        return torch.cat([fetched, initial])[rows]

    @cached_property
    def _ends(self) -> tuple[runs.Runs, Tensor]:
        """The tokens that `last_inputs` fetches, and the rows that it picks."""
        ends = self._edges[1:]
        documents = np.arange(self.document_count)
        fetched = self._tokens_before(ends, documents)
        return runs.from_numbers(fetched), self._upload(self._halo_rows(ends, documents, fetched))

    def _documents_of(self, tokens: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._edges, tokens, side="right") - 1

    def _window_before(self, numbers: np.ndarray) -> np.ndarray:
        """`[m]` -> `[m, halo]`: the numbers just before each of these."""
        return numbers[:, None] + np.arange(-self._halo, 0)

    def _tokens_before(self, tokens: np.ndarray, documents: np.ndarray) -> np.ndarray:
        """The tokens in the halos of these, sorted. A halo takes no token from another document."""
        earlier = self._window_before(tokens)
        return np.unique(earlier[earlier >= self._edges[documents, None]])

    def _halo_rows(self, tokens: np.ndarray, documents: np.ndarray, fetched: np.ndarray) -> np.ndarray:
        """`[m, halo]`: the rows of `cat([fetched, initial])` that make up each token's halo."""
        earlier = self._window_before(tokens)
        positions = earlier - self._edges[documents, None]  # in the document: negative before its first token
        among_fetched = np.searchsorted(fetched, earlier)
        among_initial = len(fetched) + (documents[:, None] + 1) * self._halo + positions
        return np.where(positions >= 0, among_fetched, among_initial)

    def _upload(self, index: np.ndarray) -> Tensor:
        return torch.from_numpy(index).to(self._device, non_blocking=True)
