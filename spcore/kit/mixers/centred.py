"""A convolution that looks both ways, on a shard. Each stretch of a rank's tokens gets a halo on either side."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from spcore.distributed import runs
from spcore.distributed.agreement import describe
from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError
from spcore.kit.shard import Shard

_OUTSIDE = -1  # in place of a token's number, beyond the ends of a document


@torch.compiler.disable
def centred_convolution(
    shard: Shard, convolve: Callable[[Tensor], Tensor], local: Tensor, *, before: int, after: int
) -> Tensor:
    """A convolution over the whole sequence that also reads later tokens, computed for this rank's tokens.

    It is `causal_convolution` for an encoder, and so keeps nothing in a cache. Each batch row and packed document has
    zeros beyond both its ends. Padding is not treated specially: zero it first, if the model does.

    This is a differentiable collective: every rank must call it, and use its result, in the same order.

    Args:
        shard: This rank's, from `current_shard`.
        convolve: Pads nothing: `[1, channels, length] -> [1, out_channels, length - before - after]`.
        local: The shard's inputs, `[n, channels]`.
        before: How many earlier inputs an output reads.
        after: How many later ones.

    Returns:
        `[n, out_channels]`.
    """
    layout, forward = shard.layout, shard.forward
    if local.ndim != 2 or len(local) != layout.rows or min(before, after) < 0:
        raise SpcoreError(
            f"centred_convolution got inputs of shape {list(local.shape)}, before={before} and after={after}. "
            "Pass the shard's tokens as [n, channels], and two counts of tokens."
        )
    if forward.past:
        raise SpcoreError("A convolution that reads later tokens cannot continue from a cache. Pass the whole input.")

    key = (_Halos, before, after, local.device)
    if key not in forward.memo:
        forward.memo[key] = _Halos(layout, forward.documents, before, after, local.device)
    halos: _Halos = forward.memo[key]

    zeros = local.new_zeros(1, local.shape[1])
    sequence = torch.cat([local, layout.fetch(local, halos.wanted), zeros]).index_select(0, halos.sources)
    convolved = convolve(sequence.T[None])
    length = len(sequence) - before - after
    if not isinstance(convolved, Tensor) or convolved.ndim != 3 or convolved.shape[::2] != (1, length):
        returned = describe(convolved, contents=False)
        raise SpcoreError(f"`convolve` returned {returned}. Pad nothing, and return [1, channels, {length}].")
    return convolved[0].T.index_select(0, halos.results)


class _Halos:
    """How a shard becomes one sequence. All layers of a pass share it.

    With a halo of 1 on each side, documents that start at tokens 0 and 6, and a rank that holds the tokens 4 to 7,
    the sequence is `3 [4 5] z z [6 7] 8`: 3 and 8 are fetched, and `z` is zero.

    Attributes:
        wanted: For each rank, the tokens that it fetches.
        sources: For each position of the sequence, its row in `cat([local, fetched, zeros])`.
        results: For each of the shard's tokens, its position in the convolved sequence.
    """

    def __init__(self, layout: Layout, lengths: np.ndarray, before: int, after: int, device: torch.device) -> None:
        edges = np.concatenate([[0], np.cumsum(lengths)])
        self.wanted = []
        # Every rank works out what every rank fetches, so that no request has to be sent.
        for rank, owned in enumerate(layout.runs_with_dummies):
            starts, stops = _stretches(owned, edges)
            documents = np.searchsorted(edges, starts, side="right")[:, None] - 1
            halos = np.hstack([starts[:, None] + np.arange(-before, 0), stops[:, None] + np.arange(after)])
            halos[(halos < edges[documents]) | (halos >= edges[documents + 1])] = _OUTSIDE
            fetched = np.unique(halos[halos != _OUTSIDE])
            self.wanted.append(runs.from_numbers(fetched))
            if rank == layout.rank:
                halo_rows = layout.rows + np.where(halos == _OUTSIDE, len(fetched), np.searchsorted(fetched, halos))
                sources, results = _arrange(stops - starts, halo_rows, before)
        self.sources = torch.from_numpy(sources).to(device, non_blocking=True)
        self.results = torch.from_numpy(results).to(device, non_blocking=True)


def _stretches(owned: runs.Runs, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The starts and the stops of a rank's runs, cut at the documents' edges."""
    cuts = [np.r_[start, edges[(start < edges) & (edges < stop)], stop] for start, stop in owned]
    return np.concatenate([cut[:-1] for cut in cuts]), np.concatenate([cut[1:] for cut in cuts])


def _arrange(sizes: np.ndarray, halo_rows: np.ndarray, before: int) -> tuple[np.ndarray, np.ndarray]:
    """`_Halos.sources` and `_Halos.results`. `halo_rows` is `[stretches, before + after]`."""
    stretches, reach = halo_rows.shape
    own_rows = np.arange(sizes.sum())
    results = own_rows + reach * np.repeat(np.arange(stretches), sizes)
    sources = np.empty(len(own_rows) + halo_rows.size, dtype=np.int64)
    is_own = np.zeros(len(sources), dtype=bool)
    is_own[results + before] = True
    sources[is_own] = own_rows
    sources[~is_own] = halo_rows.flatten()
    return sources, results
