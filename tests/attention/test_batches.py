"""Ragged batches cover their tiles exactly, in few calls and with few copies."""

import numpy as np
import pytest
import torch

from spcore import Mask, Tile
from spcore.attention.kernels.batches import TileBatch

CPU = torch.device("cpu")


def covered(batches, size):
    """How often each pair is computed, by what an op is told: the rows, the offsets and the band."""
    counts = torch.zeros(size, size, dtype=torch.int64)
    for batch in batches:
        queries, keys = torch.arange(size)[batch.queries], torch.arange(size)[batch.keys]
        assert len(queries.unique()) == len(queries) == batch.q_offsets[-1]
        for n in range(len(batch.tiles)):
            tile = Tile(*batch.q_offsets[n : n + 2], *batch.k_offsets[n : n + 2], batch.left, batch.right)
            visible = tile.visible(CPU)
            assert visible.any(0).all() and visible.any(1).all()
            counts[queries[tile.queries, None], keys[tile.keys]] += visible
    return counts


def test_random_tiles_are_covered_once():
    for seed in range(150):
        rng = np.random.default_rng(seed)
        cuts = np.unique(np.r_[0, rng.integers(0, 40, 3), 40])
        mask = Mask.sequences(np.diff(cuts), causal=seed % 3 > 0, window=[None, 3, 11, 1][seed % 4])
        if seed % 7 == 0:
            mask = Mask(*np.sort(rng.integers(0, 41, (2, 40))))
        tiles = [block for tile in mask.tiles for block in tile.blocks(*rng.integers(3, 60, 2).tolist())]
        max_tiles, max_rows = rng.integers(2, 60, 2).tolist()
        batches = TileBatch.pack(tiles, CPU, max_tiles=max_tiles, max_rows=max_rows)
        key = np.arange(40)
        assert np.array_equal(covered(batches, 40), (mask.lo[:, None] <= key) & (key < mask.hi[:, None]))
        assert all(len(b.tiles) <= max_tiles and max(b.q_offsets[-1], b.k_offsets[-1]) <= max_rows for b in batches)


@pytest.mark.parametrize(("causal", "window"), [(True, None), (False, None), (True, 8)])
def test_packed_documents_are_one_call_without_a_copy(causal, window):
    (batch,) = TileBatch.pack(Mask.sequences([30, 2, 4, 8, 10, 46], causal=causal, window=window).tiles, CPU)
    assert batch.queries == batch.keys == slice(0, 100)
    assert batch.q_offsets == batch.k_offsets == (0, 30, 32, 36, 44, 54, 100)


def test_shared_keys_are_not_copied_without_bound():
    blocks = [Tile(start, start + 1000, 0, start + 1000) for start in range(0, 100_000, 1000)]
    assert max(batch.k_offsets[-1] for batch in TileBatch.pack(blocks, CPU)) < 200_000


def test_with_gaps_the_rows_of_a_cache_are_read_in_place():
    rows = [Tile(0, 2, 3, 9), Tile(2, 4, 10, 20), Tile(4, 6, 20, 28), Tile(6, 8, 35, 39)]
    (batch,) = TileBatch.pack(rows, CPU, key_gaps=True)
    assert (batch.queries, batch.keys, batch.tiles) == (slice(0, 8), slice(3, 39), tuple(rows))
    assert (batch.q_offsets, batch.k_offsets) == ((0, 2, 2, 4, 6, 6, 8), (0, 6, 7, 17, 25, 32, 36))
    limited = TileBatch.pack(rows, CPU, key_gaps=True, max_tiles=3, max_rows=18)
    assert [len(batch.tiles) for batch in limited] == [2, 1, 1]
